import copy
import dataclasses
import pickle

import msgspec
import pytest

from gpucoord.common.records import field, record, replace


@record
class Order:
    name: str
    count: int = 1
    tags: dict[str, str] = field(default_factory=dict, repr=False)

    def __post_init__(self):
        if self.count < 0:
            raise ValueError("negative")


def test_a_record_is_a_frozen_value():
    order = Order("a", count=2)
    assert order == Order(name="a", count=2) != Order("a") != ("a", 1, {})
    assert hash(Order("a", 2, ())) == hash(Order("a", 2, ()))
    assert order.tags == {} and order.tags is not Order("a").tags
    assert repr(order) == "Order(name='a', count=2)"
    assert copy.deepcopy(order) == pickle.loads(pickle.dumps(order)) == order
    with pytest.raises(AttributeError):
        order.count = 3


@pytest.mark.parametrize(("first", "given"), [((), {}), (("a",), {"name": "b"}), (("a",), {"size": 1})])
def test_wrong_arguments_are_refused(first, given):
    with pytest.raises(TypeError):
        Order(*first, **given)


@pytest.mark.parametrize("change", [replace, dataclasses.replace])
def test_a_changed_copy_is_checked_again(change):
    assert change(Order("a", 2), name="b") == Order("b", 2)
    with pytest.raises(ValueError, match="negative"):
        change(Order("a"), count=-1)


def test_a_record_with_one_field_is_copied_like_any_other():
    @record
    class Name:
        text: str

    assert replace(Name("ab")) == copy.copy(Name("ab")) == Name("ab") != replace(Name("ab"), text="c")


def test_libraries_take_a_record_for_a_dataclass():
    assert dataclasses.asdict(Order("a")) == {"name": "a", "count": 1, "tags": {}}
    assert msgspec.convert({"name": "a"}, Order) == Order("a")
    for wrong in ({"name": 1}, {"name": "a", "count": -1}, {}):
        with pytest.raises(msgspec.ValidationError):
            msgspec.convert(wrong, Order)
