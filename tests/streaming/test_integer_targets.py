"""Integer targets are class codes or quantities, according to their histogram, name and dates."""

import json
from datetime import date, timedelta

import numpy as np
import pytest

from streamsvm.io.options import ReadOptions
from streamsvm.streaming.kafka.startup import _create_untrained_model
from streamsvm.streaming.model_selection import get_model_task, infer_source_task, infer_task
from tests.cli.test_cli import run_json_command
from tests.source_files import write_and_read_source


def repeat_codes(frequencies, start=0):
    return np.repeat(np.arange(start, start + len(frequencies)), frequencies).tolist()


@pytest.mark.parametrize("seed", range(5))
def test_prices_and_counts_are_regression_targets(seed):
    rng = np.random.default_rng(seed)
    for targets in (
        rng.integers(100_000, 900_000, 18),
        rng.integers(10, 500, 6),
        rng.permutation(18),
        rng.poisson(6, 200),
        rng.poisson(3, 1000),
        rng.geometric(0.3, 500).clip(max=19) - 1,
    ):
        assert infer_task(targets.tolist()) == "regression"


@pytest.mark.parametrize(
    "targets",
    [
        [],
        [200, 404, 500, 301] * 5,
        repeat_codes([50, 100, 200, 400, 250], start=1),
        repeat_codes([501, 423, 48, 21, 4, 2, 1]),
        repeat_codes([365, 488, 61, 5, 16, 30, 35], start=1),
        repeat_codes([70, 76, 17, 0, 13, 9, 29], start=1),
        *(np.random.default_rng(0).integers(10, size=size).tolist() for size in (12, 50, 1000)),
        np.random.default_rng(0).integers(20, size=300).tolist(),
    ],
)
def test_class_codes_are_classification_targets(targets):
    assert infer_task(targets) == "classification"


@pytest.mark.parametrize(
    ("name", "rows_per_day", "value_count", "expected_task"),
    [
        ("loaves", 1, 12, "regression"),
        ("loaves", 1, 4, "regression"),
        ("UnitsSold", 5, 3, "regression"),
        ("n_children", 5, 4, "regression"),
        ("y", 5, 12, "classification"),
        ("weather_code", 1, 12, "classification"),
        ("price_range", 5, 4, "classification"),
        ("sold", 1, 2, "classification"),
    ],
)
def test_source_task_uses_target_name_and_dates(tmp_path, name, rows_per_day, value_count, expected_task):
    rows = [
        f"{date(2024, 1, 1) + timedelta(index // rows_per_day)},{index % value_count}\n"
        for index in range(60)
    ]
    source, _ = write_and_read_source(tmp_path, f"day,{name}\n" + "".join(rows), target=name)
    assert infer_source_task(source) == expected_task
    messages = [json.dumps({"day": str(x["day"].date()), name: y}) for x, y, *_ in source.head_rows]
    consumer_model = _create_untrained_model(messages, ReadOptions(target=name), None, {})[0].model
    assert get_model_task(consumer_model) == expected_task


def test_consumer_classifies_target_that_is_declared_categorical():
    messages = [{"a": 1, "price": 1000 * index} for index in range(30)]
    options = ReadOptions(target="price", categorical=("price",))
    assert get_model_task(_create_untrained_model(messages, options, None, {})[0].model) == "classification"


def test_compare_uses_target_name_to_select_model():
    table = "a,units_sold\n" + "".join(f"{index / 7},{index % 3}\n" for index in range(20))
    assert (
        run_json_command("compare", "-", "--target", "units_sold", "--solvers", input=table)["model"] == "svr"
    )


@pytest.mark.parametrize(("last_target", "expected_task"), [(12.5, "regression"), (1, "classification")])
def test_task_of_file_sorted_by_target_is_inferred_beyond_head(tmp_path, last_target, expected_task):
    source, rows = write_and_read_source(
        tmp_path, "x,y\n" + "1,0\n" * 1200 + f"2,{last_target}\n", target="y"
    )
    assert infer_source_task(source) == expected_task
    assert len(rows) == 1201
