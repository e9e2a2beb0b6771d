"""Tests of the estimators, and of the inputs that they accept."""
