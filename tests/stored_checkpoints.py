"""Small models trained on synthetic data. `python -m tests.stored_checkpoints` writes a checkpoint of each.

The stored files represent users' files. Once a format is released, never write its files again.
"""

from pathlib import Path

from streamsvm.io import checkpoint
from streamsvm.migrations.model import FORMAT_VERSION
from streamsvm.models.catalog import MODELS
from tests.checkpoints.samples import compute_model_outputs, generate_samples, learn_sample

CHECKPOINT_DIRECTORY = Path(__file__).parent / "checkpoints"


def make_trained_model(name, count=70, n_owners=0):
    """Train the model `name` on `count` samples.

    After 70, the window has evicted samples.
    """
    model_class = MODELS[name]
    params = {"standardize": True} if "standardize" in model_class.__dataclass_fields__ else {}
    model = model_class(window=40, **params)
    for step, (x, class_index) in enumerate(generate_samples(count)):
        owner = f"customer {step % n_owners}" if n_owners and step % 5 else None
        sample_id = ("row", step) if step % 2 else None
        learn_sample(model, x, class_index, w=1 + step % 3 / 2, id=sample_id, owner=owner)
    return model


def write_checkpoints():
    directory = CHECKPOINT_DIRECTORY / f"v{FORMAT_VERSION}"
    directory.mkdir(parents=True, exist_ok=True)
    for name in MODELS:
        model = make_trained_model(name, n_owners=3)
        extra = {"answers": compute_model_outputs(model)}
        checkpoint.write_checkpoint(model, directory / f"{name}.svm", extra)


if __name__ == "__main__":
    write_checkpoints()
