"""Tests of input drift monitoring in the consumer, its metrics and the commands."""

import json
import logging
import pickle
import random
import re
import urllib.request

import pytest
from click.testing import CliRunner
from prometheus_client.parser import text_string_to_metric_families
from river import dummy
from scipy.stats import chi2_contingency

import streamsvm
from streamsvm import SVC
from streamsvm.cli import main
from streamsvm.streaming.consumer.checkpointing import CheckpointedProcessor
from streamsvm.streaming.consumer.monitoring import MetricsServer
from streamsvm.streaming.consuming import consume
from streamsvm.streaming.drift.monitor import MAX_DRIFTED_FEATURES, DriftMonitor
from streamsvm.streaming.drift.statistics import has_rate_dropped

pytestmark = pytest.mark.filterwarnings("ignore::streamsvm.FeatureWarning")

ROLES = {"target": "y", "id": "id", "owner": "user"}


def make_events(start, stop, change=lambda event: event):
    events = []
    for index in range(start, stop):
        rng = random.Random(index)
        event = {
            "id": index,
            "user": "regular",
            "amount": rng.lognormvariate(3, 2),
            "region": rng.choice(["north", "south", "east"]),
            "merchant": f"m{int(rng.paretovariate(0.3))}",
            "retries": int(rng.random() < 0.03),
            "counter": index,
            "load": 1.2 ** (index % 50) * rng.uniform(1, 2),
            "time": f"2024-01-{1 + index // 1440:02}T{index // 60 % 24:02}:{index % 60:02}:00",
            "note": " ".join(rng.sample(["card", "cash", "late", "gift", "bulk", "new"], 4)),
            "point": [rng.gauss(0, 1), rng.gauss(0, 1)],
            **({"coupon": rng.expovariate(0.2)} if rng.random() < 0.3 else {}),
            "y": rng.random() < 0.5,
        }
        events.append(change(event))
    return events


def rename_field(name, new_name):
    return lambda event: {new_name if key == name else key: value for key, value in event.items()}


def convert_field(name, convert):
    return lambda event: event | ({name: convert(event[name])} if name in event else {})


convert_to_cents = convert_field("amount", lambda value: 100 * value)


def make_model(window=500):
    return streamsvm.SVC(window=window, standardize=True, update_every=50)


def find_drifted_features(messages, model=None, **settings):
    return consume(messages, model or make_model(), **ROLES, **settings).summary()["drifted_features"]


def list_logged_features(caplog):
    return sorted(re.findall(r"the feature '(.*?)' has drifted", caplog.text))


@pytest.fixture(autouse=True)
def capture_warnings(caplog):
    caplog.set_level(logging.WARNING, "streamsvm")


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (rename_field("amount", "total"), ["amount", "total"]),
        (rename_field("coupon", "voucher"), ["coupon", "voucher"]),
        (rename_field("retries", "attempts"), ["retries"]),
        (convert_to_cents, ["amount"]),
        (convert_field("amount", lambda value: value / 100), ["amount"]),
        (convert_field("load", lambda value: 100 * value), ["load"]),
        (convert_field("counter", lambda value: value / 100), ["counter"]),
        (convert_field("point", lambda point: [100 * entry for entry in point]), ["point"]),
        (convert_field("point", lambda point: [*point, 1.0]), ["point"]),
        (convert_field("amount", lambda value: f"EUR-{value:.2f}x"), ["amount"]),
        (convert_field("time", lambda value: 1.7e9), ["time"]),
        (convert_field("region", len), ["region"]),
        (convert_field("region", str.upper), ["region"]),
    ],
)
def test_change_is_reported_within_300_rows_and_logged_once(change, expected, caplog):
    assert find_drifted_features(make_events(0, 500) + make_events(500, 800, change)) == expected
    assert list_logged_features(caplog) == expected


@pytest.mark.parametrize("row_count", [2000, pytest.param(40_000, marks=pytest.mark.long)])
def test_stationary_stream_reports_nothing(row_count, caplog):
    assert find_drifted_features(make_events(0, row_count)) == []
    assert list_logged_features(caplog) == []


