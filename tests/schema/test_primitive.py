import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from msjax import MsjaxError
from msjax.schema import Primitive
from msjax.schema.tables import PRIMITIVE_NAMES, TABLES, WRAPPERS

SCALARS = {
    "bool": st.booleans(),
    "int32": st.integers(-(2**31), 2**31 - 1),
    "int64": st.integers(-(2**63), 2**63 - 1),
    "float32": st.floats(width=32, allow_nan=False),
    "string": st.text(max_size=4),
    "bytes": st.binary(max_size=4),
}


def values(field):
    if field.is_vector:
        return st.lists(values(field._replace(is_vector=False)), max_size=3)
    if field.members:
        return st.sampled_from(list(field.members.values()))
    if field.type in WRAPPERS:
        return values(TABLES[field.type][0])
    return table(field.type) if field.type in TABLES else SCALARS[field.type]


def table(name):
    return st.fixed_dictionaries({field.name: st.none() | values(field) for field in TABLES[name]})


def test_the_union_is_complete():
    assert sorted(PRIMITIVE_NAMES) == list(range(1, 222))


@pytest.mark.parametrize("first", range(1, 222, 20))
@settings(max_examples=6)
@given(data=st.data())
def test_every_primitive_survives_a_round_trip(first, data):
    for name in (PRIMITIVE_NAMES[code] for code in range(first, min(first + 20, 222))):
        primitive = Primitive(name, **data.draw(table(name)))
        assert Primitive.from_bytes(primitive.to_bytes()) == primitive


def test_values_are_stored_as_a_file_would_hold_them():
    primitive = Primitive("MaxPoolFusion", kernel_size=[3, 3], pad_mode=1, global_=True)
    assert primitive.explicit() == {"kernel_size": (3, 3), "pad_mode": "SAME", "global": True}
    assert Primitive("Dropout")["keep_prob"] == 0.5
    assert Primitive("Dropout", keep_prob=0.1)["keep_prob"] == 0.10000000149011612
    assert primitive != primitive.replace(pad_mode="VALID")


@pytest.mark.parametrize(
    ("name", "attributes", "message"),
    [
        ("MaxPoolGard", {}, "did you mean 'MaxPoolGrad'"),
        ("MaxPoolGrad", {"stride": [1, 1]}, "no attribute 'stride'; it has kernel_size, strides"),
        ("MaxPoolGrad", {"pad_mode": "same"}, "pad_mode='same' is not PAD, SAME, VALID"),
        ("MaxPoolGrad", {"strides": 2}, r"strides=2 is not int64\[\]"),
        ("MaxPoolGrad", {"strides": [1.5, 1]}, "strides="),
        ("SGD", {"nesterov": "no"}, "nesterov='no' is not bool"),
        ("Concat", {"axis": 2**63}, "axis="),
    ],
)
def test_refusals(name, attributes, message):
    with pytest.raises(MsjaxError, match=message):
        Primitive(name, **attributes)


def test_the_old_bias_grad_has_no_encoding():
    with pytest.raises(MsjaxError, match="BiasAddGrad"):
        Primitive("BiasGrad", axis=[0]).to_bytes()
