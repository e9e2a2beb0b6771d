"""Tests of feature values that are dates, text, vectors, or numbers in strings."""

import datetime
import json
import pickle
import warnings
import zoneinfo

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn import svm
from sklearn.metrics import roc_auc_score

from streamsvm import (
    SVC,
    SVR,
    AutoDetector,
    AutoForecaster,
    AutoSVC,
    AutoSVR,
    FeatureWarning,
    InvalidSampleError,
    OneClassSVM,
    load,
)
from streamsvm.io.export import export
from streamsvm.preprocessing.dates import parse_timestamp
from streamsvm.preprocessing.feature_types import encode_as_numbers, get_feature_type, parse_value
from streamsvm.preprocessing.text import tokenize_text
from streamsvm.streaming.evaluation.evaluator import PrequentialEvaluator
from tests.guarantees.checkpoints import (
    assert_checkpoints_equivalent,
    round_trip_checkpoint,
    serialize_checkpoint,
)
from tests.guarantees.erasure_cases import ALL_MODELS
from tests.guarantees.streams import (
    Sample,
    build_learn_many_arguments,
    learn_sample,
    learn_samples,
    make_target,
)
from tests.stored_checkpoints import CHECKPOINT_DIRECTORY

START = datetime.datetime(2024, 1, 1)
WORDS = ["red", "green", "blue", "cheap", "late", "broken", "fine", "lost", "fast", "slow", "new", "old"]


def make_mixed_type_samples(model, count, seed=0):
    rng = np.random.default_rng(seed)
    samples = []
    for step in range(count):
        words = rng.choice(WORDS, 4, replace=False).tolist()
        x = {
            "at": START + datetime.timedelta(hours=7 * step),
            "note": " ".join(words),
            "position": rng.normal(size=3).tolist(),
            "wait": datetime.timedelta(seconds=rng.random()),
        }
        signal = ("late" in words) - 0.3 + x["position"][0] / 2
        samples.append(Sample(x, make_target(model, signal)))
    return samples


def compute_decision_values(model, samples):
    return [model.decision_one(sample.x) for sample in samples]


# Type inference and parsing.


@pytest.mark.parametrize(
    ("text", "expected_type"),
    [
        *[(text, "number") for text in ("7", " -1.5e3 ", "$1,200.50", "12%", "", "NA")],
        *[(text, "date") for text in ("1949-01", "2024/1/5", "2024-01-31T09:30:00Z", "Jan 5, 2024", "9:30")],
        *[(text, "vector") for text in ("[1, 2]", "[1. 2.\n 3.]", "[[1, 2], [3, null]]")],
        *[(text, "text") for text in ("call me now", "['red', 'big']", "may 5 people come")],
        *[(text, "category") for text in ("New York", "May", "Infinity", "2023-24", "12e3456", "1.2.3.4")],
    ],
)
def test_parse_value_infers_feature_type_of_string(text, expected_type):
    assert get_feature_type(parse_value(text)) == expected_type


def test_parse_timestamp_never_guesses_day_month_order():
    assert parse_timestamp("01/12/2017") is None
    assert parse_timestamp("01/12/2017", "day-first") == datetime.datetime(2017, 12, 1)
    assert parse_timestamp("01/12/2017 9:30 PM", "month-first") == datetime.datetime(2017, 1, 12, 21, 30)
    assert parse_timestamp("13/12/2017", "month-first") is None
    assert parse_timestamp("2017/01/12", "day-first") == datetime.datetime(2017, 1, 12)


def test_tokenize_text_handles_non_latin_scripts():
    assert tokenize_text("किताब अच्छी है") == {"किताब", "अच्छी", "है"}
    assert tokenize_text("天气好 OK") == {"天", "气", "好", "天气", "气好", "ok"}


@pytest.mark.parametrize(
    "representations",
    [
        [[0.5, 2.0], (0.5, 2), np.array([0.5, 2]), np.array([[0.5], [2]]), pd.Series([0.5, 2]), "[0.5, 2]"],
        [[0.5], np.array([0.5]), json.dumps([0.5])],
        [START, START.date(), np.datetime64(START, "ns"), pd.Timestamp(START), "2024-01-01", "1 Jan 2024"],
        [90.0, "90", datetime.timedelta(seconds=90), np.timedelta64(90 * 10**9, "ns"), pd.Timedelta("90s")],
        [None, np.nan, pd.NaT, pd.NA, np.datetime64("NaT", "s"), "", "N/A"],
    ],
)
def test_equivalent_representations_of_value_give_identical_model(representations):
    def train_and_pickle(value):
        model = SVR()
        for step in range(4):  # Repeated rows with the same keys and types reach the fast path.
            model.learn_one({"value": value, "step": float(step)}, step)
        return pickle.dumps(model)

    assert len(set(map(train_and_pickle, representations))) == 1


