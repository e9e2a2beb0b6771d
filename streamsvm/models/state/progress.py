"""The progress line that a long solve shows on standard error."""

import contextvars
import sys
import time
from collections.abc import Callable
from typing import Any

from streamsvm.core import get_time_excluding_compilation
from streamsvm.models.state.backend import Backend

PROGRESS_DELAY_SECONDS = 3.0  # A solve must run this long, excluding compilation, before the line appears.


class _ProgressLine:
    """One line on standard error, with the solver's KKT gap and `tol`, or the number of fitted leaves."""

    def __init__(self, backend: Backend, title: str) -> None:
        self._backend = backend
        self._title = title
        self._start_time = time.time()
        self._due_time = get_time_excluding_compilation() + PROGRESS_DELAY_SECONDS
        self._n_leaves = 0
        self._bar: Any = None

    @property
    def is_open(self) -> bool:
        """Whether the line has been shown."""
        return self._bar is not None

    def open(self) -> None:
        """Show the line, with the time elapsed since this object was created."""
        from tqdm import tqdm  # Slow to import, and seldom needed.

        self._bar = tqdm(desc=self._title, bar_format="{desc}: {elapsed}{postfix}", miniters=0)
        self._bar.start_t = self._start_time

    def _open_if_due(self) -> bool:
        """Show the line if the delay has passed and standard error is a terminal, and return `is_open`."""
        if (
            not self.is_open
            and get_time_excluding_compilation() >= self._due_time
            and sys.stderr
            and sys.stderr.isatty()
        ):
            self.open()
        return self.is_open

    def _show_text(self, text: str) -> None:
        """Put `text` after the elapsed time. tqdm limits the rate at which the line is written."""
        self._bar.set_postfix_str(text, refresh=self._bar.n == 0)
        self._bar.update()

    def report_gap(self, gap: float) -> None:
        """Update the line with the current KKT `gap`."""
        if not self._open_if_due():
            return
        solution = self._backend.best_member.solution
        prefix = ""
        if solution.n_problems > 1:
            prefix = f"problem {solution.current_problem + 1} of {solution.n_problems}, "
        self._show_text(f"{prefix}KKT gap {gap:.1e}, goal {self._backend.settings.tol:g}")

    def report_leaves(self, n_fitted: int, n_leaves: int) -> None:
        """Update the line with `n_fitted` of `n_leaves` leaves."""
        self._n_leaves = n_leaves
        if self._open_if_due():
            self._show_text(f"{n_fitted:,} of {n_leaves:,} leaves")

    def show_result(self) -> None:
        """Replace the progress with the number of leaves or, if there are none, of support vectors."""
        if self._n_leaves:
            n_samples = self._backend.full_window_engine.solution.n_held
            self._bar.set_postfix_str(f"solved: {self._n_leaves:,} leaves for {n_samples:,} samples")
            return
        solution = self._backend.best_member.solution
        n_support = len(solution.get_support_vectors().arrivals)
        self._bar.set_postfix_str(f"solved: {n_support:,} support vectors of {solution.n_held:,} samples")

    def close(self) -> None:
        """Finish the line."""
        self._bar.close()


_current_line = contextvars.ContextVar[_ProgressLine | None]("progress_line", default=None)


def report_leaf_progress(n_fitted: int, n_leaves: int) -> None:
    """Show `n_fitted` of `n_leaves` leaves on the line of any enclosing `run_with_progress`."""
    if (line := _current_line.get()) is not None:
        line.report_leaves(n_fitted, n_leaves)


def run_with_progress(
    backend: Backend, title: str, solve: Callable[[], None], is_verbose: bool = False
) -> None:
    """Call `solve`, and show its progress on standard error.

    Parameters
    ----------
    backend
        The backend whose full-window engine reports the progress.
    title
        The text at the start of the line.
    solve
        Performs the work.
    is_verbose
        Whether to show the line immediately. Otherwise it appears only on a terminal, after
        `PROGRESS_DELAY_SECONDS`.
    """
    line = _ProgressLine(backend, title)
    context = contextvars.copy_context()
    context.run(_current_line.set, line)
    try:
        if is_verbose:
            line.open()
        context.run(backend.full_window_engine.call_with_progress, line.report_gap, solve)
        if line.is_open:
            line.show_result()
    finally:
        if line.is_open:
            line.close()
