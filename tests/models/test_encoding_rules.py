"""Tests of the encoding that a model infers: omitted features, missing-value indicators and string types."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from streamsvm import SVC, SVR, AutoDetector, AutoForecaster, AutoSVC, AutoSVR
from tests.guarantees.checkpoints import (
    assert_checkpoints_equivalent,
    read_stored_content,
    round_trip_checkpoint,
    serialize_checkpoint,
)
from tests.guarantees.streams import (
    Sample,
    learn_sample,
    learn_samples,
    make_target,
)
from tests.streaming.test_consume import run_consumer

SELF_TUNING_MODELS = [AutoSVC, AutoSVR, AutoDetector]
CITIES = ["New York", "New York City", "Boston", "Salt Lake City", "Los Angeles"]


def make_samples(model, count):
    rng = np.random.default_rng(0)
    rows = [
        {"income": rng.normal(50, 5), "children": int(rng.integers(4)), "size": rng.normal()}
        for _ in range(count)
    ]
    return [Sample(x, make_target(model, (x["income"] - 50) / 5 + x["children"] - 1.5)) for x in rows]


def omit_feature(x, omitted_name):
    return {name: value for name, value in x.items() if name != omitted_name}


def fit_model(model, rows, targets, is_batch=True):
    if is_batch:
        model.learn_many(rows, targets)
    else:
        for x, y in zip(rows, targets, strict=True):
            model.learn_one(x, y)
    return model


# Omitted features.


@pytest.mark.parametrize("model_class", SELF_TUNING_MODELS)
def test_self_tuning_model_reads_omitted_number_as_missing(model_class):
    samples = make_samples(model_class(), 41)
    model = learn_samples(model_class(), samples[:40])
    x = samples[40].x
    for name in ("income", "children"):
        omitted, missing, zero = (
            round_trip_checkpoint(model).decision_one(query)
            for query in (omit_feature(x, name), x | {name: None}, x | {name: 0})
        )
        assert omitted == missing
        assert omitted != zero or (name, model_class) == ("children", AutoDetector)  # 0 children is normal.
        assert model.decision_many([omit_feature(x, name)]) == pytest.approx(
            model.decision_many([x | {name: None}])
        )


@pytest.mark.parametrize("model_class", SELF_TUNING_MODELS)
def test_omitted_number_stays_missing_after_samples_have_omitted_it(model_class):
    samples = make_samples(model_class(), 40)
    skipping_model, null_model = (learn_samples(model_class(), samples[:12]) for _ in range(2))
    for index, sample in enumerate(samples[12:]):
        is_null = index % 3 == 0
        learn_sample(
            skipping_model, sample._replace(x=omit_feature(sample.x, "income")) if is_null else sample
        )
        learn_sample(null_model, sample._replace(x=sample.x | {"income": None}) if is_null else sample)
    query = omit_feature(samples[0].x, "income")
    assert skipping_model.decision_one(query) == pytest.approx(null_model.decision_one(query))


@pytest.mark.parametrize("is_batch", [False, True])
def test_number_omitted_from_first_rows_is_missing(is_batch):
    rows, targets = zip(*make_samples(AutoSVR(), 30), strict=True)
    rows = [omit_feature(x, "income") if index % 4 == 0 else x for index, x in enumerate(rows)]
    model = fit_model(AutoSVR(), rows, targets, is_batch)
    assert np.isnan(read_stored_content(model)["machines"][0]["values"]).sum() == 8


def test_consumer_reads_omitted_field_as_null():
    samples = make_samples(AutoSVR(), 21)
    events = [x | {"id": index, "y": y} for index, (x, y) in enumerate(samples[:20])]
    x = samples[20].x
    queries = [omit_feature(x, "income"), x | {"income": None}, x | {"income": 0}]
    _, replies, _ = run_consumer(
        [*events, *(query | {"id": 20 + index} for index, query in enumerate(queries))], AutoSVR()
    )
    omitted, missing, zero = (reply["prediction"] for reply in replies[-3:])
    assert omitted == missing != zero


def test_plain_model_reads_omitted_number_as_zero():
    model = learn_samples(SVR(), make_samples(SVR(), 20))
    assert model.predict_one({"size": 1.0}) == model.predict_one({"size": 1.0, "income": 0, "children": 0})
    assert read_stored_content(model)["encoding"] is None


def make_sparse_rows(layout):
    rng = np.random.default_rng(0)
    if layout == "one-hot":
        return [{"size": rng.normal(), f"shop={index // 25}": 1} for index in range(30)]
    if layout == "libsvm":
        return [{str(index): rng.normal() for index in range(1, 5)} for _ in range(30)]
    if layout == "few words":
        return [
            {f"word {index}": int(n) for index, n in enumerate(rng.poisson(2, 5)) if n} for _ in range(30)
        ]
    return [{"the": int(rng.integers(1, 4)), f"word {rng.integers(50)}": 1} for _ in range(30)]


@pytest.mark.parametrize("layout", ["one-hot", "libsvm", "few words", "many words"])
def test_absent_key_of_sparse_rows_is_zero(layout):
    rows = make_sparse_rows(layout)
    model = fit_model(AutoSVR(), rows, np.arange(30.0))
    assert not np.isnan(read_stored_content(model)["machines"][0]["values"]).any()
    query = {"size": 1.0} if layout == "one-hot" else {}
    assert model.predict_one(query) == model.predict_one({name: 0 for x in rows for name in x} | query)


def test_absent_entry_of_sparse_matrix_is_zero():
    X = np.random.default_rng(0).normal(5, 1, size=(30, 3))
    model = fit_model(AutoSVR(), X, X[:, 0])
    X[:, 0] = 0.0
    assert model.predict_many(sparse.csr_array(X)) == pytest.approx(model.predict_many(X))


def test_forecaster_reads_omitted_feature_as_missing():
    rows = [sample.x for sample in make_samples(AutoSVR(), 60)]
    forecasts = []
    for make_row in (lambda x: omit_feature(x, "income"), lambda x: x | {"income": None}):
        model = AutoForecaster()
        model.learn_many([2 * x["income"] for x in rows[:57]], rows[:57])
        model.learn_one(100.0, make_row(rows[57]))
        forecasts.append(round_trip_checkpoint(model).row_by_row().predict_one(make_row(rows[58])))
    assert forecasts[0] == pytest.approx(forecasts[1])
    assert 80 < forecasts[0] < 120


# Missing-value indicators.


@pytest.mark.parametrize("is_batch", [False, True])
@pytest.mark.parametrize("spread", [0.0, 1.0], ids=["flag", "varying"])
def test_missingness_predicts_class(spread, is_batch):
    rng = np.random.default_rng(0)
    labels = rng.random(100) < 0.4
    frame = pd.DataFrame(
        {"value": np.where(labels, rng.normal(1, spread, 100), np.nan), "noise": rng.normal(size=100)}
    )
    rows = frame.to_dict("records")
    model = fit_model(AutoSVC(), frame[:60] if is_batch else rows[:60], labels[:60], is_batch)
    assert model.predict_many(frame[60:]).tolist() == labels[60:].tolist()
    assert [model.predict_one(x) for x in rows[60:]] == labels[60:].tolist()
    assert model.columns == {"noise": "number", "value": "number"}
    assert {x["value"] is None for x in model.support().samples} == {False, True}


# String types.


def make_city_samples(model):
    return [Sample({"city": CITIES[index % 5]}, make_target(model, index % 5 - 1.5)) for index in range(25)]


@pytest.mark.parametrize("model_class", [SVC, *SELF_TUNING_MODELS])
@pytest.mark.parametrize("is_reversed", [False, True])
def test_repeated_short_and_long_strings_are_all_categories(model_class, is_reversed):
    samples = sorted(
        make_city_samples(model_class()), key=lambda sample: len(sample.x["city"]), reverse=is_reversed
    )
    model = learn_samples(model_class(), samples)
    assert model.columns["city"] == "category"
    assert set(CITIES) <= {key for key in read_stored_content(model)["keys"] if isinstance(key, str)}
    assert model.certificate().kkt_violation <= 1e-6


@pytest.mark.parametrize("is_batch", [False, True])
@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize(
    ("strings", "expected_type"),
    [(CITIES, "category"), (["ok", "too late", "far too late", "it was ok", "late once again"], "text")],
)
def test_inferred_string_type_gives_same_model_as_declared_type(strings, expected_type, step, is_batch):
    rows = [{"value": value} for value in sorted(strings * 4, key=len)[::step]]
    labels = [len(x["value"]) % 2 for x in rows]
    inferred, declared = (
        fit_model(SVC(gamma=0.5, kinds=kinds), rows, labels, is_batch)
        for kinds in (None, {"value": expected_type})
    )
    queries = [{"value": value} for value in (*strings, "late", "New York is late")]
    expected = pytest.approx(declared.decision_many(queries), abs=1e-4)
    assert inferred.columns == {"value": expected_type}
    assert inferred.decision_many(queries) == expected
    assert list(map(round_trip_checkpoint(inferred).decision_one, queries)) == expected
    assert sum(inferred.predict_proba_one(queries[0]).values()) == pytest.approx(1)


def test_forecaster_gives_strings_one_type():
    model = AutoForecaster()
    for index in range(12):
        model.learn_one(float(index % 5), {"city": CITIES[index % 5]})
    assert model.columns["city"] == "category"


# Erasure and storage.


@pytest.mark.parametrize("model_class", [SVC, *SELF_TUNING_MODELS])
def test_rules_are_independent_of_erased_sample(model_class):
    """The first sample decides the type of "note", and whether "bonus" is required or has an indicator."""
    samples = make_samples(model_class(), 15)
    for index, sample in enumerate(samples):
        sample.x["note"] = "ok" if index % 2 else "far too late"
        sample.x.update({"bonus": 10.5 + index} if index % 2 else {})
        sample.x.update({"size": None} if index in (3, 4) else {})
    models = []
    for secret in ({"note": "my secret words", "bonus": 3.5, "size": None, "private": 0}, {"note": "ok"}):
        model = model_class()
        for index, sample in enumerate(samples):
            learn_sample(model, sample if index else sample._replace(x=secret), id=index)
        model.forget(0)
        models.append(model)
    assert_checkpoints_equivalent(*models)
    assert b"secret" not in serialize_checkpoint(models[0])
    assert b"private" not in pickle.dumps(models[0])


def test_rejected_row_leaves_rules_unchanged():
    model = learn_samples(AutoSVR(), make_samples(AutoSVR(), 10))
    expected = serialize_checkpoint(model)
    with pytest.raises(ValueError, match="must be finite"):
        model.learn_one({"note": "some new words", "size": np.inf}, 0.0)
    assert serialize_checkpoint(model) == expected


def test_checkpoint_stores_vector_lengths_outside_tuning():
    content = read_stored_content(fit_model(SVR(), [{"point": [1.0, 0.0, 0.0]}], [1.0]))
    assert content["vector_lengths"] == [[0, 3]]
    assert "vector_lengths" not in content["tuning"]


@pytest.mark.parametrize("is_batch", [True, False])
def test_long_strings_are_categories_if_few_distinct_ones_repeat(is_batch):
    levels = ["1. < HS Grad", "2. HS Grad", "3. Some College", "4. College Grad", "5. Advanced Degree"]
    rows = [
        {
            "education": levels[index % 5],
            "region": "2. Middle Atlantic",
            "comment": "no comment was given" if index % 20 else f"came {index} days late",
        }
        for index in range(100)
    ]
    model = SVR()
    fit_model(model, rows, [index % 5 for index in range(100)], is_batch)
    assert model.columns == {"comment": "text", "education": "category", "region": "category"}
    model.forget_many(range(10, 100))
    assert model.columns["education"] == "text"  # Each level now occurs only twice.
