"""Access to a model's internal state, for the few tests that need it."""

from streamsvm.models.base import run_transaction


def get_svm_state(model):
    return run_transaction(model, lambda state: state.backend.full_window_engine.svm_state)
