"""The self-tuning classifier and regressor: ensembles of exact SVMs, weighted by their recent errors."""

# Pickles of format 1 refer to these classes by this module's path, so it must export them.
from streamsvm.models.auto.estimators import AutoSVC, AutoSVR

__all__ = ["AutoSVC", "AutoSVR"]
