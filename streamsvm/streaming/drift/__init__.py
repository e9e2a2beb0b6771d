"""Detection of input drift: recent rows are compared with a model's held samples, feature by feature."""
