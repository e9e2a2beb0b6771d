"""Plots of models and streams, and the HTML report of a comparison. They need the `report` extra."""

from streamsvm.report.page import write_report
from streamsvm.report.plots import plot_boundary, plot_learning_curves, plot_reliability

__all__ = ["plot_boundary", "plot_learning_curves", "plot_reliability", "write_report"]
