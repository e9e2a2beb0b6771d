"""Forecast errors on real and synthetic series, relative to the error of repeating the last target."""

import itertools
import json
import math
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from click.testing import CliRunner
from river import linear_model, time_series
from threadpoolctl import threadpool_limits

import streamsvm
from benchmarks import common
from benchmarks.common import filter_dataset_names, print_table_header, print_table_row, print_target_check
from streamsvm import cli
from streamsvm.io.options import ReadOptions
from streamsvm.io.source import open_source

_MIN_COVERAGE_ROWS = 1000  # Coverage is checked only for series with this many rows.
_MAX_COMPARED_ROWS = 2500
_ORIGIN_COUNT = 50  # The number of forecasts made one season ahead.


class Series(NamedTuple):
    name: str
    source: str
    target: str | None
    season: int  # The peers are given this period. For a series without a season, it is only the horizon.
    is_held_out: bool = False
    missing: tuple[str, ...] = ()


def _write_csv(table: pd.DataFrame, path: Path) -> str:
    table.to_csv(path, index=False)
    return str(path)


def _load_bike_table() -> pd.DataFrame:
    with np.load(common.options.data / "bike_hourly.npz") as data:
        return pd.DataFrame(data["X"], columns=data["feature_names"]).assign(rentals=data["y"])


def _make_synthetic_series() -> dict[str, tuple[pd.DataFrame, int]]:
    rng = np.random.default_rng(7)
    days = np.arange(1500)
    dates = pd.DataFrame({"day": pd.date_range("2020-01-01", periods=len(days))})
    is_promoted = rng.random(len(days)) < 0.1
    week = np.array([0.8, 0.9, 0.9, 1.0, 1.3, 1.6, 0.5])[days % 7]
    demand = (40 + 0.05 * days) * week * (1 + 0.3 * np.sin(math.tau * days / 365)) * (1 + 0.6 * is_promoted)
    levels = (rng.normal(0, 30, len(days)) * (rng.random(len(days)) < 0.01)).cumsum()
    return {
        "synthetic shop": (dates.assign(promotion=1 * is_promoted, y=rng.poisson(demand)), 7),
        "synthetic jumps": (dates.assign(y=levels + 5 * week + rng.normal(size=len(days))), 7),
        "random walk": (dates.assign(y=rng.normal(size=len(days)).cumsum()), 7),
    }


def _iter_series() -> Iterator[Series]:
    files = common.options.data / "files"
    with tempfile.TemporaryDirectory() as directory:
        all_series = [
            Series("airline-passengers", str(files / "airline-passengers.csv"), "Passengers", 12),
            Series("daily-min-temperatures", str(files / "daily-min-temperatures.csv"), "Temp", 365),
            Series("pollution", str(files / "pollution.csv"), "pm2.5", 24),
            Series("bike_hourly", _write_csv(_load_bike_table(), Path(directory, "bike.csv")), "rentals", 24),
            Series("WaterFlow", "river:WaterFlow", None, 24),
            Series("TrumpApproval", "river:TrumpApproval", None, 7),
            Series("nab_latency", str(files / "nab_latency.csv"), "value", 288, is_held_out=True),
            Series(
                "AirQualityUCI",
                str(files / "AirQualityUCI.csv"),
                "T",
                24,
                is_held_out=True,
                missing=("-200",),
            ),
        ]
        for name, (table, season) in _make_synthetic_series().items():
            all_series.append(
                Series(name, _write_csv(table, Path(directory, f"{name}.csv")), "y", season, is_held_out=True)
            )
        yield from (series for series in all_series if filter_dataset_names([series.name]))


def _run_command(series: Series, *options: str) -> dict[str, Any]:
    arguments = [
        "run",
        series.source,
        "--json",
        *options,
        *(f"--missing={marker}" for marker in series.missing),
    ]
    arguments += ["--target", series.target] if series.target else []
    result = json.loads(CliRunner().invoke(cli.main, arguments, catch_exceptions=False).stdout)
    return result | {"ratio": result["mae"] / result["no_change_mae"]}