@pytest.mark.parametrize(
    "model",
    [
        streamsvm.AutoSVC(),
        pytest.param(streamsvm.AutoDetector(by="region"), marks=pytest.mark.long),
        pytest.param(streamsvm.AutoForecaster(by="region"), marks=pytest.mark.long),
    ],
    ids=lambda model: type(model).__name__,
)
def test_self_tuning_model_reports_only_changed_feature(model):
    rng = random.Random(0)
    events = [
        {
            "region": "ab"[index % 2],
            "price": rng.uniform(1, 3) * (100 if index >= 190 else 1),
            "weight": f"{rng.randint(1, 9)} kg",
            "y": index % 3,
        }
        for index in range(290)
    ]
    assert consume(events, model, target="y").summary()["drifted_features"] == ["price"]


def test_drift_outlasts_window_and_ends_when_input_recovers(caplog):
    messages = make_events(0, 300) + make_events(300, 1000, convert_to_cents)
    assert find_drifted_features(messages, make_model(60)) == ["amount"]
    assert find_drifted_features(messages + make_events(1000, 1400), make_model(60)) == []


def test_drift_expires_after_model_has_adopted_new_unit():
    model, warned_names = streamsvm.OneClassSVM(window=100, update_every=10**6), []
    monitor = DriftMonitor(model, lambda name, message: warned_names.append(name))
    for index in range(11_000):
        x = {"price": (1 + index % 7) * (100.0 if index >= 300 else 1.0)}
        monitor.record_row(x, {})
        if index < 500:
            model.learn_one(x)
        if index == 10_000:
            assert monitor.drifted_features == ["price"]
    assert (monitor.drifted_features, warned_names) == ([], ["price"])


def test_model_without_held_samples_reports_invalid_field():
    messages = make_events(0, 100) + make_events(100, 200, convert_field("amount", lambda value: "high"))
    assert find_drifted_features(messages, dummy.NoChangeClassifier()) == ["amount"]


@pytest.mark.parametrize("restart_index", [450, 700])
def test_restart_keeps_drift_without_second_warning(restart_index, tmp_path, caplog):
    messages = make_events(0, 400) + make_events(400, 700, convert_to_cents)
    find_drifted_features(messages[:restart_index], checkpoint=tmp_path / "state")
    assert find_drifted_features(messages[restart_index:], checkpoint=tmp_path / "state") == ["amount"]
    assert list_logged_features(caplog) == ["amount"]


def test_drift_state_does_not_depend_on_erased_sample():
    states = []
    for fields in ({}, {"amount": 1e9, "region": "secret", "secret": 1.0}):
        messages = make_events(0, 300) + make_events(300, 480, convert_field("region", str.upper))
        for index in (5, 470):
            messages[index] |= {"user": "ann", **fields}
        processor = consume([*messages, {"_op": "forget", "user": "ann"}], make_model(), **ROLES)
        states.append(processor.to_state()["drift"])
        monitor_state = vars(processor._drift_monitor) | {"_warn": None, "_model": None}
        assert b"secret" not in pickle.dumps(monitor_state)
    assert list(states[0]) == ["region"]
    assert states[0] == states[1]


def test_erasure_of_drifted_rows_ends_drift():
    messages = make_events(0, 300) + make_events(300, 480, lambda event: event | {"user": "ann", "extra": 1})
    assert find_drifted_features(messages) == ["extra"]
    assert find_drifted_features([*messages, {"_op": "forget", "user": "ann"}]) == []


def test_frequent_erasures_do_not_hide_drift(caplog):
    messages = make_events(0, 300)
    for start in range(300, 600, 60):
        messages += [*make_events(start, start + 60, convert_to_cents), {"_op": "forget", "id": start - 9}]
    assert find_drifted_features(messages) == list_logged_features(caplog) == ["amount"]


