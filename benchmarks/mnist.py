"""MNIST: 60,000 training and 10,000 test images, two threads, tol 1e-3."""

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks import batch, common
from benchmarks.common import print_table_header, print_table_row, print_target_check
from examples import mnist

# Chosen with `examples/mnist.py --validate`, which does not read the test images.
SETTINGS = {"pixels": (("deskew", "blur", "unit"), 2.5), "strokes": (("deskew",), 4.0)}  # Steps and gamma.


def benchmark_plain() -> None:
    """Pixel values from 0 to 1, compared with scikit-learn-intelex."""
    split = mnist.load_mnist(common.options.data)
    X, X_test, params = (
        mnist.flatten_images(split.images),
        mnist.flatten_images(split.test_images),
        {"C": 2.83, "gamma": 0.02916},
    )
    model = batch.make_streamsvm_estimator("SVC", **params)
    fits = [
        (batch.measure_fit_seconds(model, X, split.labels), model, X),
        *batch.measure_intelex_fits("SVC", X, split.labels, **params),
    ]
    errors = [
        100 * float(np.mean(estimator.predict(X_test.astype(points.dtype)) != split.test_labels))
        for _, estimator, points in fits
    ]
    print_table_header("solver", "fit, s", "test error, %")
    for name, fit, error in zip(
        ("streamsvm", "intelex, float32", "intelex, float64"), fits, errors, strict=True
    ):
        print_table_row(name, fit[0], error)
    print_target_check("test error", errors[0], maximum=1.45)
    print_target_check("speedup over intelex", min(fits[1][0], fits[2][0]) / fits[0][0], minimum=2)


def benchmark_virtual() -> None:
    """Preprocessed images, and then with shifted copies of the support vectors added to the trained model."""
    print_table_header("features", "stage", "test error, %", "samples", "support vectors", "seconds")
    for name, (steps, gamma) in SETTINGS.items():
        split = mnist.preprocess_split(mnist.load_mnist(common.options.data), steps)
        for stage in mnist.run_stages(
            split, {"C": 10, "gamma": gamma}, mnist.SHIFTS["box"], mnist.FEATURE_EXTRACTORS[name]
        ):
            print_table_row(
                name,
                stage.name,
                100 * stage.error,
                f"{stage.n_samples:,}",
                f"{stage.n_support:,}",
                stage.seconds,
            )
        print_target_check(f"test error on {name}", 100 * stage.error, maximum=0.7)


if __name__ == "__main__":
    common.load_compiled_code()
    with threadpool_limits(batch.THREAD_COUNT):
        common.run_benchmarks(__doc__, benchmark_plain, benchmark_virtual)
