"""The incidents of `AutoDetector` under the default alert rule, for one series and for many."""

import json

import numpy as np
import pytest

from streamsvm import AutoDetector
from streamsvm.streaming.consuming import consume
from streamsvm.streaming.evaluation.alerts import QuantileAlerter
from streamsvm.streaming.evaluation.evaluator import PrequentialEvaluator, enumerate_rows


def collect_results(evaluator, samples, **options):
    results = []
    rows = enumerate_rows((x, None) for x in samples)
    evaluator.process_rows(rows, lambda row, result: results.append(result), **options)
    return results


def find_incidents(samples, **params):
    """Return the indices of the rows of each incident."""
    incidents = {}
    for index, result in enumerate(collect_results(PrequentialEvaluator(AutoDetector(**params)), samples)):
        assert result.is_alert == (result.incident is not None)
        incidents.setdefault(result.incident, []).append(index)
    del incidents[None]
    assert list(incidents) == list(range(1, len(incidents) + 1))
    return list(incidents.values())


def make_samples(values):
    return [{"value": value} for value in values.tolist()]


def make_noise(*shape):
    return np.random.default_rng(0).normal(size=shape)


def make_host_samples(values):
    return [{"host": f"host_{host}", "cpu": cpu} for step in values.tolist() for host, cpu in enumerate(step)]


def test_alerts_within_timeout_of_same_series_share_incident_number():
    alerter = QuantileAlerter(warm_up=2)
    alerter.skip_warm_up([1.0], n_rows=2)
    alert_steps = {("a",): {0, 12, 25}, ("b",): {1, 2}}
    incidents = []
    for step in range(30):
        for key, steps in alert_steps.items():
            result = alerter.apply_threshold(9.0 * (step in steps), key)
            alerter.record_incident(result)
            incidents += [result.incident] * result.is_alert
    assert incidents == [1, 2, 2, 1, 3]
    assert alerter.get_summary()["incidents"] == 3


@pytest.mark.parametrize("shift", [pytest.param(6, marks=pytest.mark.long), 30])
def test_lasting_level_change_is_one_incident_without_blind_period(shift):
    values = make_noise(800)
    values[400:] += shift
    values[[480, 700]] = shift + 9
    incidents = find_incidents(make_samples(values))
    assert [incident[0] for incident in incidents] == [400, 480, 700]
    assert len(incidents[0]) <= 50


@pytest.mark.parametrize(
    ("earlier", "later"),
    [({}, {"new": 5.0}), ({"site": "north"}, {"site": "NORTH-1"})],
    ids=["new column", "renamed category"],
)
def test_lasting_schema_change_is_one_incident_without_blind_period(earlier, later):
    values = make_noise(700)
    values[500] = 12
    samples = [x | (earlier if index < 400 else later) for index, x in enumerate(make_samples(values))]
    incidents = find_incidents(samples)
    assert [incident[0] for incident in incidents] == [400, 500]
    assert len(incidents[0]) <= 50


def test_detector_learns_values_after_initial_missing_rows():
    values = make_noise(700)
    values[600] = 12
    incidents = find_incidents([{"value": None}] * 300 + make_samples(values)[300:])
    assert incidents[-1] == [600]
    assert len(incidents) <= 2


def test_drop_in_rising_counter_alerts():
    values = np.arange(500.0)
    values[450:461] = 300
    assert [incident[0] for incident in find_incidents(make_samples(values))] == [450]


@pytest.mark.parametrize(("period", "noise"), [pytest.param(24, 0.0, marks=pytest.mark.long), (50, 0.05)])
def test_periodic_signal_that_goes_flat_alerts(period, noise):
    values = np.sin(np.arange(700) * 2 * np.pi / period)
    values[600:] = 0.0
    incidents = find_incidents(make_samples(values + noise * make_noise(700)))
    assert 600 <= incidents[0][0] <= 600 + period


@pytest.mark.parametrize(
    ("sentinel_row", "by"),
    [
        (200, None),
        *(pytest.param(*case, marks=pytest.mark.long) for case in [(10, None), (300, None), (300, "host")]),
    ],
)
def test_sentinel_value_does_not_mask_later_anomaly(sentinel_row, by):
    values = make_noise(350, 1)
    values[sentinel_row] = np.finfo(np.float32).max
    values[340] = 6
    assert find_incidents(make_host_samples(values), by=by)[-1][0] == 340


def test_jump_of_one_host_among_twenty_is_one_incident():
    values = np.linspace(10, 80, 20) + make_noise(30, 20)
    values[22:, 3] += 30
    (incident,) = find_incidents(make_host_samples(values), by="host")
    assert incident[0] == 22 * 20 + 3
    assert {index % 20 for index in incident} == {3}


@pytest.mark.long
def test_lasting_change_of_one_key_becomes_its_baseline():
    values = np.array([10, 500]) + make_noise(260, 2) * [1, 20]
    values[150:, 0] += 30
    values[240, 0] += 9
    incidents = find_incidents(make_host_samples(values), by="host")
    assert [incident[0] for incident in incidents] == [300, 480]


def test_rows_that_are_not_learned_are_numbered_and_not_compared_with_last_learned_row():
    samples = make_samples(np.sin(np.arange(400) / 8))
    evaluator = PrequentialEvaluator(AutoDetector())
    collect_results(evaluator, samples)
    queries = [{"value": 9.0}, *samples[:50], {"value": 9.0}]
    results = collect_results(evaluator, queries, learn=False)
    assert [result.incident for result in results] == [1, *[None] * 50, 2]


@pytest.mark.long
def test_keyed_alerts_resumed_from_json_match_uninterrupted_run():
    values = np.array([10, 50, 90]) + make_noise(120, 3)
    values[98:, 1] += 30
    values[110, 2] += 30
    samples = make_host_samples(values)
    original = PrequentialEvaluator(AutoDetector(by="host"))
    collect_results(original, samples[:300])
    state = json.loads(json.dumps(original.to_state(), allow_nan=False))
    resumed = PrequentialEvaluator.from_state(state, original.model.clone(include_attributes=True))
    expected = [result.incident for result in collect_results(original, samples[300:])]
    assert set(expected) == {None, 1, 2}
    assert [result.incident for result in collect_results(resumed, samples[300:])] == expected


def test_consumer_stores_nothing_of_erased_or_idle_key(tmp_path):
    events = make_host_samples(np.array([10, 50]) + make_noise(150, 2))
    messages = [
        {"id": "first", "host": "idle_host", "cpu": 30.0},
        *({"id": f"event_{index}", **event} for index, event in enumerate(events)),
        {"id": "last", "host": "erased_host", "cpu": 30.0},
    ]
    path = tmp_path / "model.svm"
    options = {"id": "id", "checkpoint": path}
    consume(messages, AutoDetector(by="host", window=200), **options)
    assert b"idle_host" not in path.read_bytes()
    assert b"erased_host" in path.read_bytes()
    messages += [{"_op": "forget", "id": "last"}, {"id": "jump", "host": "host_0", "cpu": 50.0}]
    replies = []
    consume(messages, AutoDetector(by="host", window=200), on_output=replies.append, **options)
    assert b"erased_host" not in path.read_bytes()
    assert next(reply for reply in replies if reply["id"] == "jump")["incident"] == 1
