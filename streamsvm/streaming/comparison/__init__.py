"""Compare online learning with batch refits, or an SVM's solvers with each other, on one stream."""

from streamsvm.streaming.comparison.refit_result import RefitComparison, ScoreDifference
from streamsvm.streaming.comparison.refits import compare_refits
from streamsvm.streaming.comparison.result import Comparison, Outcome
from streamsvm.streaming.comparison.runner import compare

__all__ = ["Comparison", "Outcome", "RefitComparison", "ScoreDifference", "compare", "compare_refits"]
