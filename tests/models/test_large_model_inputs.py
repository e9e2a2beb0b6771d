"""Tests of the encoding, ids and feature usage of models with more samples than the inference subset."""

import warnings

import numpy as np
import pandas as pd
import polars as pl
import pytest

from streamsvm import SVR, AutoSVR
from streamsvm.models.auto.config import EnsembleConfig, PartitionConfig
from streamsvm.models.inputs.arrival_tags import ArrivalTags
from streamsvm.models.state import encoding, model_state, source_log
from streamsvm.models.state.model_state import ModelState
from streamsvm.preprocessing import encoding_rules
from streamsvm.preprocessing.encoding_rules import EMPTY_SOURCE, SampleSource
from streamsvm.preprocessing.usage import warn_unused_features
from tests.guarantees.checkpoints import (
    assert_checkpoints_equivalent,
    read_stored_content,
    round_trip_checkpoint,
    serialize_checkpoint,
)


@pytest.fixture
def small_limits(monkeypatch):
    """Infer the rules from 80 samples and the newest 20, and keep only 30 samples in the primary member."""
    for module in (encoding_rules, encoding, model_state):
        monkeypatch.setattr(module, "MAX_INFERENCE_SAMPLES", 80)
        monkeypatch.setattr(module, "MAX_REFRESH_INTERVAL", 20)
    monkeypatch.setattr(encoding_rules, "_MIN_REFRESH_INTERVAL", 20)
    config = EnsembleConfig(primary_window=30, max_rbf_samples=30, has_partition=False)
    monkeypatch.setattr(AutoSVR, "_config", config)


@pytest.fixture
def reencodings(monkeypatch):
    """Record the number of held samples at each re-encoding."""
    sample_counts = []
    reencode_samples = ModelState._reencode_samples

    def record_call(state, new_encoding):
        sample_counts.append(state.count_samples())
        return reencode_samples(state, new_encoding)

    monkeypatch.setattr(ModelState, "_reencode_samples", record_call)
    return sample_counts


def make_rows(count):
    values = np.random.default_rng(0).normal(5, 1, size=(count, 2)).tolist()
    return [{"size": size, "income": income, "city": "Boston"} for size, income in values]


def learn_rows(model, rows):
    for x in rows:
        model.learn_one(x, x["size"])
    return model


def fit_rows(model, rows):
    model.learn_many(rows, [x["size"] for x in rows])
    return model


def count_indicator_entries(model):
    content = read_stored_content(model)
    is_indicator = np.array([key == ["missing", 0] for key in content["keys"]])
    return is_indicator[content["machines"][0]["columns"]].sum()


def find_unselected_arrival(count):
    indices, _ = encoding_rules.select_inference_samples(np.arange(count))
    return int(np.setdiff1d(np.arange(count), indices)[0])


# Rules.


@pytest.mark.usefixtures("small_limits")
def test_new_rule_applies_to_later_rows_until_erasure(reencodings):
    rows = make_rows(300)
    for x in rows[200::2]:
        x["income"] = None
    model = learn_rows(fit_rows(AutoSVR(), rows[:200]), rows[200:])
    assert 0 < count_indicator_entries(model) < 50
    assert not reencodings
    model = round_trip_checkpoint(model)
    for id in (0, 1):
        model.forget(id)
        assert count_indicator_entries(model) == 50
    assert reencodings == [299]


@pytest.mark.usefixtures("small_limits")
@pytest.mark.parametrize("n_earlier_rows", [0, 10])
def test_large_sorted_batch_is_encoded_under_its_own_rules(n_earlier_rows):
    rows = make_rows(300)
    for x in rows[10:70]:
        del x["income"]
    model = fit_rows(learn_rows(AutoSVR(), rows[:n_earlier_rows]), rows[n_earlier_rows:])
    assert count_indicator_entries(model) == 60


@pytest.mark.usefixtures("small_limits")
@pytest.mark.parametrize("model_class", [SVR, AutoSVR])
@pytest.mark.parametrize("has_other_long_string", [False, True])
@pytest.mark.parametrize("secret_index", [5, 230])
def test_erasure_in_large_model_is_independent_of_erased_sample(
    model_class, has_other_long_string, secret_index
):
    """The secret decides whether "city" has a type, and when "income" gets its indicator."""
    models = []
    for secret in ({"size": 1.0, "city": "my secret city", "income": None, "private": 0}, make_rows(1)[0]):
        rows = make_rows(260)
        for x in rows[200::4]:
            x["income"] = None
        if has_other_long_string:
            rows[find_unselected_arrival(200)]["city"] = "New York City"
        rows[secret_index] = secret
        model = learn_rows(fit_rows(model_class(), rows[:200]), rows[200:])
        model.forget(secret_index)
        models.append(model)
    assert_checkpoints_equivalent(*models)
    assert b"secret" not in serialize_checkpoint(models[0])
    assert b"private" not in serialize_checkpoint(models[0])


@pytest.mark.usefixtures("small_limits")
def test_new_text_feature_of_large_model_is_text(reencodings):
    rows = make_rows(230)
    for index, x in enumerate(rows[200:]):
        x["review"] = "ok" if index % 3 == 2 else f"arrived {index} days late"
    model = learn_rows(fit_rows(AutoSVR(), rows[:200]), rows[200:])
    assert model.columns["review"] == "text"
    assert not reencodings


