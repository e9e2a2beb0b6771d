"""Tests of the code in the manual and in examples/."""
