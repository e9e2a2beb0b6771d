"""Forecasts of many series by one `AutoForecaster`, beside statsforecast."""

import json
import resource
import subprocess
import sys
import time
from statistics import geometric_mean

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from benchmarks import common
from benchmarks.common import filter_dataset_names, print_table_header, print_table_row, print_target_check
from streamsvm import AutoForecaster

KEY_COUNT = 10_000
_MIN_CONTINUOUS_FRACTION = 0.9  # A panel is continuous if this fraction of its targets is not 0.

# statsforecast requires an older pandas, so it runs in an environment of its own.
_PEER_COMMAND = (
    sys.executable,
    "-m",
    "uv",
    "run",
    "--quiet",
    "--no-project",
    "--with=statsforecast",
    "python",
    "-c",
)
_PEER_PROGRAM = """
import json, sys, time, numpy
from statsforecast.models import AutoETS
histories, season, horizon = json.load(sys.stdin)
start = time.process_time()
for history in histories:
    AutoETS(season_length=season).forecast(numpy.array(history), horizon)
print(time.process_time() - start)
"""


def compute_mase(histories: list[np.ndarray], errors: np.ndarray, season: int) -> float:
    """Return the mean over the series of the absolute `errors`, scaled by the seasonal-naive error."""
    scales = np.array([np.abs(history[season:] - history[:-season]).mean() for history in histories])
    return float((np.abs(errors).mean(axis=1)[scales > 0] / scales[scales > 0]).mean())


def measure_peer_seconds(histories: list[np.ndarray], season: int, horizon: int) -> float:
    arguments = json.dumps([[history.tolist() for history in histories], season, horizon])
    return float(subprocess.check_output((*_PEER_COMMAND, _PEER_PROGRAM), input=arguments, text=True))


def benchmark_accuracy() -> None:
    """MASE relative to the best statsforecast model's, the 90% intervals, and CPU time beside AutoETS."""
    directory = common.options.data / "panels"
    index = json.loads((directory / "index.json").read_text())
    common.load_compiled_code()
    print_table_header("panel", "series", "MASE", "ratio", "first third", "last third", "seconds", "AutoETS")
    ratios, coverages, time_ratios = [], [], []
    for name in filter_dataset_names(index):
        horizon, season = index[name]["horizon"], index[name]["season"]
        table = pd.read_parquet(directory / f"{name}.parquet").sort_values(["unique_id", "ds"])
        is_future = table.groupby("unique_id").cumcount(ascending=False) < horizon
        history, targets = table[~is_future], table.y[is_future].to_numpy().reshape(-1, horizon)
        start = time.process_time()
        model = AutoForecaster(by="unique_id")
        model.learn_many(history.y, history.drop(columns="y"))
        forecasts = model.forecast_many(horizon)
        seconds = time.process_time() - start
        predictions, low, high = forecasts[["prediction", "low", "high"]].to_numpy().T.reshape(3, -1, horizon)
        histories = [group.to_numpy() for _, group in history.groupby("unique_id").y]
        mase = compute_mase(histories, predictions - targets, season)
        coverage = ((low <= targets) & (targets <= high)).mean(axis=0)
        thirds = [float(coverage[: horizon // 3].mean()), float(coverage[-(horizon // 3) :].mean())]
        peer_seconds = measure_peer_seconds(histories, season, horizon)
        ratios.append(mase / min(index[name]["peers"].values()))
        coverages += thirds if (table.y != 0).mean() >= _MIN_CONTINUOUS_FRACTION else []
        time_ratios.append(seconds / peer_seconds)
        print_table_row(name, len(histories), mase, ratios[-1], *thirds, seconds, peer_seconds)
    print()
    print_target_check("geometric mean", geometric_mean(ratios), maximum=0.8)
    print_target_check("maximum", max(ratios), maximum=1)
    print_target_check("maximum time ratio", max(time_ratios), maximum=1)
    if coverages:
        print_target_check("minimum coverage of a continuous panel", min(coverages), minimum=0.85)
        print_target_check("maximum coverage", max(coverages), maximum=0.95)


def benchmark_keys() -> None:
    """Time and peak memory with 10,000 daily series, in a full default window. Run this part alone."""
    model = AutoForecaster(by="store")
    days = pd.date_range("2024-01-01", periods=model.window_ // KEY_COUNT + 1)
    table = pd.MultiIndex.from_product([days, range(KEY_COUNT)], names=["day", "store"]).to_frame(index=False)
    rng = np.random.default_rng(0)
    sales = rng.poisson(
        rng.lognormal(4, 1, KEY_COUNT)[table.store] * np.where(table.day.dt.day_of_week < 5, 1.0, 1.5)
    )
    rows = table[-KEY_COUNT:].to_dict("records")
    common.load_compiled_code()

    def learn_next_day() -> None:
        for y, x in zip(sales[-KEY_COUNT:].tolist(), rows, strict=True):
            model.learn_one(y, x)

    print_table_header("learn_many, s", "learn_one, ms", "forecast_many(7), s", "erasure, s")
    print_table_row(
        common.measure_seconds(lambda: model.learn_many(sales[:-KEY_COUNT], table[:-KEY_COUNT])),
        1000 * common.measure_seconds(learn_next_day) / KEY_COUNT,
        common.measure_seconds(lambda: model.forecast_many(7)),
        common.measure_seconds(lambda: (model.forget(len(table) - 1), model.flush())),
    )
    print_target_check("peak MiB", resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, maximum=1024)


if __name__ == "__main__":
    with threadpool_limits(1):
        common.run_benchmarks(__doc__, benchmark_keys, benchmark_accuracy)
