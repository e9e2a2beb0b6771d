"""Test-then-train evaluation: the evaluator, its metrics, and its thresholds and intervals."""
