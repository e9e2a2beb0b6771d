"""Tests that enums and subclasses of built-in types are equivalent to their underlying values."""

import enum

import pytest

from streamsvm import SVC
from tests.guarantees.checkpoints import (
    assert_checkpoints_equivalent,
    round_trip_checkpoint,
    round_trip_pickle,
)
from tests.guarantees.streams import draw_samples, learn_sample

parametrize_round_trip = pytest.mark.parametrize("round_trip", [round_trip_checkpoint, round_trip_pickle])


Shop = enum.Enum("Shop", {f"S{index}": f"shop {index}" for index in range(100)}, type=str)
Level = enum.IntEnum("Level", {"LOW": 1, "HIGH": 2})
SHOPS = list(Shop)


class StrSubclass(str):
    pass


class FloatSubclass(float):
    pass


@parametrize_round_trip
@pytest.mark.parametrize(
    "shops", [SHOPS[:2], [StrSubclass("shop 0"), StrSubclass("shop 1")]], ids=["enum", "subclass"]
)
def test_str_subclass_category_is_equivalent_to_its_value(shops, round_trip):
    model = SVC(C=10)
    for index in range(20):
        model.learn_one({"shop": shops[index % 2]}, index % 2)
    for variant in (model, round_trip(model)):
        assert [variant.predict_one({"shop": shop}) for shop in shops] == [0, 1]
        assert [variant.predict_one({"shop": shop}) for shop in ("shop 0", "shop 1")] == [0, 1]


def test_enum_category_can_be_evicted():
    model = SVC(window=20)
    reference = SVC(window=20)
    for index in range(500):
        shop = SHOPS[index // 5]
        model.learn_one({"shop": shop}, index % 2)
        reference.learn_one({"shop": shop.value}, index % 2)
    assert_checkpoints_equivalent(model, reference)


@parametrize_round_trip
def test_subclass_feature_names_and_numbers_are_equivalent_to_their_values(round_trip):
    model = SVC()
    reference = SVC()
    for x, y in draw_samples(model, 20):
        level = Level.HIGH if x["b"] > 3 else Level.LOW
        model.learn_one({Shop.S0: FloatSubclass(x["a"]), StrSubclass("b"): level}, y)
        reference.learn_one({"shop 0": x["a"], "b": level.value}, y)
    assert_checkpoints_equivalent(round_trip(model), round_trip(reference))
    assert round_trip(model).decision_one({Shop.S0: 0.5}) == pytest.approx(
        reference.decision_one({"shop 0": 0.5})
    )


@parametrize_round_trip
def test_enum_ids_and_owners_are_equivalent_to_their_values(round_trip):
    model = SVC()
    for index, sample in enumerate(draw_samples(model, 5)):
        learn_sample(model, sample, id=SHOPS[index], owner=SHOPS[10 + index])
    model = round_trip(model)
    assert model.forget(Shop.S0)
    assert model.forget("shop 1")
    assert model.forget(owner=Shop.S12)
    assert model.forget(owner="shop 13")
    assert model.held_ids() == ["shop 4"]
