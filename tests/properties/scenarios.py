"""The models, parameters and data that the histories use."""

import dataclasses
import inspect
from collections.abc import Callable

from streamsvm import SVC, SVR, AutoSVC, AutoSVR, LargeMarginClassifier, NuSVC, NuSVR, OneClassSVM
from tests.properties.streams import draw_dense_row, draw_sparse_row, draw_table_row, draw_wide_row

PARAMETER_CHOICES = {
    "C": (0.1, 1.0, 5.0),
    "nu": (0.1, 0.3, 0.6),
    "epsilon": (0.0, 0.1, 0.5),
    "loss": ("dwd", "flame", "logistic", "lum"),
    "theta": (0.3, 0.8),
    "a": (1.0, 3.0),
    "c": (0.0, 2.0),
    "kernel": ("rbf", "linear", "poly", "laplacian"),
    "gamma": ("scale", "median", 0.1),
    "degree": (2, 3),
    "coef0": (0.0, 1.0),
    "standardize": (False, True),
    "evict": ("oldest", "oldest", "oldest", "sparing", "balanced", "farthest", "non_support"),
    "update_every": (1, 1, 7, 50),
    "solver": ("auto", "incremental", "smo", "chunking", "osuna"),
    "working_set_size": (64, 1024),
    "cache_size": (200, 1),
    "multiclass": ("ovo", "ovr", "dag"),
    "class_weight": (None, "balanced", {"pear": 2.0, "apple": 0.3}),
}


