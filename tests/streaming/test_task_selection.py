"""The choice of a model for a topic whose labels arrive after its consumer has started."""

import random

import pytest

from streamsvm import AutoSVC, AutoSVR
from streamsvm.io.options import ReadOptions
from streamsvm.models.base import read_held_samples
from streamsvm.streaming.consumer.checkpointing import CheckpointedProcessor
from streamsvm.streaming.consumer.config import ProcessorConfig, prepare_initial_model
from streamsvm.streaming.consumer.replies import ReplySinks


def make_config(**settings):
    options = ReadOptions("y", "id", owner="customer")
    initial_state = prepare_initial_model(AutoSVC(window=500), options)
    return ProcessorConfig(
        initial_state, options, evaluator_settings=settings, infers_model=True, awaits_labels=True
    )


def make_features(count):
    rng = random.Random(0)
    words = ["late", "parcel", "refund", "thanks", "broken", "fast", "the", "box"]
    return [
        {"a": rng.gauss(0, 1), "color": rng.choice("rgb"), "note": " ".join(rng.choices(words, k=8))}
        for _ in range(count)
    ]


def send_messages(processor, messages):
    for message in messages:
        processor.handle_message("events", processor.next_offsets.get("events", 0), message, 0.0)


@pytest.mark.parametrize(
    "labels",
    [[3, 4, *(index + 0.5 for index in range(18))], list(range(100, 2100, 100)), ["3", "4.5"] * 10],
)
def test_numeric_labels_select_regressor_and_keep_every_sample(tmp_path, labels):
    config, features = make_config(), make_features(25)
    processor = config.build_processor(ReplySinks())
    send_messages(processor, [x | {"id": id, "customer": f"c{id}"} for id, x in enumerate(features)])
    send_messages(processor, [{"id": 0, "y": labels[0]}])
    path = tmp_path / "model.svm"
    path.write_bytes(b"".join(CheckpointedProcessor(processor, 0).serialize_checkpoint()))
    processor, _ = config.restore_processor(path, ReplySinks())
    send_messages(processor, [{"id": id, "y": y} for id, y in enumerate(labels)][1:])

    reference = AutoSVR(window=500)
    for id, y in enumerate(labels):
        reference.learn_one(features[id], float(y), id=id)
    assert isinstance(processor.model, AutoSVR) and processor.model.params == reference.params
    assert read_held_samples(processor.model) == read_held_samples(reference)
    assert processor.model.predict_one(features[-1]) == pytest.approx(reference.predict_one(features[-1]))
    summary = processor.summary()
    assert (summary["rows"], summary["waiting"], summary["dead_letters"]) == (25, 5, 0)
    assert processor.model.forget(owner="c0") and processor.model.held_ids() == list(range(1, 20))


@pytest.mark.parametrize(
    ("labels", "settings"), [([0, 1, 2] * 6, {}), (["yes", 0.5], {}), ([1.5, 2.5], {"threshold": 0.5})]
)
def test_class_labels_or_classifier_settings_keep_classifier(labels, settings):
    processor = make_config(**settings).build_processor(ReplySinks())
    send_messages(processor, [{"id": id, "a": id / 7, "y": y} for id, y in enumerate(labels)])
    assert isinstance(processor.model, AutoSVC) and processor.model.n_samples == len(labels)


@pytest.mark.parametrize("operation", [{}, {"_op": "label"}, {"_op": "relabel"}])
@pytest.mark.parametrize(
    ("unmatched_label", "label", "expected_type"), [(0.5, "yes", AutoSVC), ("test", 0.5, AutoSVR)]
)
def test_unmatched_label_does_not_select_model(operation, unmatched_label, label, expected_type):
    processor = make_config().build_processor(ReplySinks())
    unmatched_message = operation | {"id": 99, "y": unmatched_label}
    send_messages(processor, [{"id": 0, "a": 1.0}, unmatched_message, {"id": 0, "y": label}])
    assert isinstance(processor.model, expected_type) and processor.model.held_ids() == [0]


def test_correction_of_held_sample_selects_regressor():
    processor = make_config().build_processor(ReplySinks())
    send_messages(processor, [{"id": 0, "a": 1.0, "y": 3}, {"_op": "relabel", "id": 0, "y": 3.5}])
    assert isinstance(processor.model, AutoSVR) and read_held_samples(processor.model)[1] == [3.5]
