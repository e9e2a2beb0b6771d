"""The exponentially weighted ensemble of SVMs, and its cache of predictions that await a delayed label."""
