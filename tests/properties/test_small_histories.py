"""Seeded random histories of every hinge-type model, checked by the oracle after each step."""

import os
import pickle

import numpy as np
import pytest

from streamsvm import SVC, SVR, NuSVC, NuSVR, OneClassSVM
from tests.cases import combine_parameters
from tests.oracle import build_duals

SEEDS = range(int(os.environ.get("STREAMSVM_SEEDS", "24")))
# A stride of 3 still gives each model every kernel and every solver. STREAMSVM_SEEDS runs all of its seeds.
SEED_STRIDE = 1 if "STREAMSVM_SEEDS" in os.environ else 3
KERNELS = ("rbf", "linear", "poly", "laplacian")
SOLVERS = ("auto", "incremental", "smo", "chunking", "osuna")
MODEL_CLASSES = (SVC, NuSVC, SVR, NuSVR, OneClassSVM)


class History:
    """A model, the random calls that change it, and an independent record of its samples."""

    def __init__(self, model_class, seed):
        self.model_class, self.rng, self.samples_by_id = model_class, np.random.default_rng(seed), {}
        self.n_classes, self.n_features = self.choose_option(2, 2, 3, 4), self.choose_option(1, 2, 5)
        self.is_on_grid, self.is_weighted = self.rng.random(2) < 0.3
        params = {name: draw() for name, draw in self.get_parameter_generators().items()}
        self.model = model_class(**params | {"kernel": KERNELS[seed % 4], "solver": SOLVERS[seed % 5]})

    def choose_option(self, *options):
        return options[self.rng.integers(len(options))]

    def get_parameter_generators(self):
        rng, choose_option = self.rng, self.choose_option
        generators = {
            "C": lambda: 10 ** rng.uniform(-4, 4),
            "nu": lambda: choose_option(0.05, 0.3, 0.5, 0.9),
            "epsilon": lambda: choose_option(0.0, 0.1, 1.0),
            "kernel": lambda: choose_option(*KERNELS),
            "gamma": lambda: choose_option("scale", "auto", "median", 0.1, 1.0),
            "coef0": lambda: choose_option(0.0, 1.0),
            "degree": lambda: choose_option(2, 3),
            "window": lambda: choose_option(5, 20, 40, None),
            "evict": lambda: choose_option("oldest", "oldest", "balanced", "farthest", "non_support"),
            "solver": lambda: choose_option(*SOLVERS),
            "update_every": lambda: choose_option(1, 1, 3, 16),
            "working_set_size": lambda: choose_option(8, 512),
            "cache_size": lambda: choose_option(200, 200, 0.01),
            "multiclass": lambda: choose_option("ovo", "ovr", "dag"),
            "class_weight": lambda: choose_option(None, None, "balanced", {0: 2.0, 1: 0.3}),
        }
        return {name: draw for name, draw in generators.items() if hasattr(self.model_class(), name)}

    def draw_target(self, x):
        if self.model_class in (SVC, NuSVC):
            return int(abs(2 * x.sum() + self.rng.normal())) % self.n_classes
        return float(np.sin(x.sum()) + 0.3 * self.rng.normal())

    def draw_sample(self):
        x = self.rng.normal(size=self.n_features)
        x = x.round() if self.is_on_grid else x
        id = f"s{len(self.samples_by_id)}"
        self.samples_by_id[id] = [
            x,
            self.draw_target(x),
            self.choose_option(0.5, 1.0, 3.0) if self.is_weighted else 1.0,
        ]
        return id, *self.samples_by_id[id]

    def learn_one(self):
        id, x, y, w = self.draw_sample()
        self.model.decision_one(dict(enumerate(x)))
        self.model.learn_one(
            dict(enumerate(x)), *([] if self.model_class is OneClassSVM else [y]), w=w, id=id
        )

    def learn_many(self):
        ids, X, y, w = zip(*(self.draw_sample() for _ in range(self.choose_option(2, 7, 25))), strict=True)
        self.model.learn_many(np.array(X), *([] if self.model_class is OneClassSVM else [y]), w=w, ids=ids)

    def forget_sample(self):
        if held_ids := self.model.held_ids():
            id = self.choose_option(*held_ids)
            assert self.model.forget(id)
            assert self.model.held_ids() == [other for other in held_ids if other != id]

    def relabel_sample(self):
        if self.model_class is not OneClassSVM and (held_ids := self.model.held_ids()):
            id = self.choose_option(*held_ids)
            self.samples_by_id[id][1] = self.draw_target(self.rng.normal(size=1))
            assert self.model.relabel(id, self.samples_by_id[id][1])

    def mutate_parameter(self):
        name, draw = self.choose_option(*self.get_parameter_generators().items())
        self.model.mutate({name: draw()})

    def round_trip_pickle(self):
        self.model = pickle.loads(pickle.dumps(self.model))

    def run_step(self):
        other_steps = (
            self.learn_many,
            self.forget_sample,
            self.forget_sample,
            self.relabel_sample,
            self.mutate_parameter,
            self.mutate_parameter,
            self.round_trip_pickle,
        )
        self.choose_option(*[self.learn_one] * 14, *other_steps)()

    def build_held_duals(self):
        ids = self.model.held_ids()
        return build_duals(
            self.model,
            ids,
            *(np.array([self.samples_by_id[id][field_index] for id in ids]) for field_index in range(3)),
        )


@pytest.mark.parametrize(
    ("model_class", "seed"), combine_parameters(MODEL_CLASSES, SEEDS, stride=SEED_STRIDE)
)
def test_model_is_optimal_after_each_step(model_class, seed):
    run_and_check_history(History(model_class, seed))


@pytest.mark.parametrize(("model_class", "seed"), combine_parameters([SVC, SVR], SEEDS, stride=SEED_STRIDE))
def test_linear_solver_is_optimal_after_each_step(model_class, seed):
    history = History(model_class, 1000 + seed)
    history.model.mutate({"kernel": "linear", "solver": "linear", "evict": "oldest"})
    run_and_check_history(history)


def run_and_check_history(history):
    for step in range(70):
        history.run_step()
        # A check flushes the pending samples, so they accumulate only between checks.
        if history.model.update_every == 1 or step % 5 == 4:
            for dual in history.build_held_duals():
                dual.assert_optimal(history.model.tol)
    duals, certificate = history.build_held_duals(), history.model.certificate()
    assert certificate.kkt_violation < 1e-5
    for dual in duals:
        tolerance = 2e-6 * np.abs(dual.beta).sum() + 1e-7
        assert dual.compute_objective() == pytest.approx(dual.solve_with_cvxpy(), rel=1e-5, abs=tolerance)
