"""Parsing of feature values, and their encoding as the numeric columns that the core learns from.

This module, `dates`, `feature_types`, `feature_warnings`, `labels`, `numbers` and `text` must not import
`streamsvm.core`. The command line imports them at startup, and loading Numba would slow down `--help`.
"""
