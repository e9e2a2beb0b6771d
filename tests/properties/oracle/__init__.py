"""The NumPy oracle that verifies a model's history. Its entry point is `checks.check_model`."""
