"""`streamsvm consume --by`, and `streamsvm forecast` on its state."""

import io

import pandas as pd
import pytest

from tests.models.forecaster.test_commands import run_command

LEVELS = {"007": 50, "7": 900}


def make_sales_events(days):
    return [
        {"id": f"{store}-{day}", "store": store, "day": f"2024-01-{day:02}", "y": level + day % 2}
        for day in days
        for store, level in LEVELS.items()
    ]


def test_consumer_keeps_keys_across_restart_and_state_can_be_forecast(kafka):
    kafka.send_events([*make_sales_events(range(1, 8)), {"id": "keyless", "day": "2024-01-08", "y": 1}])
    assert "no field 'shop'" in kafka.start_bounded_consumer("--by", "shop", model=()).wait_for_error()
    summary = kafka.start_bounded_consumer("--by", "store", model=()).wait_for_summary()
    assert (summary["model"], summary["dead_letters"]) == ("autoforecaster", 1)
    kafka.send_events(make_sales_events([8, 9]))
    assert kafka.start_bounded_consumer("--by", "store", model=()).wait_for_summary()["rows"] == 18

    output = run_command("forecast", kafka.get_checkpoint_address(), "--horizon", 1)
    forecasts = pd.read_csv(io.StringIO(output), dtype={"store": str}, index_col="store")
    assert set(forecasts["day"]) == {"2024-01-10"}
    assert forecasts["prediction"].to_dict() == pytest.approx(LEVELS, abs=3)
