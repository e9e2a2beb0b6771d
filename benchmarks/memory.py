"""Memory over long streams and large batches, and start-up time. Each measurement has its own process."""

import math
import multiprocessing
import re
import resource
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import streamsvm
from benchmarks import common
from benchmarks.common import (
    convert_to_dicts,
    measure_seconds,
    measure_step_times,
    print_table_header,
    print_table_row,
    print_target_check,
)

_FIRST_UPDATE_SCRIPT = (
    "from streamsvm import SVC; m = SVC(); m.learn_one({'a': 0}, 0); m.learn_one({'a': 1}, 1)"
)


def get_resident_mebibytes() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 2**20


def reset_peak_memory() -> float:
    """Reset the peak to the resident memory, and return that in MiB."""
    Path("/proc/self/clear_refs").write_text("5")
    return get_resident_mebibytes()


def get_peak_mebibytes() -> float:
    """Return this process's peak resident memory. `ru_maxrss` would include the parent's peak."""
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def run_in_subprocess(function: Callable[..., Any], *arguments: Any) -> Any:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)


def _measure_stream_memory(with_categories: bool) -> None:
    model, sizes = streamsvm.SVC(), []
    print_table_header("samples", "resident MiB", "KKT violation")
    for block in range(100):
        X, y = common.make_binary_dataset(10_000, 3, seed=block)
        samples = convert_to_dicts(X)
        for index, x in enumerate(samples if with_categories else (), 10_000 * block):
            x |= {"user": f"user {index}", "batch": f"batch {index // 200}"}
        measure_step_times(model, samples, y.tolist())
        if block in (0, 9, 49, 99):
            violation = model.certificate().kkt_violation
            sizes.append(get_resident_mebibytes())
            print_table_row(f"{10_000 * (block + 1):,}", sizes[-1], violation)
    print_target_check("growth from 100,000 samples on", sizes[-1] / sizes[1], maximum=1.05)
    print_target_check("last violation", violation, maximum=1e-6)


def benchmark_million() -> None:
    """A million samples through a window of 2000."""
    run_in_subprocess(_measure_stream_memory, False)


def benchmark_categories() -> None:
    """A million samples, with two features that continually get new categories."""
    run_in_subprocess(_measure_stream_memory, True)


def _measure_osuna_fit(row_count: int) -> tuple[float, int, float]:
    def learn_rows(batch_size: int) -> None:
        model.learn_many(*common.make_binary_dataset(batch_size))

    model = streamsvm.SVC(window=None, solver="osuna", tol=1e-3, n_jobs=2)
    learn_rows(4000)
    model = model.clone()
    return (
        measure_seconds(lambda: learn_rows(row_count)),
        model.n_support,
        get_peak_mebibytes(),
    )


def benchmark_osuna() -> None:
    """The Osuna solver on synthetic rows of 20 features, two threads, tol 1e-3."""
    print_table_header("rows", "seconds", "support vectors", "peak resident MiB")
    for row_count in (5000, 20_000, 100_000, 500_000):
        seconds, n_support, peak_mebibytes = run_in_subprocess(_measure_osuna_fit, row_count)
        print_table_row(f"{row_count:,}", seconds, f"{n_support:,}", peak_mebibytes)
    print_target_check("peak MiB", peak_mebibytes, maximum=1024)


def _measure_multiclass_stream(n_classes: int) -> tuple[float, float]:
    common.load_compiled_code()
    initial_mebibytes = reset_peak_memory()
    X, y = common.make_multiclass_dataset(2500, n_classes)
    times = measure_step_times(streamsvm.AutoSVC(), convert_to_dicts(X), y.tolist())
    return 1e3 * float(times.mean()), get_peak_mebibytes() - initial_mebibytes


def benchmark_classes() -> None:
    """`AutoSVC` on 2,500 rows of many classes, and on two classes with 40 extra labels that occur once."""
    for n_classes in (100, 223):
        milliseconds, growth = run_in_subprocess(_measure_multiclass_stream, n_classes)
        print_target_check(
            f"{n_classes} classes, ms per row", milliseconds, maximum=3 if n_classes == 100 else math.inf
        )
        print_target_check(f"{n_classes} classes, peak growth in MiB", growth, maximum=200)
    common.load_compiled_code()
    X, y = common.make_binary_dataset(3000, 4)
    noisy_labels = [*y[:200], *range(2, 42), *y[240:]]
    clean_seconds, noisy_seconds = (
        measure_step_times(streamsvm.AutoSVC(), convert_to_dicts(X), labels)[200:].mean()
        for labels in (y, noisy_labels)
    )
    print(f"40 singleton labels: {1e6 * noisy_seconds:.0f} µs per row; without: {1e6 * clean_seconds:.0f}")


def benchmark_start_up() -> None:
    """Seconds for the import and the first updates, with the compiled code cached."""
    run_first_updates = partial(subprocess.run, [sys.executable, "-c", _FIRST_UPDATE_SCRIPT], check=True)
    run_first_updates()
    print_target_check("seconds", measure_seconds(run_first_updates, 3), maximum=3)


if __name__ == "__main__":
    common.run_benchmarks(
        __doc__,
        benchmark_start_up,
        benchmark_classes,
        benchmark_million,
        benchmark_categories,
        benchmark_osuna,
    )
