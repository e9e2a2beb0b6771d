"""Tests of the readers, checkpoints and LIBSVM export."""
