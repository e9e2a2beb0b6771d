"""Aggregate the summaries of a consumer's partitions."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from streamsvm.streaming.consumer.processor import MessageProcessor
from streamsvm.streaming.consumer.replies import MessageCounts
from streamsvm.streaming.evaluation.classification import ClassificationOutput, compute_binary_metrics
from streamsvm.streaming.evaluation.forecasts import ForecastOutput
from streamsvm.streaming.evaluation.metrics import BinnedAUC, ClassificationMetrics, compute_ratio
from streamsvm.streaming.evaluation.outputs import RegressionOutput

_SUMMED_KEYS = ("rows", *MessageCounts().to_state(), "waiting", "n_samples", "n_support")


def aggregate_summaries(
    processors: Sequence[MessageProcessor], summaries: Sequence[Mapping[str, Any]]
) -> dict[str, Any]:
    """Combine the partitions' summaries into one.

    Parameters
    ----------
    processors
        The processor of each partition.
    summaries
        The summary and the model status of each, in the same order.

    Returns
    -------
    dict
        The sum of each count, the mean of each score weighted by scored rows, and the maximum KKT violation.
    """
    total: dict[str, Any] = {name: sum(summary[name] for summary in summaries) for name in _SUMMED_KEYS}
    kkt_violation = max((summary["kkt_violation"] for summary in summaries), default=0.0)
    # A partition that has had no labels yet still has the provisional classifier.
    pairs = zip(processors, summaries, strict=True)
    if regression_pairs := [pair for pair in pairs if pair[0].evaluator.task == "regression"]:
        processors, summaries = zip(*regression_pairs, strict=True)
    weights = [processor.n_scored for processor in processors]
    for name in summaries[0] if summaries else ():
        if name.endswith(("accuracy", "mae", "alert_rate")):
            weighted_scores = (
                weight * (summary.get(name) or 0.0)
                for weight, summary in zip(weights, summaries, strict=True)
            )
            total[name] = compute_ratio(sum(weighted_scores), sum(weights))
    total["drifted_features"] = sorted(
        {name for summary in summaries for name in summary["drifted_features"]}
    )
    total |= _pool_output_metrics(processors, summaries)
    return total | {"kkt_violation": kkt_violation}


def _pool_output_metrics(
    processors: Sequence[MessageProcessor], summaries: Sequence[Mapping[str, Any]]
) -> dict[str, Any]:
    """Compute the metrics that need the pooled rows, such as an AUC, which is not a mean over partitions."""
    outputs = [processor.evaluator.task_output for processor in processors]
    if regression_outputs := [
        output for output in outputs if isinstance(output, RegressionOutput | ForecastOutput)
    ]:
        n_covered = sum(output.n_covered for output in regression_outputs)
        return {
            "interval_coverage": compute_ratio(
                n_covered, sum(output.n_scored for output in regression_outputs)
            )
        }
    class_outputs = [output for output in outputs if isinstance(output, ClassificationOutput)]
    is_binary = summaries and all("roc_auc" in summary for summary in summaries)
    pooled = _pool_binary_metrics(processors, class_outputs) if is_binary else {}
    if thresholded_outputs := [output for output in class_outputs if output.has_threshold]:
        pooled["alerts"] = sum(output.n_alerts for output in thresholded_outputs)
        pooled["alert_rate"] = compute_ratio(
            pooled["alerts"], sum(output.n_scored for output in thresholded_outputs)
        )
    return pooled


def _pool_binary_metrics(
    processors: Sequence[MessageProcessor], outputs: Sequence[ClassificationOutput]
) -> dict[str, Any]:
    """Compute the binary metrics of the pooled rows, for the positive class that most partitions use."""
    class_counts: dict[Any, list[int]] = defaultdict(lambda: [0, 0, 0])
    for processor in processors:
        assert isinstance(processor.evaluator.metrics, ClassificationMetrics)
        for label, counts in processor.evaluator.metrics.class_counts.items():
            class_counts[label] = [
                total + count for total, count in zip(class_counts[label], counts, strict=True)
            ]
    if len(class_counts) > 2:
        return {}
    votes = Counter(output.positive_class for output in outputs)
    del votes[None]
    binned_auc = BinnedAUC.merge_histograms(output.binned_auc for output in outputs)
    return compute_binary_metrics(binned_auc, class_counts, max(votes, key=votes.__getitem__, default=None))
