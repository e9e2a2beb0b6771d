"""A Dask cluster on the loopback interface."""

from contextlib import contextmanager

import pytest


@contextmanager
def start_local_cluster(directory, n_workers=2, processes=True):
    """Yield the client of a new cluster without a dashboard. Without `processes`, the workers are threads."""
    distributed = pytest.importorskip("distributed")
    with (
        distributed.LocalCluster(
            n_workers=n_workers,
            threads_per_worker=1,
            processes=processes,
            protocol="tcp://",
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0", "dashboard": False},
            local_directory=directory / "dask",
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client
