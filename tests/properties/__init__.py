"""Property tests: long seeded histories of calls on every model, checked by a NumPy oracle.

The oracle uses only the public API and the checkpoint format, so it is independent of the implementation.
`test_small_histories` is separate: it checks tiny models after every step, with `tests.oracle`.

These modules generate the histories:

- `scenarios`: the models, parameters and data to test.
- `streams`: the random rows.
- `history`: the random calls.
- `reference_window`: an independent record of the samples that the model should hold.

The modules of the `oracle` package verify the model:

- `checks`: the entry point, `check_model`.
- `checkpoint_reader`: the current multipliers, intercepts, scaling and gamma.
- `kernels`: scaled samples and kernel values.
- `optimality`: each model's optimality conditions.
- `predictions`: the expected results of the public methods, given the decision values.
"""
