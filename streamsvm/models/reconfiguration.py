"""Change a model's parameters and learn a raw batch, as one transaction."""

from collections.abc import Mapping
from typing import Any

from streamsvm.models.base import Model, update_model
from streamsvm.models.state.model_state import ModelState
from streamsvm.models.state.transaction import TransactionManager


def learn_many_with_params(model: Model, new_params: Mapping[str, Any], *arguments: Any) -> None:
    """Apply `new_params`, and then `learn_many` with `arguments`: both or, after an error, neither."""
    if not new_params:
        model._manager.run(ModelState.learn_many, *arguments)
        return

    def learn_rows(new_state: ModelState) -> None:
        new_state.commit()
        # A manager first runs any refit that the new parameters require.
        TransactionManager(new_state).run(ModelState.learn_many, *arguments)

    update_model(model, new_params, learn_rows)
