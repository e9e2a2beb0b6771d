"""Test-then-train accuracy and cost of the default models, compared with River's default models."""

import time
from collections.abc import Iterable
from statistics import geometric_mean
from typing import Any

import numpy as np
from river import datasets, forest, imblearn, linear_model, neighbors, preprocessing, tree
from threadpoolctl import threadpool_limits

import streamsvm
from benchmarks import common
from benchmarks.common import (
    convert_to_dicts,
    filter_dataset_names,
    print_table_header,
    print_table_row,
    print_target_check,
)

Stream = list[tuple[dict[Any, Any], Any]]
ROW_LIMITS = {"elec2": None, "weather": None, "banana": None, "ijcnn1": 20_000, "letter": 10_000}
ROW_LIMITS |= {"pendigits": None, "usps": None, "a9a": 10_000}


def load_stream(name: str, row_count: int | None = None) -> Stream:
    X, y = common.load_dataset(name, row_count)
    y = y.astype(float) if name in ("abalone", "cpusmall", "cadata", "bike_hourly") else y
    return list(
        zip(convert_to_dicts(X), (y == y.max() if len(np.unique(y)) == 2 else y).tolist(), strict=True)
    )


def add_scaler(model: Any) -> Any:
    return preprocessing.StandardScaler() | model


def make_linear_classifiers(stream: Stream) -> dict[str, Any]:
    is_binary = len({y for _, y in stream}) == 2
    linear = linear_model.LogisticRegression() if is_binary else linear_model.SoftmaxRegression()
    return {"linear": linear, "scaled linear": add_scaler(linear.clone())}


def make_classifiers(stream: Stream) -> dict[str, Any]:
    return make_linear_classifiers(stream) | {
        "ARF": forest.ARFClassifier(seed=0),
        "AMF": forest.AMFClassifier(seed=0),
        "scaled AMF": add_scaler(forest.AMFClassifier(seed=0)),
        "HAT": tree.HoeffdingAdaptiveTreeClassifier(seed=0),
        "kNN": neighbors.KNNClassifier(),
        "scaled kNN": add_scaler(neighbors.KNNClassifier()),
    }


def make_regressors(_: Stream) -> dict[str, Any]:
    return {
        "scaled linear": add_scaler(linear_model.LinearRegression()),
        "ARF": add_scaler(forest.ARFRegressor(seed=0)),
        "AMF": forest.AMFRegressor(seed=0),
        "scaled AMF": add_scaler(forest.AMFRegressor(seed=0)),
        "HAT": add_scaler(tree.HoeffdingAdaptiveTreeRegressor(seed=0)),
        "scaled kNN": add_scaler(neighbors.KNNRegressor()),
    }


def predict_stream(model: Any, stream: Stream, method: str = "predict_one") -> tuple[list[Any], float]:
    """Return each row's prediction before it is learned, and the mean µs per row."""
    outputs, predict, start_time = [], getattr(model, method), time.perf_counter()
    for x, y in stream:
        outputs.append(predict(x))
        model.learn_one(x, y)
    return outputs, 1e6 * (time.perf_counter() - start_time) / len(stream)


def compare_with_river(streams: Iterable[tuple[str, Stream]]) -> dict[str, tuple[float, float, float]]:
    """Return, for each stream, our score, the best peer's score, and our time divided by ARF's.

    A score is the accuracy in percent, or the negated mean absolute error.
    """
    print_table_header("stream", "streamsvm", "River's best", "peer", "µs per sample", "ARF's")
    results = {}
    for name, stream in streams:
        is_regression, scores, microseconds = isinstance(stream[0][1], float), {}, {}
        our_model = streamsvm.AutoSVR() if is_regression else streamsvm.AutoSVC()
        predict_stream(our_model.clone(), stream[:200])
        for label, model in (
            {"streamsvm": our_model} | (make_regressors if is_regression else make_classifiers)(stream)
        ).items():
            outputs, microseconds[label] = predict_stream(model, stream)
            pairs = zip(outputs, stream, strict=True)
            scores[label] = np.mean(
                [
                    -abs((prediction or 0) - y) if is_regression else 100 * (prediction == y)
                    for prediction, (_, y) in pairs
                ]
            )
        score, best_peer = scores.pop("streamsvm"), max(scores, key=scores.__getitem__)
        print_table_row(
            name,
            f"{abs(score):.5g}",
            f"{abs(scores[best_peer]):.5g}",
            best_peer,
            microseconds["streamsvm"],
            microseconds["ARF"],
        )
        results[name] = score, scores[best_peer], microseconds["streamsvm"] / microseconds["ARF"]
    return results


def benchmark_classification() -> None:
    """AutoSVC, as accuracy in percent."""
    results = compare_with_river(
        (name, load_stream(name, ROW_LIMITS[name])) for name in filter_dataset_names(ROW_LIMITS)
    )
    advantages = [score - peer_score for score, peer_score, _ in results.values()]
    time_ratios = [time_ratio for _, _, time_ratio in results.values()]
    print_target_check("streams won", sum(each > 0 for each in advantages), minimum=len(results) - 1)
    print_target_check("minimum advantage", min(advantages), minimum=-1)
    print_target_check("time relative to ARF, geometric mean", geometric_mean(time_ratios), maximum=3)
    if "elec2" in results:
        print_target_check("elec2", results["elec2"][0], minimum=90.5)


