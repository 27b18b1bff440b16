import jax.numpy as jnp
import numpy as np
import pytest

import msjax
from msjax import MsjaxError, verify
from msjax.populate import REGISTRY
from tests.helpers import Builder, assert_close


@pytest.fixture
def register():
    def snake(x, *, rate=1.0):
        return x + jnp.sin(rate * x) ** 2

    def run(factor):
        def backward(dy, x, *, rate):
            return (dy * (1 + factor * rate * jnp.sin(2 * rate * x)),)

        samples = [([(3, 4)], {"rate": 0.5}), ([(5,)], {})]
        return msjax.register_primitive(
            "Snake", snake, backward, attributes={"rate": float}, samples=samples
        )

    yield run
    del REGISTRY["Snake"], REGISTRY["SnakeGrad"], verify.CASES["SnakeGrad"]


def file(**attributes):
    graph, attr = Builder(), [{"name": name, "data": data} for name, data in attributes.items()]
    return graph.bytes(graph.node("Custom", graph.input("x", (2,)), type="Snake", attr=attr))


def test_a_registered_primitive_loads_and_is_verified(register):
    with pytest.raises(MsjaxError, match="Snake nodes"):
        msjax.load(file())
    register(1)
    x = np.float32([1, 2])
    assert_close(msjax.load(file(rate=b"2")).predict(x), x + np.sin(2 * x) ** 2)
    assert [outcome.ok for outcome in verify.verify_primitives(["snake"])] == [True]
    for attributes, message in (
        ({"rate": b"fast"}, "cannot be read"),
        ({"size": b"1"}, "not supported"),
    ):
        with pytest.raises(MsjaxError, match=message):
            msjax.load(file(**attributes))


def test_verify_finds_its_mistake(register):
    register(2)
    assert not verify.verify_primitive("SnakeGrad").ok
    register(1)
    assert verify.verify_primitive("SnakeGrad").ok
