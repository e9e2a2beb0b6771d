"""AutoDetector's incidents and false pages with default settings, compared with the four-sigma rule."""

import json
import resource
import time
from typing import NamedTuple

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

import streamsvm
from benchmarks import common
from benchmarks.common import filter_dataset_names, print_table_header, print_table_row, print_target_check
from streamsvm.streaming.evaluation.evaluator import PrequentialEvaluator, enumerate_rows

IGNORED_FRACTION = 0.15
MAX_IGNORED_ROWS = 750
PAGE_TIMEOUT_ROWS = 12
RULE_WINDOW_ROWS = 288
KEY_COUNT = 10_000


class AlertCounts(NamedTuple):
    """The labelled windows that have an alert, and the pages, alerts and rows outside all windows."""

    found_count: int
    false_page_count: int
    false_alert_count: int
    normal_row_count: int


def count_alerts(alerts: np.ndarray, windows: np.ndarray) -> AlertCounts:
    """Score the boolean `alerts` against `windows`, a mask of shape (n_windows, n_rows)."""
    start = min(int(IGNORED_FRACTION * len(alerts)), MAX_IGNORED_ROWS)
    alerts, windows = alerts[start:], windows[:, start:]
    is_normal = ~windows.any(axis=0)
    indices = np.flatnonzero(alerts)
    pages = indices[np.diff(indices, prepend=-np.inf) > PAGE_TIMEOUT_ROWS]
    return AlertCounts(
        int((windows & alerts).any(axis=1).sum()),
        int(is_normal[pages].sum()),
        int(alerts[is_normal].sum()),
        int(is_normal.sum()),
    )


def apply_four_sigma_rule(values: pd.Series) -> np.ndarray:
    previous = values.shift().rolling(RULE_WINDOW_ROWS, min_periods=2)
    return ((values - previous.mean()).abs() > 4 * previous.std()).to_numpy()


def collect_alerts(evaluator: PrequentialEvaluator, frame: pd.DataFrame) -> np.ndarray:
    """Return whether each row of `frame` alerts before it is learned."""
    alerts: list[bool] = []
    rows = enumerate_rows((x, None) for x in frame.to_dict("records"))
    evaluator.process_rows(rows, lambda row, result: alerts.append(result.is_alert))
    return np.array(alerts)


def benchmark_keys() -> None:
    """The peak memory and the cost of 10,000 keys in a full default window."""
    rng = np.random.default_rng(0)
    levels = rng.uniform(10, 90, KEY_COUNT)
    hosts = [f"host_{index}" for index in range(KEY_COUNT)]

    def make_steps(step_count: int) -> pd.DataFrame:
        values = levels + rng.normal(size=(step_count, KEY_COUNT))
        return pd.DataFrame({"host": hosts * step_count, "cpu": values.ravel()})

    model = streamsvm.AutoDetector(by="host")
    model.learn_many(make_steps(25))
    start_time = time.process_time()
    alerts = collect_alerts(PrequentialEvaluator(model), make_steps(1))
    print(f"µs per row: {1e6 * (time.process_time() - start_time) / KEY_COUNT:.0f}; alerts: {alerts.sum()}")
    peak_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print_target_check("peak memory of the process, MiB", peak_mib, maximum=1024)


def benchmark_incidents() -> None:
    """Labelled series from the Numenta Anomaly Benchmark."""
    directory = common.options.data / "incidents"
    windows_by_name = json.loads((directory / "index.json").read_text())
    print_table_header("series", "incidents", "found", "false pages", "rule: found", "rule: false pages")
    totals = np.zeros((2, len(AlertCounts._fields)), dtype=int)
    for name in filter_dataset_names(list(windows_by_name)):
        frame = pd.read_parquet(directory / f"{name}.parquet")
        windows = np.array([frame.timestamp.between(*window) for window in windows_by_name[name]])
        detector = count_alerts(
            collect_alerts(PrequentialEvaluator(streamsvm.AutoDetector()), frame), windows
        )
        rule = count_alerts(apply_four_sigma_rule(frame.value), windows)
        print_table_row(name, *map(str, (len(windows), *detector[:2], *rule[:2])))
        totals += [detector, rule]
    detector, rule = (AlertCounts(*row) for row in totals.tolist())
    print()
    print_target_check("incidents found", detector.found_count, minimum=rule.found_count)
    print_target_check("false pages", detector.false_page_count, maximum=rule.false_page_count / 2)
    print_target_check(
        "normal rows that alert, %", 100 * detector.false_alert_count / detector.normal_row_count, maximum=1
    )


if __name__ == "__main__":
    with threadpool_limits(1):
        common.run_benchmarks(__doc__, benchmark_keys, benchmark_incidents)
