"""Tests of the plotting functions."""
