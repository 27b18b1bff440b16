import jax
import numpy as np
import pytest

from msjax import MsjaxError, verify
from msjax.populate import populate
from msjax.schema import Primitive, TensorSpec

POOL = {"kernel_size": [3, 3], "strides": [2, 2], "pad_mode": "SAME"}
CONV = {"stride": [2, 2], "dilation": [1, 1], "group": 1}


def infer(primitive, *inputs):
    """A tuple or None stands for a float32 tensor, and a list for integers of that value."""

    def spec(given):
        if isinstance(given, list):
            return TensorSpec((len(given),), "int32", given)
        return given if isinstance(given, TensorSpec) else TensorSpec(given, "float32")

    return populate(primitive).infer(*map(spec, inputs))


@pytest.mark.parametrize(
    ("primitive", "inputs", "shapes"),
    [
        (Primitive("MaxPoolFusion", **POOL), [(-1, 8, -1, 3)], [(-1, 4, -1, 3)]),
        (Primitive("MaxPoolFusion", **POOL), [None], [None]),
        (
            Primitive("MaxPoolGrad", **POOL),
            [(-1, 8, -1, 3), None, (-1, 4, -1, 3)],
            [(-1, 8, -1, 3)],
        ),
        (Primitive("Conv2DFusion", **CONV), [(-1, 9, 9, -1), (5, 3, 3, 2)], [(-1, 4, 4, 5)]),
        (
            Primitive("Conv2DBackpropFilterFusion", **CONV),
            [(-1, 4, 4, 5), None, [5, 3, 3, 2]],
            [(5, 3, 3, 2)],
        ),
        (
            Primitive("Conv2DBackpropInputFusion", **CONV),
            [None, None, TensorSpec((4,), "int32")],
            [(-1,) * 4],
        ),
        (Primitive("AddFusion"), [(-1, 1, 3), (5, -1, 1)], [(5, -1, 3)]),
        (Primitive("MatMulFusion"), [(-1, -1), (4, 7)], [(-1, 7)]),
        (Primitive("Concat", axis=1), [(-1, 2), (-1, 3)], [(-1, 5)]),
        (Primitive("Reshape"), [(-1, 4), [11, -1]], [(11, -1)]),
        (Primitive("Split", output_num=2, size_splits=[3, -1]), [(-1, 2)], [(3, 2), (-1, 2)]),
        (Primitive("BiasAddGrad"), [(-1, 5, 7)], [(7,)]),
        (Primitive("BiasGrad"), [(-1, 5, 7)], [(1, 1, 7)]),
        (Primitive("SoftmaxCrossEntropyWithLogits"), [(-1, 7), (-1, 7)], [(-1, 1), (-1, 7)]),
        (Primitive("ResizeGrad"), [(-1, 4, 4, 3), [2, 5]], [(-1, 2, 5, 3)]),
    ],
)
def test_unknown_sizes_and_ranks(primitive, inputs, shapes):
    assert [spec.shape for spec in infer(primitive, *inputs)] == shapes


def test_a_known_mismatch_is_found_beside_an_unknown_size():
    with pytest.raises(MsjaxError, match=r"x \(-1, 9, 9, 3\) has 3 channels"):
        infer(Primitive("Conv2DFusion", **CONV), (-1, 9, 9, 3), (5, 3, 3, 2))


@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_the_old_bias_grad_keeps_dtype_and_format(dtype):
    (spec,) = infer(Primitive("BiasGrad", axis=[0]), TensorSpec((2, 3), dtype, format="NHWC"))
    assert spec == TensorSpec((1, 3), dtype, format="NHWC")


@pytest.mark.parametrize("name", verify.select())
def test_gradients_are_inferred_as_they_are_computed(name):
    case = next(iter(verify.CASES[name](verify.Draw([0], np.float32))))
    outputs = jax.eval_shape(case.reference, *case.args)
    inputs = case.inputs(jax.tree.map(lambda s: np.ones(s.shape, s.dtype), outputs), *case.args)
    op = populate(case.primitive)
    specs = op.infer(*(TensorSpec(array.shape, array.dtype, array) for array in inputs))
    assert specs == tuple(TensorSpec(o.shape, o.dtype) for o in jax.eval_shape(lambda: op(*inputs)))


LSTM_DATA = Primitive("LSTMGradData", input_size=4, hidden_size=6, num_layers=1, bidirectional=True)
LSTM_INPUTS = {"y": (5, 3, 12), "dy": (5, 3, 12), "dhn": (2, 3, 6), "dcn": (2, 3, 6)}
LSTM_INPUTS |= dict.fromkeys(("w", "h0", "c0", "reserve", "state"), (1,))


@pytest.mark.parametrize(
    ("change", "shapes"),
    [
        ({}, [(5, 3, 4), (2, 3, 6), (2, 3, 6)]),
        ({"state": None}, [None] * 3),
        ({"y": (-1, 3, 12), "dhn": (9, -1, 9)}, [(-1, 3, 4), (9, -1, 9), (2, 3, 6)]),
    ],
)
def test_lstm_grad_data(change, shapes):
    assert [spec.shape for spec in infer(LSTM_DATA, *(LSTM_INPUTS | change).values())] == shapes


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y": TensorSpec((5, 3, 12), "float64")}, "float16 or float32"),
        ({"dhn": (3, 6)}, "dhn must have rank 3"),
        ({"dhn": (1, 3, 6)}, r"dhn\[0\] must be 2"),
        ({"dhn": (2, 3, 5)}, r"dhn\[2\] must be 6"),
        ({"dcn": (2, 4, 6)}, "shape of dcn"),
        ({"dy": (5, 4, 12)}, r"dy\[1\] must be 3"),
        ({"dy": (5, 3, 6)}, r"dy\[2\] must be 12"),
        ({"extra": (1,)}, "got 10"),
    ],
)
def test_lstm_grad_data_refusals(change, message):
    with pytest.raises(MsjaxError, match=message):
        infer(LSTM_DATA, *(LSTM_INPUTS | change).values())


def test_binary_cross_entropy_grad():
    primitive, half = Primitive("BinaryCrossEntropyGrad"), TensorSpec((2, 3), "float16")
    for weights in (2, 3), (), (-1, 3):
        assert infer(primitive, (2, 3), (2, 3), (), weights) == (TensorSpec((2, 3), "float32"),)
    for inputs, message in (
        (((2, 3), (2, 3), (), (3, 2)), "weights must have the shape"),
        (((2, 3), (6,), (), (2, 3)), "targets must have the shape"),
        (((2, 3), half, (), (2, 3)), "targets must be float32"),
        ((half, half, (), half), "dloss must be float16"),
        ((TensorSpec((2, 3), "float64"),) * 4, "float16 or float32"),
    ):
        with pytest.raises(MsjaxError, match=message):
            infer(primitive, *inputs)