@pytest.mark.usefixtures("small_limits")
@pytest.mark.filterwarnings("ignore::streamsvm.FeatureWarning")
def test_erasure_reads_older_dates_in_new_order():
    """The first row shows the day first, and the later ones show the month first."""
    rows = [{"size": 1.0 + index, "day": f"{1 + index % 9}/10/2026"} for index in range(150)]
    rows[0]["day"] = "25/10/2026"
    for x in rows[100:]:
        x["day"] = "10/25/2026"
    streamed, batch = fit_rows(SVR(), rows[:50]), fit_rows(SVR(), rows)
    learn_rows(streamed, rows[50:])
    assert read_stored_content(streamed)["encoding"]["retyped"] == [0]
    streamed = round_trip_checkpoint(streamed)
    for model in (streamed, batch):
        model.forget(0)
    assert_checkpoints_equivalent(streamed, batch)


# Sources and ids.


def test_rows_with_same_keys_in_any_order_are_stored_as_one_run():
    rows = [dict(sorted(x.items(), reverse=bool(index % 2))) for index, x in enumerate(make_rows(12))]
    model = fit_rows(AutoSVR(), rows)
    assert read_stored_content(model)["encoding"]["sources"] == [[0, 1, []], [12, 0, []]]


def test_source_log_matches_dict_and_stays_bounded(monkeypatch):
    monkeypatch.setattr(source_log, "_MIN_PRUNED_RUNS", 4)
    rng = np.random.default_rng(0)
    choices = [EMPTY_SOURCE, SampleSource(("a",), {}), SampleSource(("a", "b"), {"b": "some long text"})]
    log = source_log.SourceLog()
    expected = {}
    n_arrivals = 0
    for _ in range(500):
        sources = [choices[index] for index in rng.integers(3, size=rng.integers(1, 4))]
        log.record_sources(n_arrivals, sources)
        if rng.random() < 0.1:  # The rows are rejected.
            continue
        expected.update(enumerate(sources, n_arrivals))
        n_arrivals += len(sources)
        while len(expected) > 50:
            erased_arrival = list(expected)[rng.integers(10)]
            log.erase_sources([erased_arrival])
            del expected[erased_arrival]
        arrivals = np.array(list(expected))
        log.prune_runs(arrivals, is_complete=False)
        for copy in (log, log.select_samples(arrivals)):
            assert copy.get_sources(np.append(arrivals, n_arrivals)) == [*expected.values(), EMPTY_SOURCE]
        assert len(list(log.iter_runs())) < 70


def test_arrival_tags_distinguish_tags_with_equal_hashes():
    tags = ArrivalTags("an id", {0: -1, 2: -2, 5: -1, 7: 1.0})
    assert hash(-1) == hash(-2)
    assert tags.find_arrivals([-1, -2, 1, "other"]) == [[0, 5], [2], [7], []]
    tags.remove_tags([5, 0, 6])
    assert dict(tags) == {2: -2, 7: 1.0}
    assert tags.get_arrivals(-1) == []


def test_ids_of_evicted_samples_are_pruned():
    model = SVR(window=300, kernel="linear")
    X = np.zeros((100, 1))
    for start in range(0, 3000, 100):
        model.learn_many(X, X[:, 0], ids=[f"id {start + index}" for index in range(100)])
    assert model.held_ids() == [f"id {index}" for index in range(2700, 3000)]
    assert len(model._manager.state.ids.ids) <= 600
    assert model.forget_many(["id 0", "id 2700", "id 2999"]) == 2


# Frames.


@pytest.mark.filterwarnings("ignore::streamsvm.FeatureWarning")
@pytest.mark.parametrize("make_frame", [pd.DataFrame, pl.DataFrame])
@pytest.mark.parametrize("has_dates", [False, True])
def test_large_mixed_frame_is_encoded_as_its_rows(make_frame, has_dates):
    rows = [
        {
            "city": [None, "Boston", "Paris"][index % 3],
            "size": x["size"] if index % 7 else None,
            "review": f"arrived {index % 11} days late",
            "children": index % 4,
            "zip": index % 5,
            "is_new": index % 2 == 0,
            **({"day": pd.Timestamp(2026, 1, 1 + index % 28).to_pydatetime()} if has_dates else {}),
        }
        for index, x in enumerate(make_rows(260))
    ]
    contents = []
    for X in (make_frame(rows), rows):
        model = SVR(kinds={"zip": "category"})
        model.learn_many(X, np.zeros(len(rows)))
        contents.append(read_stored_content(model))
    for key in ("keys", "encoding"):
        assert contents[0][key] == contents[1][key]
    for key in ("bounds", "columns", "values"):
        np.testing.assert_array_equal(contents[0]["machines"][0][key], contents[1]["machines"][0][key])


# Feature usage.


@pytest.mark.parametrize("has_partition", [False, True])
def test_feature_of_older_samples_is_used_only_by_trees(monkeypatch, has_partition):
    partition = PartitionConfig(split_size=100, block_size=90, max_leaf_size=200, n_tuning_steps=4)
    config = EnsembleConfig(
        primary_window=60, max_rbf_samples=60, has_partition=has_partition, partition=partition
    )
    monkeypatch.setattr(AutoSVR, "_config", config)
    rows = make_rows(400)
    for index, x in enumerate(rows):
        x["city"] = ["Boston", "Paris"][index % 2]
        x.update({"shop": f"shop {index % 3}"} if index < 150 else {})
    model = learn_rows(fit_rows(AutoSVR(), rows[:330]), rows[330:])
    assert model.columns["shop"] == ("category" if has_partition else "left out")
    state = model._manager.state
    with warnings.catch_warnings(action="error"):
        warn_unused_features(state.encoder.column_table, state.backend)
