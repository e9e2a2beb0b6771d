"""Readers of input files, checkpoints, the predictions file, and export to LIBSVM's format."""
