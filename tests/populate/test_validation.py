import jax
import numpy as np
import pytest

from msjax import MsjaxError
from msjax.populate import populate
from msjax.schema import Primitive
from tests.helpers import assert_close

POOL = {"kernel_size": [2, 2], "strides": [2, 2]}
CONV = {"kernel_size": [3, 3], "stride": [1, 1], "dilation": [1, 1], "group": 1}
LSTM = {"input_size": 2, "hidden_size": 3, "num_layers": 1}


@pytest.mark.parametrize(
    ("name", "sound", "field", "value"),
    [
        ("MaxPoolFusion", POOL, "pad", (0, 51, 0, 0)),
        ("AvgPoolFusion", POOL, "pad", (0, -1, 0, 0)),
        ("AvgPoolFusion", POOL, "kernel_size", (2,)),
        ("MaxPoolFusion", POOL, "strides", None),
        ("MaxPoolFusion", POOL, "activation_type", "TANH"),
        ("MaxPoolGrad", POOL, "strides", (0, 1)),
        ("MaxPoolGrad", POOL, "pad_mode", 7),
        ("Conv2DBackpropInputFusion", CONV, "stride", (1, 1, 1)),
        ("Conv2DBackpropFilterFusion", CONV, "dilation", None),
        ("Conv2DBackpropFilterFusion", CONV, "stride", (2, 2, 1, 1)),
        ("Conv2DBackpropFilterFusion", CONV, "activation_type", "RELU"),
        ("Conv2DBackpropFilterFusion", CONV, "group", 0),
        ("Conv2DFusion", CONV, "pad_list", (0, -1, 0, 0)),
        ("Dropout", {}, "keep_prob", 1.5),
        ("DropoutGrad", {}, "keep_prob", float("nan")),
        ("LSTM", LSTM, "hidden_size", 0),
        ("LSTMGradData", LSTM, "num_layers", 0),
        ("LSTMGradWeight", LSTM, "dropout", -0.5),
        ("LSTMGrad", LSTM, "num_directions", 2),
        ("FusedBatchNorm", {}, "momentum", 2.0),
        ("Activation", {"activation_type": "RELU"}, "activation_type", "SELU"),
        ("Softmax", {"axis": [0]}, "axis", (0, 1)),
        ("StridedSlice", {}, "end_mask", -1),
        ("Resize", {}, "preserve_aspect_ratio", True),
    ],
)
def test_the_error_names_the_primitive_the_field_and_the_value(name, sound, field, value):
    primitive = Primitive(name, **sound)
    populate(primitive)
    with pytest.raises(MsjaxError) as error:
        populate(primitive.replace(**{field: value}))
    assert str(error.value).startswith(f"{name}: {field}={value!r} ")


def test_kwargs_are_what_the_kernel_gets():
    primitive = Primitive("MaxPoolGrad", kernel_size=[3, 3], strides=[2, 2], pad_mode="SAME")
    assert populate(primitive).kwargs == {"window": (3, 3), "stride": (2, 2), "padding": "same"}


def test_a_global_pool_needs_no_window():
    (y,) = populate(Primitive("AvgPoolFusion", global_=True))(np.arange(6.0).reshape(1, 2, 3, 1))
    assert y.tolist() == [[[[2.5]]]]


def test_a_ceil_window_outside_the_input_is_refused():
    op = populate(Primitive("MaxPoolFusion", kernel_size=[1, 2], strides=[1, 3], round_mode="CEIL"))
    with pytest.raises(MsjaxError, match="round_mode='CEIL' leaves a window outside"):
        op(np.zeros((1, 1, 6, 1), np.float32))


def test_wrong_inputs():
    op = populate(Primitive("MatMulFusion"))
    with pytest.raises(MsjaxError, match=r"MatMulFusion: takes the inputs a, b, \[bias\]; got 1"):
        op(np.ones((2, 3)))
    with pytest.raises(MsjaxError, match=r"shapes \(2, 3\), \(2, 3\)"):
        op(np.ones((2, 3)), np.ones((2, 3)))
    with pytest.raises(MsjaxError, match="decides a shape"):
        jax.jit(populate(Primitive("Reshape")))(np.ones(2), np.int32([2]))


def test_dropout_never_repeats_its_mask_unasked():
    op, x = populate(Primitive("Dropout", keep_prob=0.5)), np.ones(200, np.float32)
    assert (op(x)[1] != op(x)[1]).any()
    assert_close(op(x, training=False)[0], x, 0)
    with pytest.raises(MsjaxError, match="needs key="):
        jax.jit(op)(x)


def test_gradient_scale_multiplies_the_gradient():
    inputs = np.float32([[1], [0], [0.5], [1], [0.9]])
    for scale, weight in (0, 0.5), (0.25, 0.875):
        op = populate(Primitive("ApplyMomentum", gradient_scale=scale))
        assert op.updates(*inputs)[0].item() == weight


def test_assign_add_and_depend():
    target, value = np.int32([3]), np.int32([4])
    assert populate(Primitive("AssignAdd")).updates(target, value)[0].tolist() == [7]
    assert populate(Primitive("Depend"))(target, value)[0].tolist() == [3]


def test_stacked_lstm_weights_are_interleaved_with_the_biases_last(torch, rng):
    module = torch.nn.LSTM(2, 3, 2, bidirectional=True).requires_grad_(False)
    named = sorted(module.named_parameters(), key=lambda pair: pair[0].startswith("bias"))
    flat = torch.cat([parameter.ravel() for _, parameter in named]).numpy()
    x, state = rng.normal(size=(4, 2, 2)).astype("float32"), np.zeros((4, 2, 3), "float32")
    op = populate(Primitive("LSTM", **LSTM | {"num_layers": 2}, bidirectional=True, has_bias=True))
    assert_close(op(x, state, state, flat)[0], module(torch.tensor(x))[0].numpy())
    with pytest.raises(MsjaxError, match="does not fit"):
        op(x, state, state, flat[1:])