@pytest.mark.parametrize(
    ("value", "error", "message"),
    [
        ({"a": 1}, TypeError, "feature 'value': .* not dict"),
        ([1, "a"], TypeError, "feature 'value': a list must contain only numbers"),
        ([[1, 2], [3]], TypeError, "in rows of equal length"),
        ([1.0, np.inf], ValueError, "'value'.* must be finite"),
        ("[0.1 0.2 ... 0.9]", ValueError, "the vector was truncated"),
    ],
)
def test_invalid_value_raises_and_leaves_model_unchanged(value, error, message):
    model = learn_samples(SVC(), make_mixed_type_samples(SVC(), 5))
    before = pickle.dumps(model)
    with pytest.raises(error, match=message):
        model.learn_one({"note": "some new words", "value": value}, "class 0")
    assert pickle.dumps(model) == before


# Models trained on these values.


def test_text_and_vector_features_match_sklearn_on_expanded_columns():
    samples = make_mixed_type_samples(SVC(), 80)
    rows = [{"note": x["note"], "position": x["position"]} for x, _ in samples]
    matrix = np.array([[0.5 * (word in x["note"].split()) for word in WORDS] + x["position"] for x in rows])
    labels = [y for _, y in samples]
    model = SVC(gamma=0.3)
    for x, y in zip(rows[:60], labels, strict=False):
        model.learn_one(x, y)
    reference = svm.SVC(gamma=0.3, tol=1e-8).fit(matrix[:60], labels[:60])
    assert model.decision_many(rows[60:]) == pytest.approx(reference.decision_function(matrix[60:]), abs=1e-4)


@pytest.mark.parametrize("make_model", [AutoSVC, lambda: SVC(standardize=True)])
def test_date_feature_encodes_hour_and_weekday(make_model):
    hours = np.random.default_rng(0).integers(24 * 365, size=600).tolist()
    timestamps = [START + datetime.timedelta(hours=hour) for hour in hours]
    is_off_hours = [timestamp.hour < 7 or timestamp.weekday() >= 5 for timestamp in timestamps]
    model = make_model()
    model.learn_many([{"at": timestamp} for timestamp in timestamps[:400]], is_off_hours[:400])
    assert (
        roc_auc_score(
            is_off_hours[400:], model.decision_many([{"at": timestamp} for timestamp in timestamps[400:]])
        )
        > 0.97
    )


@pytest.mark.parametrize("make_model", [AutoDetector, lambda: OneClassSVM(standardize=True)])
def test_detector_alerts_on_time_of_day_anomaly_but_not_on_new_dates(make_model):
    timestamps = pd.date_range(START, periods=1500, freq="30min")
    load = (
        10
        + 5 * np.sin(timestamps.hour.to_numpy() * np.pi / 12)
        + np.random.default_rng(0).normal(0, 0.3, 1500)
    )
    anomaly_rows = np.arange(12 + 48 * 15, 1500, 96)  # At 06:00, when the load is highest.
    load[anomaly_rows] = 5.0
    alerts = []
    rows = (
        ({"at": timestamp, "load": value}, None, {}, 0)
        for timestamp, value in zip(timestamps, load.tolist(), strict=True)
    )
    PrequentialEvaluator(make_model()).process_rows(rows, lambda row, result: alerts.append(result.is_alert))
    assert np.array(alerts)[anomaly_rows[:6]].mean() > 0.8  # Further repetitions are damped.
    assert np.delete(alerts, anomaly_rows).mean() < 0.03


@pytest.mark.parametrize("frequency", ["h", "D", "W", "M", "Q", "Y"])
def test_period_is_read_as_date_of_its_start(frequency):
    periods = pd.Series(pd.period_range("2020-01", periods=12, freq=frequency)).shift()
    models = [SVR(), SVR()]
    for model, dates in zip(models, (periods, periods.dt.start_time), strict=True):
        model.learn_many(pd.DataFrame({"at": dates}), np.arange(12.0), t=dates.bfill())
    assert models[0].columns == {"at": "date"}
    assert pickle.dumps(models[0]) == pickle.dumps(models[1])


