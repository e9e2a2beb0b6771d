"""The rule that decides whether a file holds series, and which columns are their keys."""

import numpy as np
import pandas as pd
import pytest

from streamsvm.io.options import ReadOptions
from streamsvm.streaming.training_source import open_training_source

STEPS = np.arange(240)
DAYS = pd.date_range("2024-01-01", periods=240)
IRREGULAR_TIMES = np.random.default_rng(1).exponential(size=240).cumsum()


def make_random_walk(**columns):
    """Return a table with the extra `columns`, whose target is a random walk with no season."""
    rng = np.random.default_rng(0)
    return pd.DataFrame({"sales": rng.normal(size=240).cumsum(), "size": rng.random(240), **columns})


def make_panel(day_count, **keys):
    """Return a random walk for each combination of `keys`, grouped by key, with three ordinary features."""
    rng = np.random.default_rng(0)
    days = pd.date_range("2020-01-01", periods=day_count)
    table = pd.MultiIndex.from_product([*keys.values(), days], names=[*keys, "day"]).to_frame(index=False)
    return table.assign(
        promotion=rng.integers(2, size=len(table)),
        visitors=rng.integers(len(table) // 4, size=len(table)),
        weekday=table["day"].dt.day_name(),
        sales=rng.normal(size=(len(table) // day_count, day_count)).cumsum(axis=1).ravel(),
    )


@pytest.fixture
def select_model(tmp_path):
    """Return a function that gives a table's model name, its `by`, and its rows in the order of learning."""

    def select(table, model_name=None, params=(), **options):
        table.to_csv(tmp_path / "table.csv", index=False)
        read_options = ReadOptions(target="sales", **options)
        with open_training_source(
            str(tmp_path / "table.csv"), read_options, model_name, dict(params), None
        ) as training:
            return training.model_name, training.params.get("by"), list(training.order_rows(training.source))

    return select


@pytest.mark.parametrize(
    ("table", "options", "is_series"),
    [
        (make_random_walk(), {}, False),
        (make_random_walk(postal_code=10_000 + 5 * STEPS), {}, False),
        (make_random_walk(weight=IRREGULAR_TIMES), {}, False),
        (make_random_walk(day=DAYS[STEPS // 24]), {}, False),
        (make_random_walk(day=DAYS[STEPS // 24]), {"time": "day"}, False),
        (make_random_walk(day=DAYS[STEPS // 24], row=STEPS), {}, False),
        (make_random_walk(day=DAYS).assign(sales=lambda table: table["size"]), {}, False),
        (
            make_random_walk(born=DAYS[0] + pd.to_timedelta(IRREGULAR_TIMES, "W")).sort_values("size"),
            {},
            False,
        ),
        (make_random_walk(year=STEPS % 40, city=STEPS // 40), {}, False),
        (make_random_walk(clock=IRREGULAR_TIMES), {"time": "clock"}, True),
        (make_random_walk(day=DAYS), {}, True),
        (make_random_walk(day=DAYS).sample(frac=1, random_state=0), {}, True),
        (make_random_walk(day=DAYS).sort_values("sales"), {}, True),
        (make_random_walk(day=DAYS[[*STEPS[:100], 50, *STEPS[101:]]], flag=STEPS == 100), {}, True),
        (make_random_walk(day=DAYS, weekday=DAYS.day_name()), {}, True),
        (make_random_walk(step=STEPS), {}, True),
        (make_random_walk(year=STEPS // 12, month=np.resize(DAYS.month_name().unique()[:6], 240)), {}, False),
        (make_random_walk(year=STEPS // 6, month=np.resize(DAYS.month_name().unique()[:6], 240)), {}, True),
        (make_random_walk(day=DAYS[STEPS // 24], hour=[f"{step % 24}h" for step in STEPS]), {}, True),
        (make_random_walk(day=DAYS[STEPS // 24], time=[f"{step % 24}.00.00" for step in STEPS]), {}, True),
        (make_random_walk().assign(sales=lambda table: STEPS % 7 + table["size"]), {}, True),
        (make_random_walk().assign(sales=STEPS + 0.5), {}, False),
        (make_random_walk()[["sales"]], {}, True),
    ],
)
def test_rule_distinguishes_single_series_from_table(select_model, table, options, is_series):
    assert select_model(table, **options)[:2] == ("autoforecaster" if is_series else "autosvr", None)


@pytest.mark.parametrize("model_name", [None, "autoforecaster", "autodetector"])
@pytest.mark.parametrize("order", ["key", "date", "newest first", "shuffled"])
def test_rule_finds_keys_in_any_row_order(select_model, order, model_name):
    table = make_panel(30, store=[3, 17, 40], item=["tea", "milk"])
    table = {
        "key": table,
        "date": table.sort_values("day"),
        "newest first": table.sort_values("day", ascending=False),
        "shuffled": table.sample(frac=1, random_state=0),
    }[order]
    name, by, rows = select_model(table, model_name)
    assert (name, sorted(by)) == (model_name or "autoforecaster", ["item", "store"])
    assert [x["day"] for x, *_ in rows] == sorted(table["day"])


def test_rule_finds_key_that_is_constant_in_first_rows(select_model):
    _, by, rows = select_model(make_panel(1010, store=["007", "7"]))
    assert (by, {x["store"] for x, *_ in rows}) == ("store", {"007", "7"})


def test_rule_finds_key_that_resembles_row_id_in_first_rows(select_model):
    table = make_panel(4, id=range(1100)).sort_values("day", kind="stable")
    assert select_model(table)[:2] == ("autoforecaster", "id")


def test_rule_reads_small_counts_of_several_series_as_quantities(select_model):
    table = make_panel(60, store=["north", "south"])
    table["count"] = np.random.default_rng(0).poisson(np.where(table["store"] == "north", 1, 4))
    assert select_model(table.assign(sales=table.pop("count")))[:2] == ("autoforecaster", "store")


def test_rule_finds_hosts_that_report_at_different_seconds(select_model):
    table = make_panel(40, host=["a", "b", "c"])
    table["day"] += pd.to_timedelta(table["host"].map({"a": 0, "b": 1, "c": 2}), "s")
    assert select_model(table.sort_values("day"), "autodetector")[1] == "host"


def test_rule_rejects_transactions_that_categories_identify_by_chance(select_model):
    rng = np.random.default_rng(0)
    districts = rng.integers(60, size=600)
    table = pd.DataFrame(
        {"day": DAYS[np.sort(rng.integers(240, size=600))], "district": districts, "sales": districts + 0.5}
    )
    assert select_model(table)[:2] == ("autosvr", None)


def test_given_keys_are_sorted_by_date_that_distinguishes_their_rows(select_model):
    table = make_panel(30, store=["north", "south"])
    table.insert(0, "opened", table["store"].map({"north": "2001-05-01", "south": "2010-02-01"}))
    _, _, rows = select_model(table, by=("store",))
    assert [x["day"] for x, *_ in rows] == sorted(table["day"])


def test_by_none_and_other_models_disable_keys(select_model):
    table = make_panel(30, store=["north", "south"])
    assert select_model(table, "autodetector", {"by": None})[1] is None
    _, by, rows = select_model(table, "autosvr")
    assert by is None
    assert [row[3] for row in rows] == list(range(2, 62))
