"""Tests of the solvers, and of the optimised routines against NumPy reference implementations."""
