"""The linear solver, which maintains the weight vector w = Σ β·z and needs no kernel rows.

z is a sample after scaling. `solver` decides when to use this package, and `problem` selects a method for
each binary problem. `batch` solves many changes by `newton` or `coordinate_descent`. `path` solves a few
changes by the incremental path on an `active_subproblem`, and `screening` shows that the other samples remain
optimal.
"""
