"""Poll a condition until a deadline."""

import random
import time
from collections.abc import Callable


def wait_until(condition: Callable[[], object], timeout: float, interval: float, jitter: float = 0.0) -> bool:
    """Call `condition` until it returns a true value or `timeout` expires.

    Parameters
    ----------
    condition
        Called at least once, even if `timeout` is 0.
    timeout
        Seconds after which a false result is final.
    interval
        Seconds to sleep between calls.
    jitter
        Upper bound of a random number of seconds that is added to each `interval`.

    Returns
    -------
    bool
        False if `timeout` expired first.
    """
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() >= deadline:
            return False
        time.sleep(interval + random.uniform(0.0, jitter) if jitter else interval)
    return True
