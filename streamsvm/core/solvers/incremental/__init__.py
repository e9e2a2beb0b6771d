"""The incremental solver of Cauwenberghs and Poggio, in two implementations of the same path.

`cholesky_path` keeps a Cholesky factor of the margin set's kernel matrix. `tableau_path` keeps a tableau,
which is faster for a large margin set. `rules` holds the event rules that both use.
"""