@pytest.mark.parametrize(
    "bins",
    [
        pd.interval_range(0, 3),
        pd.interval_range(0, 3, closed="both"),
        pd.interval_range(0.0, 1.5, 3),
        pd.interval_range(pd.Timestamp(START), periods=3),
    ],
)
@pytest.mark.parametrize("make_column", [pd.Series, pd.Categorical])
def test_interval_is_read_as_category(bins, make_column):
    frame = pd.DataFrame({"band": make_column(bins.repeat(4))})
    labels = np.repeat(["low", "middle", "high"], 4).tolist()
    model = SVC()
    model.learn_many(frame, labels)
    assert model.columns == {"band": "category"}
    assert model.predict_many(frame.reindex(range(13))).tolist()[:12] == labels


@pytest.mark.parametrize(
    "value",
    [
        "2024-01-06T08:30:00+09:00",
        "6 Jan 2024 8:30 +0900",
        datetime.datetime(2024, 1, 6, 8, 30, tzinfo=zoneinfo.ZoneInfo("Asia/Tokyo")),
        pd.Timestamp("2024-01-06 08:30", tz="Asia/Tokyo"),
    ],
)
def test_date_has_elapsed_time_in_utc_and_local_calendar_terms(value):
    elapsed_years = encode_as_numbers({"at": "2024-01-05 23:30"})["at"]
    assert encode_as_numbers({"at": "2024-01-05T18:30-05:00"})["at"] == elapsed_years
    assert encode_as_numbers({"at": value}) == encode_as_numbers({"at": "2024-01-06 08:30"}) | {
        "at": elapsed_years
    }


def test_support_returns_dates_with_their_utc_offsets():
    rng = np.random.default_rng(0)
    dates = [
        (START + datetime.timedelta(hours=int(rng.integers(-(10**6), 10**6)))).replace(
            tzinfo=datetime.timezone(datetime.timedelta(minutes=minutes)) if minutes else None
        )
        for minutes in range(-720, 841, 15)
    ]
    model = SVR(epsilon=0.0)
    model.learn_many([{"at": date} for date in dates], rng.normal(size=len(dates)))
    ids, samples, _ = model.support()
    assert len(ids) == len(dates)
    for id, x in zip(ids, samples, strict=True):
        assert x["at"].utcoffset() == dates[id].utcoffset()
        assert abs(x["at"] - dates[id]) < datetime.timedelta(milliseconds=1)


def test_forecaster_extrapolates_dates_across_daylight_saving_change():
    days = pd.date_range("2024-03-01", periods=45, tz="Europe/London")
    rows = [{"day": day} for day in days]
    model = AutoForecaster()
    model.learn_many(
        10.0 + 5 * (days.day_of_week[:40] == 0) + np.random.default_rng(0).normal(size=40), rows[:40]
    )
    assert model.forecast(5) == pytest.approx(model.forecast(5, rows[40:]))


def test_numeric_strings_give_same_model_as_numbers():
    X = np.random.default_rng(0).normal(size=(60, 3))
    rows = [dict(enumerate(row)) for row in X.tolist()]
    numeric_model = SVR()
    string_model = SVR()
    for x in rows:
        numeric_model.learn_one(x, x[0] * x[1])
        string_model.learn_one({name: str(value) for name, value in x.items()}, x[0] * x[1])
    assert pickle.dumps(string_model) == pickle.dumps(numeric_model)


def test_all_digit_hash_does_not_dominate_other_features():
    rng = np.random.default_rng(0)
    codes = [f"{code:x}a" for code in rng.integers(2**28, size=9)] + ["48213377", "90211345"]
    rows = [{"code": str(rng.choice(codes)), "size": rng.normal()} for _ in range(300)]
    model = SVC()
    with pytest.warns(FeatureWarning, match="'code' has mostly categories"):
        model.learn_many(rows[:200], [x["size"] > 0 for x in rows[:200]])
    assert np.mean(model.predict_many(rows[200:]) == [x["size"] > 0 for x in rows[200:]]) > 0.9


@pytest.mark.parametrize("make_batch", [list, pd.DataFrame, pl.DataFrame])
def test_kinds_overrides_inferred_feature_types(make_batch):
    rows = [
        {"zip": 10115 + step % 3, "query": "red shoes", "day": f"0{step + 1}/02/2024"} for step in range(6)
    ]
    model = SVC(kinds={"zip": "category", "query": "text", "day": "day-first"})
    model.learn_many(make_batch(rows), [0, 1] * 3)
    assert model.columns == {"day": "date", "query": "text", "zip": "category"}
    assert {x["day"].month for x in model.support().samples} == {2}
    assert model.decision_one(rows[0]) == pytest.approx(model.decision_one(rows[0] | {"zip": "10115"}))
    with pytest.raises(ValueError, match="feature 'day': '02/13/2024' is not a day-first date"):
        model.learn_one({"day": "02/13/2024"}, 0)


