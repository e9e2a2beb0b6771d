"""Input drift monitoring: its cost, its false alarms and its detection delay. One thread."""

import datetime
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import wraps
from typing import Any
from unittest import mock

import numpy as np
import orjson
from threadpoolctl import threadpool_limits

import streamsvm
from benchmarks import common
from benchmarks.common import filter_dataset_names, print_table_header, print_table_row, print_target_check
from streamsvm.streaming.consuming import consume
from streamsvm.streaming.drift.monitor import DriftMonitor


def generate_mixed_rows(row_count: int, seed: int = 0) -> Iterator[dict[str, Any]]:
    """Yield a stationary stream with a feature of each kind that could cause a false alarm."""
    rng = np.random.default_rng(seed)
    start_time, level = datetime.datetime(2024, 1, 1), 0.0
    for index in range(row_count):
        level = 0.999 * level + rng.normal()
        yield {
            "amount": rng.lognormal(3, 1.5),
            "loss": rng.lognormal(0, 3),
            "return": rng.standard_cauchy(),
            "merchant": f"m{rng.zipf(1.2) % 5000}",
            "country": f"c{rng.zipf(2.5)}",
            "session": f"s{index // 20}",
            "time": (start_time + datetime.timedelta(seconds=4 * index)).isoformat(),
            "counter": index,
            "daily_total": index % 5000,
            "level": level,
            "is_night": index % 3000 > 2000,
            "retries": int(rng.poisson(0.05)),
            "comment": " ".join(f"w{word}" for word in rng.zipf(1.5, 5) % 300),
            "embedding": rng.normal(size=4).tolist(),
            "host": f"h{index % 50}",
            "load": 1.2 ** (index % 50) * rng.uniform(1, 2),
            "coupon": rng.exponential(5) if rng.random() < 0.25 else None,
            **{f"item{item}": 1.0 for item in rng.zipf(1.3, 3) % 200},
        }


def _load_rows(name: str, row_count: int) -> tuple[list[dict[str, Any]], list[Any]]:
    if name == "mixed":
        rows = list(generate_mixed_rows(row_count))
        return rows, [row["return"] > 0 for row in rows]
    X, y = common.load_dataset(name, row_count)
    return common.convert_to_dicts(X), common.binarize_labels(y).tolist()


def _find_first_alarms(rows: Iterable[dict[str, Any]]) -> dict[str, int]:
    """Return the row count at which each feature is first reported, with a model that only holds samples."""
    model = streamsvm.OneClassSVM(update_every=10**9)
    alarms: dict[str, int] = {}
    row_count = 0
    monitor = DriftMonitor(model, lambda name, message: alarms.setdefault(name, row_count))
    for row_count, x in enumerate(rows, 1):  # noqa: B007
        monitor.record_row(x, {})
        model.learn_one(x)
    return alarms


def benchmark_cost() -> None:
    """The monitor's share of the CPU time of `consume`, without replies."""
    print_table_header("data", "model", "rows", "µs per row", "monitor, µs per row", "share, %")
    shares = []
    for name in filter_dataset_names(["banana", "elec2", "ijcnn1", "mixed"]):
        for model, row_count in ((streamsvm.SVC(), 20_000), (streamsvm.AutoSVC(), 5000)):
            rows, labels = _load_rows(name, row_count)
            messages = [orjson.dumps(x | {"y": y}) for x, y in zip(rows, labels, strict=True)]
            check_seconds: list[float] = []
            timed_check = _record_cpu_seconds(DriftMonitor._check_rows, check_seconds)
            total_seconds: list[float] = []
            with mock.patch.object(DriftMonitor, "_check_rows", timed_check):
                _record_cpu_seconds(consume, total_seconds)(messages, model, target="y")
            # A timer around each call of `record_row` would take longer than the call.
            monitor = DriftMonitor(None, print)
            start_time = time.process_time()
            for x in rows:
                monitor.record_row(x, x)
            seconds = time.process_time() - start_time + sum(check_seconds)
            shares.append(100 * seconds / total_seconds[0])
            microseconds = [1e6 * value / len(rows) for value in (total_seconds[0], seconds)]
            print_table_row(name, type(model).__name__, len(rows), *microseconds, shares[-1])
    print_target_check("maximum share, %", max(shares), maximum=3)


def _record_cpu_seconds(function: Callable[..., Any], durations: list[float]) -> Callable[..., None]:
    """Wrap `function`, so that each call appends its CPU time to `durations`."""

    @wraps(function)
    def call_function(*arguments: Any, **keywords: Any) -> None:
        start_time = time.process_time()
        function(*arguments, **keywords)
        durations.append(time.process_time() - start_time)

    return call_function


def benchmark_stationary() -> None:
    """The features that are reported in up to 100,000 unchanged rows, with the row of the first report."""
    print_table_header("data", "rows", "reported")
    for name in filter_dataset_names(["mixed", "ijcnn1", "weather", "bike_hourly", "letter", "elec2"]):
        rows, _ = _load_rows(name, 100_000)
        alarms = _find_first_alarms(rows)
        print_table_row(name, len(rows), alarms or "none")
        if name == "mixed":
            print_target_check("false alarms", len(alarms), maximum=0)


def benchmark_delay() -> None:
    """The rows from a change until its report, at five positions in the mixed stream."""
    print_table_header("change", "feature", "maximum delay")
    scaled_names = ["amount", "loss", "return", "counter", "level", "load", "coupon"]
    changes: dict[str, tuple[list[str], Callable[[Any], Any]]] = {
        "times 100": (scaled_names, lambda value: value and value * 100),
        "divided by 100": (scaled_names, lambda value: value and value / 100),
        "removed": (["amount", "merchant", "time", "retries", "comment", "coupon"], lambda value: None),
        "new categories": (["merchant", "country", "host"], str.upper),
    }
    rows = list(generate_mixed_rows(4000))
    max_delays = []
    for title, (names, change) in changes.items():
        delays: dict[str, list[float]] = {name: [] for name in names}
        for start in range(1000, 3500, 500):
            changed_rows = [x | {name: change(x[name]) for name in names} for x in rows[start : start + 500]]
            alarms = _find_first_alarms(rows[:start] + changed_rows)
            for name in names:
                delays[name].append(alarms.get(name, np.inf) - start)
        for name in names:
            max_delays.append(max(delays[name]))
            print_table_row(title, name, max_delays[-1])
    print_target_check("maximum delay", max(max_delays), maximum=300)


if __name__ == "__main__":
    warnings.simplefilter("ignore", streamsvm.FeatureWarning)
    with threadpool_limits(1):
        common.run_benchmarks(__doc__, benchmark_cost, benchmark_stationary, benchmark_delay)
