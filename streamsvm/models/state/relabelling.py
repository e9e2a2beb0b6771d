"""The effect of corrected labels on the statistics that a model has accumulated."""

from collections.abc import Sequence

from streamsvm.core import LOSS_DECAY, TARGET, EngineView


def estimate_label_influence(
    solution: EngineView, arrivals: Sequence[int], target: float, is_classifier: bool
) -> float:
    """Return the fraction of the samples, or of the discounted statistics, that a relabelling changes.

    The samples `arrivals` get `target`. In a classifier, only the samples of the smaller class count.
    """
    influence = 0.0
    old_targets = solution.get_held_rows(arrivals).metadata[:, TARGET]
    for arrival, old_target in zip(sorted(arrivals), old_targets.tolist(), strict=True):
        if old_target != target:
            count = (
                solution.class_counts[[int(old_target), int(target)]].min()
                if is_classifier
                else solution.n_held
            )
            discounted_fraction = (1 - LOSS_DECAY) * LOSS_DECAY ** (solution.n_arrivals - arrival)
            influence += max(1 / (int(count) + 1), discounted_fraction)
    return influence