@pytest.mark.parametrize("make_model", [SVC, AutoSVC])
def test_excluded_feature_emits_warning(make_model):
    model = make_model()
    with pytest.warns(FeatureWarning, match="'order' is left out") as caught:
        for step in range(150):
            model.learn_one(
                {"order": f"A-{step}", "shop": None if step % 9 == 0 else "north", "n": step}, step % 2
            )
    assert all("'order'" in str(warning.message) for warning in caught)
    assert caught[0].filename == __file__
    assert model.columns == {"n": "number", "order": "left out", "shop": "category"}


def test_ambiguous_day_month_order_emits_one_warning():
    model = SVC()
    with pytest.warns(FeatureWarning, match="day or the month first") as caught:
        model.learn_many([{"day": "01/12/2017"}, {"day": "02/12/2017"}], [0, 1])
    assert len(caught) == 1


@pytest.mark.parametrize("model_class", ALL_MODELS)
def test_mixed_type_predictions_agree_for_dicts_frames_and_checkpoint(model_class):
    samples = make_mixed_type_samples(model_class(), 70)
    with warnings.catch_warnings(action="error", category=FeatureWarning):
        model = learn_samples(model_class(), samples[:60])
    rows, *_ = build_learn_many_arguments(samples[60:])
    expected = pytest.approx(compute_decision_values(model, samples[60:]), abs=1e-5)
    assert model.columns == {"at": "date", "note": "text", "position": "vector", "wait": "number"}
    assert model.certificate().kkt_violation <= 1e-6
    assert model.decision_many(pd.DataFrame(rows)).tolist() == expected
    assert model.decision_many(pl.DataFrame(rows)).to_list() == expected
    assert compute_decision_values(round_trip_checkpoint(model), samples[60:]) == expected

    explanation = model.explain_one(rows[0])
    assert explanation.keys() == rows[0].keys()
    assert explanation.baseline + sum(explanation.values()) == pytest.approx(explanation.value)


def test_importances_are_keyed_by_input_feature():
    model = learn_samples(AutoSVR(), make_mixed_type_samples(AutoSVR(), 300))
    assert set(list(model.importances)[:2]) == {"note", "position"}


def test_support_returns_samples_equivalent_to_input():
    samples = make_mixed_type_samples(SVR(), 20)
    samples[3].x.update(note="ok ok ok", at=datetime.time(9, 30))
    model = learn_samples(SVR(epsilon=0.0), samples)
    ids, returned, _ = model.support()
    assert 3 in ids
    assert model.predict_many(returned) == pytest.approx(
        compute_decision_values(model, [samples[id] for id in ids])
    )


def test_vocabulary_memory_is_bounded_by_window():
    model = SVC(window=20)
    sizes = []
    for step in range(1500):
        model.learn_one({"note": " ".join(f"w{step}x{index}" for index in range(30))}, step % 2)
        sizes.append(model._raw_memory_usage if step % 100 == 99 else 0)
    assert max(sizes[1000:]) < 1.5 * max(sizes[:500])


def test_export_expands_vector_into_one_feature_per_entry(tmp_path):
    X = np.random.default_rng(0).normal(size=(20, 12))
    model = SVR(gamma=0.1)
    model.learn_many([{"v": row[:11], "w": row[11]} for row in X], X[:, 0])
    feature_indices = export(model, tmp_path / "model.txt").features
    assert feature_indices == {f"v.{index}": index + 1 for index in range(11)} | {"w": 12}
    with pytest.raises(ValueError, match="dates or words of 'at'"):
        export(learn_samples(SVR(), make_mixed_type_samples(SVR(), 5)), tmp_path / "model.txt")


# Erasure, and checkpoints of older versions.


@pytest.mark.parametrize("index", [5, 70], ids=["evicted", "held"])
@pytest.mark.parametrize("model_class", ALL_MODELS)
def test_model_is_independent_of_erased_text_date_and_vector(model_class, index):
    samples = make_mixed_type_samples(model_class(), 90)
    secret = {
        "at": "1987-06-05",
        "note": "late zanzibar 5551234",
        "position": [9.0] * 3,
        "route": [9.0] * 5,
        "diary": "my own words",
    }
    models = []
    for x in (secret, samples[index].x):
        model = model_class(window=50)
        for step, sample in enumerate(samples):
            learn_sample(model, sample._replace(x=x) if step == index else sample, id=step)
        model.forget(index)
        models.append(model)
    first, second = models
    assert compute_decision_values(first, samples[:8]) == pytest.approx(
        compute_decision_values(second, samples[:8]), abs=1e-4
    )
    assert first.columns == second.columns
    assert_checkpoints_equivalent(first, second)
    assert b"zanzibar" not in serialize_checkpoint(first)