def benchmark_defaults() -> None:
    """`streamsvm run` with only the target set, and with `--model autosvr`."""
    print_table_header(
        "series", "split", "rows", "model", "error", "90% interval coverage", "AutoSVR's error"
    )
    ratios = []
    coverages = []
    for series in _iter_series():
        result = _run_command(series)
        coverage = result["interval_coverage"]
        split = "held out" if series.is_held_out else "tuned on"
        autosvr_ratio = _run_command(series, "--model", "autosvr")["ratio"]
        print_table_row(
            series.name, split, result["rows"], result["model"], result["ratio"], coverage, autosvr_ratio
        )
        ratios += [] if series.is_held_out else [result["ratio"]]
        coverages += [coverage] if result["rows"] >= _MIN_COVERAGE_ROWS else []
    print()
    if ratios:
        print_target_check("geometric mean, tuned on", geometric_mean(ratios), maximum=0.78)
        print_target_check("maximum", max(ratios), maximum=1)
    if coverages:
        print_target_check("minimum coverage of a long series", min(coverages), minimum=0.87)
        print_target_check("maximum coverage", max(coverages), maximum=0.93)


def _compute_relative_errors(model: Any, xs: list[Any], ys: list[float], season: int) -> tuple[float, float]:
    """Return the relative errors one step and one season ahead, scored from the third season.

    Both are infinite if the model diverges.
    """
    first_scored = 2 * season + 2
    origins = set(np.linspace(first_scored, len(ys) - season, _ORIGIN_COUNT).astype(int).tolist())
    error_sums = np.zeros((2, 2))  # For each horizon: the model's error and the no-change error.
    try:
        for step, y in enumerate(ys):
            for row, horizon in enumerate((1, season)):
                if step >= first_scored and (horizon == 1 or step in origins):
                    forecast = model.forecast(horizon, xs[step : step + horizon])[-1]
                    error_sums[row] += np.abs(ys[step + horizon - 1] - np.array([forecast, ys[step - 1]]))
            model.learn_one(y, xs[step])
    except OverflowError, ZeroDivisionError:
        return math.inf, math.inf
    return tuple(np.nan_to_num(error_sums[:, 0] / error_sums[:, 1], nan=math.inf).tolist())


def _iter_holt_winters_models(season: int) -> Iterator[Any]:
    for alpha, beta, gamma, multiplicative in itertools.product(
        (0.1, 0.4, 0.9), (0.001, 0.05), (0.1, 0.5), (False, True)
    ):
        yield time_series.HoltWinters(alpha, beta, gamma, seasonality=season, multiplicative=multiplicative)
    yield time_series.HoltWinters(alpha=0.9, beta=0.001)


def _iter_snarimax_models(season: int) -> Iterator[Any]:
    """Yield a grid of SNARIMAX models. The default regressor often diverges, so least squares is included."""
    for d, (sp, sd, sq) in itertools.product((0, 1), ((0, 0, 0), (1, 0, 0), (1, 1, 1))):
        for regressor in (None, linear_model.BayesianLinearRegression()):
            yield time_series.SNARIMAX(p=3, d=d, q=1, m=season, sp=sp, sd=sd, sq=sq, regressor=regressor)


def benchmark_peers() -> None:
    """Errors one step and one season ahead. Each peer gets the season and its best setting on the test rows.

    All models get the first 2,500 rows with a target. SNARIMAX runs with and without the numeric columns.
    """
    print_table_header(
        "series",
        "season",
        *(
            f"{name}, {horizon_name}"
            for horizon_name in ("1 step", "1 season")
            for name in ("AutoForecaster", "HoltWinters", "SNARIMAX")
        ),
    )
    for series in _iter_series():
        with open_source(series.source, ReadOptions(target=series.target, missing=series.missing)) as source:
            rows = list(
                itertools.islice(((x, y) for x, y, _, _ in source if y is not None), _MAX_COMPARED_ROWS)
            )
        xs, ys = map(list, zip(*rows, strict=True))
        numbers = pd.DataFrame(xs).select_dtypes("number").ffill().fillna(0.0)
        intercept_only = [{"intercept": 1.0} for _ in ys]
        season = series.season
        our_errors = _compute_relative_errors(streamsvm.AutoForecaster(), xs, ys, season)
        holt_winters_errors = np.min(
            [
                _compute_relative_errors(model, intercept_only, ys, season)
                for model in _iter_holt_winters_models(season)
            ],
            axis=0,
        )
        feature_sets = (
            [intercept_only]
            if numbers.empty
            else [intercept_only, numbers.assign(intercept=1.0).to_dict("records")]
        )
        snarimax_errors = np.min(
            [
                _compute_relative_errors(model, features, ys, season)
                for features in feature_sets
                for model in _iter_snarimax_models(season)
            ],
            axis=0,
        )
        print_table_row(
            series.name,
            season,
            *np.transpose([our_errors, holt_winters_errors, snarimax_errors]).ravel().tolist(),
        )


if __name__ == "__main__":
    with threadpool_limits(1):
        common.run_benchmarks(__doc__, benchmark_defaults, benchmark_peers)
