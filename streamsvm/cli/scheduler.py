"""The Dask cluster of `streamsvm fit --scheduler`."""

import logging
from collections.abc import Iterator
from concurrent.futures import CancelledError, Executor
from contextlib import contextmanager
from typing import Any

from streamsvm.cli.output import print_warnings
from streamsvm.extras import import_optional
from streamsvm.models.auto import AutoSVC, AutoSVR


@contextmanager
def connect_scheduler(address: str) -> Iterator[Executor]:
    """Yield an executor on the Dask scheduler at `address`. A failure of the cluster raises an OSError."""
    distributed = import_optional("distributed", "dask")
    if not address.strip():
        raise ValueError(f"--scheduler must be an address such as tcp://HOST:8786, not {address!r}")
    # Dask logs a traceback for each attempt to reconnect, although the error below reports the failure.
    logging.getLogger("distributed.client").setLevel(logging.CRITICAL)
    try:
        client = distributed.Client(address, set_as_default=False)
    except ValueError as error:
        raise ValueError(f"--scheduler {address} is not a valid address: {error}") from error
    except OSError as error:
        raise ConnectionError(f"the Dask scheduler at {address} does not answer: {error}") from error
    with client:
        if not client.nthreads():  # This is no error, since an adaptive cluster starts workers on demand.
            print_warnings([f"the Dask scheduler at {address} has no workers; the fit waits for one"])
        try:
            yield client.get_executor()
        except distributed.KilledWorker as error:
            raise OSError(f"the workers of {address} died repeatedly; their logs give the cause") from error
        except Exception as error:
            if isinstance(error, CancelledError) or client.status != "running":
                raise ConnectionError(
                    f"the Dask scheduler at {address} closed the connection or cancelled the fit"
                ) from error
            raise


def check_model_is_distributable(model: Any) -> None:
    """Raise ValueError if the class of `model` has no partition trees."""
    if not isinstance(model, AutoSVC | AutoSVR):
        raise ValueError(
            f"--scheduler needs the model autosvc or autosvr: {type(model).__name__} has no leaves "
            "to distribute"
        )


def check_model_has_leaves(model: AutoSVC | AutoSVR) -> list[str]:
    """Return a warning if the trained `model` has no partition trees, as with few rows or with text."""
    if any(member.kernel == "partitioned_rbf" for member in model.members):
        return []
    return [
        f"--scheduler is not needed: the model of these {model.n_samples:,} samples has no partition trees"
    ]
