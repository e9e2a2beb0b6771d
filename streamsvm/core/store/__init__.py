"""The sample store, and the estimates (scaling and gamma) that are computed from it."""