@dataclasses.dataclass
class Scenario:
    """A model class and its data. A parameter not in `fixed_params` is drawn at random, and may be
    mutated.
    """

    model_class: type
    draw_row: Callable
    window: int
    fixed_params: dict = dataclasses.field(default_factory=dict)
    n_classes: int = 2
    is_weighted: bool = False
    run_lengths: tuple = (1, 10, 60)  # Numbers of `learn_one` calls between two checks.
    choice_overrides: dict = dataclasses.field(default_factory=dict)  # These override `fixed_params`.

    def get_parameter_choices(self):
        # Two samples arrive per unit of time, so this `max_age` holds slightly fewer than `window`.
        size_choices = {
            "window": (self.window, self.window * 7 // 8),
            "max_age": (None, None, 0.45 * self.window),
        }
        choices = (
            PARAMETER_CHOICES
            | size_choices
            | {name: (value,) for name, value in self.fixed_params.items()}
            | self.choice_overrides
        )
        accepted = inspect.signature(self.model_class).parameters
        return {name: options for name, options in choices.items() if name in accepted}


BASE_PARAMS = {"kernel": "rbf", "gamma": "scale", "evict": "oldest", "max_age": None, "class_weight": None}
SHORT_RUN_LENGTHS = (1, 10)


def make_base_scenario(model_class, draw_row, window, **fixed_params):
    return Scenario(model_class, draw_row, window, BASE_PARAMS | fixed_params, run_lengths=SHORT_RUN_LENGTHS)


# The working-set solvers start in float32 on a batch of 3,000 variables or more. A regression sample has two
# variables, and a classifier learns the last 256 rows of a batch separately.
FLOAT32_SCENARIOS = {
    "svc-osuna": make_base_scenario(SVC, draw_dense_row, 3600, solver="osuna"),
    "svc-chunking-poly": make_base_scenario(
        SVC, draw_table_row, 3400, solver="chunking", kernel="poly", C=0.1
    ),
    "nusvc-chunking": make_base_scenario(NuSVC, draw_dense_row, 3400, solver="chunking", nu=0.3),
    "nusvr-osuna": make_base_scenario(NuSVR, draw_dense_row, 1800, solver="osuna"),
    "one-class-osuna": make_base_scenario(OneClassSVM, draw_dense_row, 3200, solver="osuna"),
    "svr-auto": Scenario(SVR, draw_table_row, 2000, BASE_PARAMS | {"solver": "auto"}, is_weighted=True),
}

# These batches take so long that the compiled solver returns to Python, and is resumed.
RESUMED_SOLVE_SCENARIOS = {
    "svc-incremental": make_base_scenario(
        SVC, draw_dense_row, 2500, solver="incremental", C=30.0, gamma=0.5, cache_size=200
    ),
    "svr-smo": make_base_scenario(
        SVR, draw_dense_row, 1500, solver="smo", C=30.0, epsilon=0.1, cache_size=200
    ),
    "svc-smo-small-cache": make_base_scenario(SVC, draw_dense_row, 2500, solver="smo", C=100.0, cache_size=1),
}

AUTO_SOLVER_PARAMS = {"kernel": "rbf", "solver": "auto", "evict": "oldest"}
AUTO_SOLVER_SCENARIOS = {
    "svc-auto": Scenario(SVC, draw_dense_row, 3600, AUTO_SOLVER_PARAMS | {"cache_size": 200}),
    "svc-sparse": Scenario(SVC, draw_sparse_row, 2000, AUTO_SOLVER_PARAMS, run_lengths=SHORT_RUN_LENGTHS),
    "svc-four-classes": Scenario(
        SVC, draw_table_row, 2000, AUTO_SOLVER_PARAMS | {"max_age": 900}, n_classes=4, is_weighted=True
    ),
    "smooth": Scenario(
        LargeMarginClassifier, draw_dense_row, 1500, AUTO_SOLVER_PARAMS | {"update_every": 50}
    ),
}


def make_tableau_scenario(model_class, draw_row, n_classes=2, **fixed_params):
    """Return a scenario with hundreds of margin vectors, so that the incremental solver uses a tableau."""
    fixed_params = (
        BASE_PARAMS
        | {"solver": "auto", "update_every": 1, "C": 5.0, "gamma": 0.6, "cache_size": 200}
        | fixed_params
    )
    return Scenario(
        model_class, draw_row, 700, fixed_params, n_classes, is_weighted=True, run_lengths=(30, 100)
    )


TABLEAU_SCENARIOS = {
    "svc": make_tableau_scenario(SVC, draw_dense_row),
    "svc-balanced": make_tableau_scenario(SVC, draw_dense_row, class_weight="balanced"),
    "svc-three-classes": make_tableau_scenario(SVC, draw_dense_row, n_classes=3),
    "svc-small-cache": make_tableau_scenario(SVC, draw_dense_row, cache_size=3, solver="incremental"),
    "svc-in-batches": make_tableau_scenario(SVC, draw_sparse_row, update_every=7),
    "nusvc": make_tableau_scenario(NuSVC, draw_dense_row, nu=0.3),
    "svr": make_tableau_scenario(SVR, draw_dense_row, epsilon=0.1),
    "nusvr": make_tableau_scenario(NuSVR, draw_dense_row, nu=0.2, C=1.0),
    "one-class": make_tableau_scenario(OneClassSVM, draw_dense_row, gamma=1.5),
}

# Many class pairs are too small for a dedicated subproblem, and use the shared one.
MANY_CLASS_SCENARIOS = {
    "svc": Scenario(SVC, draw_dense_row, 200, {"multiclass": "ovo"}, n_classes=30, is_weighted=True),
    "nusvc": Scenario(NuSVC, draw_table_row, 100, n_classes=12),
    "smooth": Scenario(LargeMarginClassifier, draw_dense_row, 80, {"kernel": "rbf"}, n_classes=9),
    "autosvc": Scenario(AutoSVC, draw_dense_row, 300, {"class_weight": None}, n_classes=12),
}


def make_linear_scenario(model_class, draw_row, window, n_classes=2, **fixed_params):
    fixed_params = {
        "kernel": "linear",
        "solver": "linear",
        "evict": "oldest",
        "cache_size": 200,
    } | fixed_params
    # On wide rows, each update is a batch solve.
    run_lengths = SHORT_RUN_LENGTHS if draw_row is draw_wide_row else (1, 10, 60)
    return Scenario(
        model_class, draw_row, window, fixed_params, n_classes, is_weighted=True, run_lengths=run_lengths
    )


def make_solver_switching_scenario(model_class, draw_row, window, **fixed_params):
    """Return a scenario whose mutations of `solver`, `kernel` and `evict` switch the solver in use."""
    scenario = make_linear_scenario(model_class, draw_row, window, **fixed_params)
    scenario.choice_overrides = {
        "solver": ("linear", "linear", "auto", "smo", "osuna"),
        "kernel": ("linear", "linear", "linear", "rbf"),
        "evict": ("oldest", "oldest", "sparing", "balanced", "non_support"),
    }
    return scenario


# Scenarios of the linear solver. From about 1,000 samples, its active subproblem holds only a subset.
LINEAR_SCENARIOS = {
    "svc": make_linear_scenario(SVC, draw_dense_row, 4500, solver="auto", update_every=1),
    "svc-balanced": make_linear_scenario(SVC, draw_table_row, 2500, class_weight="balanced", update_every=1),
    "svc-four-classes": make_linear_scenario(SVC, draw_table_row, 2500, n_classes=4),
    "svc-sparse": make_linear_scenario(SVC, draw_sparse_row, 1500),
    "svc-wide": make_linear_scenario(SVC, draw_wide_row, 4200, solver="auto", C=0.1),
    "svc-cache-too-small-for-path": make_linear_scenario(
        SVC, draw_dense_row, 600, n_classes=3, cache_size=0.1
    ),
    "svr": make_linear_scenario(SVR, draw_table_row, 2500),
    "svr-wide": make_linear_scenario(SVR, draw_wide_row, 600),
    "smooth": make_linear_scenario(LargeMarginClassifier, draw_table_row, 1200, n_classes=3, solver="auto"),
    "smooth-wide": make_linear_scenario(LargeMarginClassifier, draw_wide_row, 500),
    "svc-switching": make_solver_switching_scenario(SVC, draw_table_row, 500, n_classes=3),
    "svr-switching": make_solver_switching_scenario(SVR, draw_dense_row, 400),
    "smooth-switching": make_solver_switching_scenario(LargeMarginClassifier, draw_sparse_row, 150),
}

LARGE_SCENARIOS = FLOAT32_SCENARIOS | RESUMED_SOLVE_SCENARIOS | AUTO_SOLVER_SCENARIOS

SELF_TUNING_SCENARIOS = {
    "autosvc": Scenario(
        AutoSVC, draw_table_row, 600, {"class_weight": None}, n_classes=3, run_lengths=(30, 200)
    ),
    "autosvc-rare-class": Scenario(
        AutoSVC, draw_dense_row, 600, {"class_weight": "balanced"}, n_classes=4, is_weighted=True
    ),
    "autosvr": Scenario(AutoSVR, draw_table_row, 600, is_weighted=True, run_lengths=(30, 200)),
    "autosvr-sparse": Scenario(AutoSVR, draw_sparse_row, 500),
}

MODEL_CLASSES = (SVC, NuSVC, LargeMarginClassifier, SVR, NuSVR, OneClassSVM)
ROW_GENERATORS = (draw_dense_row, draw_sparse_row, draw_table_row)


def make_random_scenario(model_class, seed, window):
    """Return a scenario with no fixed parameters. `seed` selects the row type, class count and weighting."""
    return Scenario(
        model_class,
        ROW_GENERATORS[seed % 3],
        window,
        n_classes=2 + (seed + seed // 3) % 3,
        is_weighted=seed % 2 == 1,
    )
