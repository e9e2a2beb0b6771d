"""Copying of one SVM's samples into another, in chunks, while the source continues to learn."""

import numpy as np

from streamsvm.core.kernel.cache import prefetch_rows
from streamsvm.core.solution import EngineView
from streamsvm.core.store.rows import EMPTY_ROWS
from streamsvm.core.update.admission import remove_samples
from streamsvm.core.update.driver import UpdateDriver
from streamsvm.core.update.pipeline import STORE_ONLY

_MAX_PREFETCHED_ROWS = 256  # A larger chunk is solved by tiles.


def sync_samples(driver: UpdateDriver, source: EngineView, max_samples: int) -> bool:
    """Remove the samples that `source` no longer holds, copy its next ones, and solve.

    Parameters
    ----------
    driver
        Drives the SVM to copy into, which must have the window of `source`. Its transaction becomes compound.
    source
        The SVM to copy from.
    max_samples
        The maximum number of samples to copy in this call.

    Returns
    -------
    bool
        Whether both now hold the same samples, so that the copy can replace `source`.
    """
    svm_state = driver.svm_state
    source_arrivals = source.get_held_arrivals()
    obsolete = np.setdiff1d(EngineView(svm_state).get_held_arrivals(), source_arrivals, assume_unique=True)
    missing = source_arrivals[source_arrivals >= svm_state.n_arrivals]
    chunk = missing[:max_samples]
    driver.transaction.make_compound()
    driver.begin_update()
    remove_samples(svm_state, svm_state.window.arrival_log.find_slots(obsolete.tolist()))
    driver.run_updates(EMPTY_ROWS, STORE_ONLY)
    if len(chunk):
        rows = source.get_held_rows(chunk.tolist())
        rows.has_arrivals, rows.arrivals = True, chunk
        driver.run_updates(rows, STORE_ONLY)
    if len(chunk) <= _MAX_PREFETCHED_ROWS:
        prefetch_rows(svm_state.cache, svm_state.window.arrival_log.find_slots(chunk.tolist()))
    driver.flush()
    if len(missing) > max_samples:
        return False
    svm_state.n_arrivals = source.n_arrivals
    svm_state.first_eviction_update[:] = source.has_evicted
    return True