def benchmark_regression() -> None:
    """AutoSVR, as mean absolute error."""
    results = compare_with_river(
        (name, load_stream(name)) for name in filter_dataset_names(("abalone", "cpusmall", "cadata"))
    )
    win_count = sum(score > peer_score for score, peer_score, _ in results.values())
    print_target_check("streams won", win_count, minimum=len(results))


def benchmark_unseen() -> None:
    """Further streams. Only segments and bike_hourly were used to choose the defaults."""
    synth = datasets.synth
    streams = {
        "segments": datasets.ImageSegments(),
        "shuttle": datasets.Shuttle().take(10_000),
        "agrawal": synth.Agrawal(classification_function=2, seed=1).take(10_000),
        "hyperplane": synth.Hyperplane(seed=1, mag_change=0.001).take(10_000),
        "moving RBF": synth.RandomRBFDrift(seed_model=1, seed_sample=1, change_speed=0.001).take(10_000),
        "LED": synth.LED(seed=1, noise_percentage=0.1, irrelevant_features=True).take(10_000),
        "Friedman": synth.FriedmanDrift(drift_type="gra", position=(3000, 6000), seed=1).take(9000),
        "bike_hourly": load_stream("bike_hourly"),
    }
    compare_with_river((name, list(streams[name])) for name in filter_dataset_names(streams))


def benchmark_calibration() -> None:
    """Probabilities of a standardized SVC, compared with River's logistic or softmax regression."""
    print_table_header("stream", "log loss", "River's", "expected calibration error")
    advantages, calibration_errors = [], []
    for name in filter_dataset_names(("banana", "weather", "pendigits")):
        stream, losses = load_stream(name), []
        for model in (*make_linear_classifiers(stream).values(), streamsvm.SVC(standardize=True)):
            outputs = list(zip(predict_stream(model, stream, "predict_proba_one")[0], stream, strict=True))[
                1:
            ]
            losses.append(
                float(
                    np.mean(
                        [-np.log(max(probabilities.get(y, 0), 1e-15)) for probabilities, (_, y) in outputs]
                    )
                )
            )
        confidences, is_correct = np.transpose(
            [
                (max(probabilities.values()), max(probabilities, key=probabilities.get) == y)
                for probabilities, (_, y) in outputs
            ]
        )
        calibration_errors.append(
            float(
                np.abs(
                    np.bincount(np.minimum(10 * confidences, 9).astype(int), confidences - is_correct)
                ).sum()
                / len(confidences)
            )
        )
        advantages.append(min(losses[:-1]) - losses[-1])
        print_table_row(name, losses[-1], min(losses[:-1]), calibration_errors[-1])
    print_target_check("minimum advantage in log loss", min(advantages), minimum=0)
    print_target_check("largest calibration error", max(calibration_errors), maximum=0.03)


def benchmark_rare_class() -> None:
    """Real data subsampled to 0.2% positives, compared with River's three samplers on three of its models."""
    print_table_header("set", "positives", "recall", "balanced accuracy", "River's best", "peer")
    balanced_distribution, results = {False: 0.5, True: 0.5}, []
    for name in filter_dataset_names(("ijcnn1", "a9a")):
        stream, rng = load_stream(name), np.random.default_rng(0)
        labels = np.array([y for _, y in stream])
        positives = np.flatnonzero(labels)
        selected_indices = np.union1d(
            np.flatnonzero(~labels), rng.choice(positives, (~labels).sum() // 499, replace=False)
        )
        stream, labels = [stream[index] for index in selected_indices], labels[selected_indices]
        models = {"streamsvm": streamsvm.AutoSVC(class_weight="balanced")}
        for label in ("scaled linear", "ARF", "HAT"):
            peer = make_classifiers(stream)[label]
            models[f"undersampled {label}"] = imblearn.RandomUnderSampler(
                peer.clone(), balanced_distribution, seed=0
            )
            models[f"oversampled {label}"] = imblearn.RandomOverSampler(
                peer.clone(), balanced_distribution, seed=0
            )
            models[f"resampled {label}"] = imblearn.RandomSampler(
                peer.clone(), balanced_distribution, sampling_rate=0.1, seed=0
            )
        outputs = {
            label: np.array(predict_stream(model, stream)[0], dtype=bool) for label, model in models.items()
        }
        scores = {
            label: (prediction[labels].mean() + (~prediction[~labels]).mean()) / 2
            for label, prediction in outputs.items()
        }
        score, best_peer = scores.pop("streamsvm"), max(scores, key=scores.__getitem__)
        print_table_row(
            name, labels.sum(), outputs["streamsvm"][labels].mean(), score, scores[best_peer], best_peer
        )
        results.append((name, outputs["streamsvm"][labels].mean(), score - scores[best_peer]))
    for name, recall, advantage in results:
        print_target_check(f"recall on {name}", recall, minimum=0.7)
        print_target_check(f"advantage on {name}", advantage, minimum=0)


if __name__ == "__main__":
    with threadpool_limits(1):
        common.run_benchmarks(
            __doc__,
            benchmark_classification,
            benchmark_regression,
            benchmark_unseen,
            benchmark_calibration,
            benchmark_rare_class,
        )