def test_v1_checkpoint_keeps_treating_strings_as_categories():
    model = load(CHECKPOINT_DIRECTORY / "v1" / "svc.svm")
    for shade in ("12", "2024-01-31", "a very dark grey"):
        model.learn_one({"size": 1.0, "shade": shade}, "low")
    assert model.columns["shade"] == "category"


# Data frames and warnings.


@pytest.mark.parametrize("library", [pd, pl])
def test_model_trained_on_array_matches_frame_columns_by_position(library):
    X = np.random.default_rng(0).normal(size=(50, 3))
    model = SVR()
    model.learn_many(X, X[:, 0])
    columns = dict(zip("zyx", X.T, strict=True))
    assert model.predict_many(library.DataFrame(columns)).to_numpy() == pytest.approx(model.predict_many(X))
    with pytest.raises(ValueError, match=r"uses 3 of its columns.*\['z', 'y', 'x', 'id'\]"):
        model.predict_many(library.DataFrame(columns | {"id": np.arange(50)}))


def test_predict_many_rejects_frame_with_extra_column():
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(50, 2)), columns=["a", "b"]).assign(rare=0.0)
    from_frame = SVR()
    from_frame.learn_many(frame, frame["a"])
    from_dicts = SVR()
    from_dicts.learn_many(frame.to_dict("records"), frame["a"])
    for model, n_rows in ((round_trip_checkpoint(from_frame), 1), (from_dicts, 30)):
        with pytest.raises(ValueError, match=r"has not learned: \['order'\]"):
            model.predict_many(frame[:n_rows].assign(order=1234))
        assert len(model.predict_many(frame[:1].assign(rare=2.5, shop_new=1))) == 1


@pytest.mark.parametrize("labels", [(True, "true"), (1, "1"), ("1", 1.0), ("high", "High.")])
def test_labels_that_differ_only_in_spelling_emit_warning_naming_both(labels):
    message = f"{labels[0]!r} and {labels[1]!r}"
    model = SVC()
    model.learn_one({"a": 0.0}, labels[0])
    with pytest.warns(FeatureWarning, match=message) as caught:
        for _ in range(2):
            model.learn_one({"a": 1.0}, labels[1])
    assert [warning.filename for warning in caught] == [__file__]
    with pytest.warns(FeatureWarning, match=message):
        SVC().learn_many(np.eye(2), list(labels))


@pytest.mark.parametrize("model_class", [SVC, AutoSVC])
@pytest.mark.parametrize("make_batch", [np.asarray, lambda X: pd.DataFrame(X, columns=["A", "B"])])
def test_row_with_only_unknown_features_is_rejected(model_class, make_batch):
    X = np.random.default_rng(0).normal(size=(24, 2))
    model = model_class()
    model.learn_many(make_batch(X), X[:, 0] > 0)
    expected = pickle.dumps(model)
    x = {"a": 1.0, "b": 2.0}
    for call in (model.predict_one, lambda x: model.predict_many([x]), lambda x: model.learn_one(x, True)):
        with pytest.raises(InvalidSampleError, match=r"none of this row's features, \['a', 'b'\]"):
            call(x)
    assert pickle.dumps(model) == expected


@pytest.mark.parametrize("model_class", [SVC, AutoSVC])
@pytest.mark.parametrize(
    "make_row",
    [
        lambda step: {"the": 0.1 * step + 0.1, f"a{step}": 0.5, f"b{step}": 0.5},
        lambda step: {"disk": 1 + step % 3, "full": 1},
    ],
    ids=["sparse_weights", "repeated_words"],
)
def test_bag_of_words_with_only_new_words_is_accepted(model_class, make_row):
    model = model_class()
    model.learn_many([make_row(step) for step in range(24)], [0, 1] * 12)
    assert model.predict_one({"hello": 1}) in (0, 1)
    model.learn_one({"goodbye": 1}, 0)


def test_new_words_and_distinct_labels_emit_no_warning():
    model = SVC()
    with warnings.catch_warnings(action="error", category=FeatureWarning):
        for row in range(30):
            model.predict_one({f"word {row}": 1})
            model.learn_one({f"word {row}": 1}, ["a", "A", "007", 7][row % 4])