def test_metrics_keep_feature_names_as_text_and_bound_their_count():
    odd_name = 'a"} 1\n\\b'
    extra_fields = {odd_name: 1, "b" * 500: 1} | {f"field{index}": 1 for index in range(150)}
    messages = make_events(0, 100) + make_events(100, 200, lambda event: event | extra_fields)
    server = MetricsServer(0)
    try:
        server.add_partition(0, CheckpointedProcessor(consume(messages, make_model(), **ROLES), 1))
        server.publish({0: 0})
        with urllib.request.urlopen(f"http://127.0.0.1:{server._server.server_port}/metrics") as response:
            text = response.read().decode()
    finally:
        server.close()
    samples = {family.name: family.samples for family in text_string_to_metric_families(text)}
    names = {sample.labels["feature"] for sample in samples["streamsvm_feature_drift"]}
    assert names >= {odd_name, "b" * 200}
    assert len(names) == samples["streamsvm_drifted_features"][0].value == MAX_DRIFTED_FEATURES


@pytest.mark.parametrize("convert", [lambda value: 100 * value, lambda value: "high"])
def test_run_and_predict_report_drift(convert, tmp_path):
    def write_rows(name, events):
        (tmp_path / name).write_text(
            "amount,y\n" + "".join(f"{row['amount']},{row['y']}\n" for row in events)
        )
        return str(tmp_path / name)

    events, checkpoint = make_events(0, 1000), str(tmp_path / "model.svm")
    drifted_events = make_events(1000, 1010) + make_events(1010, 1300, convert_field("amount", convert))
    arguments = ["--model", "svc", "--param", "window=100", "--target", "y", "--json", "--skip-bad-rows"]
    runner = CliRunner()
    result = runner.invoke(
        main, ["run", write_rows("old.csv", events), *arguments, "--checkpoint", checkpoint]
    )
    assert json.loads(result.stdout)["drifted_features"] == []
    result = runner.invoke(main, ["run", write_rows("all.csv", events + drifted_events), *arguments])
    assert json.loads(result.stdout)["drifted_features"] == ["amount"]
    assert result.stderr.count("'amount' has drifted") == 1
    result = runner.invoke(
        main, ["predict", checkpoint, write_rows("new.csv", drifted_events), "--skip-bad-rows"]
    )
    assert result.stderr.count("'amount' has drifted") == 1


@pytest.mark.parametrize(("factor", "expected_names"), [(1, []), (100, ["amount"])])
def test_file_shorter_than_check_interval_is_checked(factor, expected_names):
    model = SVC()
    model.learn_many([{"amount": 1.0 + index % 7} for index in range(100)], [True, False] * 50)
    monitor = DriftMonitor(model, lambda name, message: None)
    rows = [({"amount": factor * (1.0 + index % 7)}, None, {}, index) for index in range(60)]
    assert list(monitor.record_rows(rows)) == rows and monitor.drifted_features == expected_names


def test_scattered_invalid_rows_in_file_are_not_drift(tmp_path):
    lines = [f"{'oops' if index % 10 == 9 else index % 7},{index % 3 > 0}\n" for index in range(1100)]
    (tmp_path / "valid.csv").write_text("amount,y\n" + "".join(line for line in lines if "oops" not in line))
    (tmp_path / "rows.csv").write_text("amount,y\n" + "".join(lines))
    runner, checkpoint = CliRunner(), str(tmp_path / "model.svm")
    arguments = ["--model", "svc", "--param", "window=60", "--target", "y", "--checkpoint", checkpoint]
    runner.invoke(main, ["run", str(tmp_path / "valid.csv"), *arguments])
    arguments = ["--from", checkpoint, "--json", "--skip-bad-rows"]
    result = json.loads(runner.invoke(main, ["run", str(tmp_path / "rows.csv"), *arguments]).stdout)
    assert (result["skipped"], result["drifted_features"]) == (110, [])


@pytest.mark.parametrize("count", range(0, 16, 2))
def test_rate_test_matches_scipy(count):
    statistic = chi2_contingency([[20, 20], [count, 200 - count]], False, "log-likelihood").statistic
    assert has_rate_dropped(0.5, 40, count / 200, 200) == (statistic > 32)
