"""`streamsvm consume --from` with a checkpoint of `streamsvm fit`."""

import pandas as pd

from tests.cli.test_cli import run_json_command
from tests.consumers import make_events


def test_consumer_continues_from_fit_checkpoint(kafka):
    table_path, checkpoint_path = kafka.directory / "history.csv", kafka.directory / "trained.svm"
    pd.DataFrame(make_events(30, prefix="old")).to_csv(table_path, index=False)
    run_json_command("fit", table_path, "--target", "y", "--id", "id", "--checkpoint", checkpoint_path)
    kafka.send_events(make_events(1, prefix="new"), 0)
    kafka.start_bounded_consumer(model=("--from", checkpoint_path)).wait_for_summary()
    assert kafka.load_model().held_ids() == [*(f"old{index}" for index in range(30)), "new0"]
