"""Small inputs that libraries have got wrong. Conv, pool, LSTM and norm have theirs beside them."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from msjax import MsjaxError, ops
from msjax.populate import populate
from msjax.schema import Primitive
from tests.helpers import assert_close, value_and_gradients

inf, nan, f32 = np.inf, np.nan, np.float32


def check(function, x, y, dx, dy=None):
    dy = np.ones(np.shape(y), f32) if dy is None else f32(dy)
    assert_close(value_and_gradients(function, (f32(x),), dy), (np.array(y), np.array(dx)))


def test_binary_cross_entropy_at_0_and_1():
    loss = partial(ops.binary_cross_entropy, targets=f32([0, 1, 1, 0]), reduction="none")
    check(loss, [0, 1, 0, 1], [0, 0, 27.631021, 27.631021], [0, 0, -1e12, 1e12])


def test_binary_cross_entropy_counts_one_element_once():
    assert_close(ops.binary_cross_entropy(f32([0.5]), f32([1])), np.log(2))


@pytest.mark.parametrize("loss", [ops.sigmoid_cross_entropy, ops.sigmoid_cross_entropy.reference])
def test_sigmoid_cross_entropy_at_0_and_far_out(loss):
    check(
        partial(loss, targets=f32([1, 1, 0])), [0, -200, 200], [0.693147, 200, 200], [-0.5, -1, 1]
    )


def test_sigmoid_cross_entropy_of_a_sure_and_right_answer():
    check(partial(ops.sigmoid_cross_entropy, targets=f32([1, 0])), [inf, -inf], [0, 0], [0, 0])


@pytest.mark.parametrize(
    ("logits", "label", "loss", "gradient"),
    [
        ([0, -inf, np.log(3)], 2, 0.287682, [0.25, 0, -0.25]),
        ([3e7] * 3, 0, 1.098612, [-2 / 3, 1 / 3, 1 / 3]),
        ([0, 200, -inf], 0, 200, [-1, 1, 0]),
    ],
    ids=["masked", "large", "underflowing"],
)
def test_softmax_cross_entropy(logits, label, loss, gradient):
    check(
        partial(ops.softmax_cross_entropy, targets=np.eye(3, dtype=f32)[label]),
        logits,
        loss,
        gradient,
    )
    check(partial(ops.sparse_softmax_cross_entropy, labels=np.int32(label)), logits, loss, gradient)


def test_nll_ignores_a_masked_class():
    check(partial(ops.nll_loss, labels=np.int32([1])), [[-inf, -2]], 2, [[0, -1]])


@pytest.mark.parametrize("label", [3, -1])
@pytest.mark.parametrize("loss", [ops.sparse_softmax_cross_entropy, ops.nll_loss])
def test_a_label_out_of_range(loss, label):
    logits, labels = f32([[0, 0, np.log(2)]]), np.int32([label])
    with pytest.raises(MsjaxError, match=rf"labels must lie in \[0, 2\], got {label}"):
        loss(logits, labels)
    traced = jax.jit(jax.value_and_grad(lambda z, labels: loss(z, labels).sum()))(logits, labels)
    assert all(np.isnan(part).all() for part in traced)


@pytest.mark.parametrize("loss", [ops.smooth_l1_loss, ops.smooth_l1_loss.reference])
def test_smooth_l1_with_beta_0(loss):
    check(partial(loss, targets=np.ones(3, f32), beta=0), [1, 3, -2], [0, 2, 3], [0, 1, -1])


def test_power_at_0():
    got = value_and_gradients(ops.power, (np.zeros(3, f32), f32([0, 1, 2])), np.ones(3, f32))
    assert [part.tolist() for part in jax.tree.leaves(got)] == [[1, 0, 0], [0, 1, 0], [0, 0, 0]]


@pytest.mark.parametrize(
    ("function", "y", "slope"),
    [
        (ops.sqrt, 0, inf),
        (ops.rsqrt, inf, -inf),
        (ops.log, -inf, inf),
        (lambda x: ops.div(f32(1), x), inf, -inf),
        (lambda x: ops.power(x, f32(0.5)), 0, inf),
    ],
)
def test_an_infinite_slope_times_a_zero_cotangent(function, y, slope):
    check(function, [0, 0], [y, y], [slope, 0], dy=[1, 0])


def test_division_by_a_huge_number():
    assert_close(ops.div_grad(f32(1), f32(1e30), f32(1e25))[1] * 1e20, -1)


def test_ties_and_kinks():
    for choose in ops.maximum, ops.minimum:
        assert jax.grad(choose, (0, 1))(2.0, 2.0) == (0, 1)
        assert np.isnan([choose(nan, 1.0), choose(1.0, nan)]).all()
    assert jax.grad(ops.abs)(0.0) == jax.grad(ops.relu)(0.0) == 0
    check(ops.relu6, [0, 6], [0, 6], [0, 1])
    check(ops.hard_swish, [-3, 3], [0, 3], [-0.5, 1.5])
    check(ops.hard_sigmoid, [-3, 3], [0, 1], [1 / 6, 1 / 6])
    check(ops.elu, [-1], [-0.632121], [0.367879])


@pytest.mark.parametrize(
    "function",
    [
        ops.relu,
        ops.swish,
        ops.hard_swish,
        ops.softplus,
        ops.gelu,
        partial(ops.gelu, approximate=True),
    ],
)
def test_activations_far_out(function):
    check(function, [-inf, -1e30, 1e30, inf], [0, 0, 1e30, inf], [0, 0, 1, 1])
    assert np.isnan(function(nan))


def test_dropout_that_keeps_nothing_or_everything():
    x = [3, -4, inf]
    check(lambda x: ops.dropout(x, jax.random.key(0), keep_prob=0)[0], x, [0] * 3, [0] * 3)
    check(lambda x: ops.dropout(x, jax.random.key(0), keep_prob=1)[0], x, x, [1] * 3)
    op = populate(Primitive("Dropout", keep_prob=0))
    check(lambda x: op(x, training=False)[0], x, x, [1] * 3)


@pytest.mark.parametrize(
    ("x", "y", "dx"), [([2, 5, 11], [2], [1, 0, 0]), ([7], [7, 7, 7], [3]), ([7], [7], [1])]
)
def test_aligned_resize_with_an_axis_of_1(x, y, dx):
    def resize(x):
        return ops.resize(x.reshape(1, 1, -1, 1), (1, len(y)), coordinates="align_corners").ravel()

    check(resize, x, y, dx)


def test_negative_strides():
    x = range(10, 15)
    check(lambda x: ops.strided_slice(x, [3], [1], [-5]), x, [13], [0, 0, 0, 7, 0], dy=[7])
    check(lambda x: ops.strided_slice(x, [3], [-9], [-2]), x, [13, 11], [0, 2, 0, 1, 0], dy=[1, 2])
    check(lambda x: ops.strided_slice(x, [1], [3], [-1]), x, [], [0] * 5)


def test_segment_ids_out_of_range():
    op = populate(Primitive("UnsortedSegmentSum"))
    check(
        lambda x: op(x, np.int32([1, -1, 0, 5]), 2)[0],
        [1, 2, 4, 8],
        [4, 1],
        [20, 0, 10, 0],
        dy=[10, 20],
    )


@pytest.mark.parametrize("epsilon", [1e-8, np.float16(0)])
def test_adam_in_float16(epsilon):
    zeros, g = jnp.zeros(3, "float16"), jnp.array([0, 1e-3, 1], "float16")
    w, _, v = ops.adam(
        zeros,
        zeros,
        zeros,
        g,
        learning_rate=1e-3,
        beta1_power=0.9,
        beta2_power=0.999,
        epsilon=epsilon,
    )
    assert (w.dtype, bool(v[1] > 0)) == ("float16", True)
    assert_close(w * 1e3, np.array([0, -1, -1]), 1e-3)


def test_half_precision_sums_do_not_stall():
    ones = jnp.ones((5000, 1), "float16")
    assert ops.bias_add_grad(ones).item() == ops.add_grad(ones, ones, ones[0])[1].item() == 5000
    assert ops.avg_pool2d(ones.reshape(1, 50, 100, 1), None).item() == 1


def test_highest_precision_reaches_every_product():
    x, w = jnp.full((1, 1, 128, 128), 1 + 2**-12), jnp.eye(128)[None, None]
    with jax.default_matmul_precision("default"):
        step = jax.jit(partial(value_and_gradients, partial(ops.conv2d, precision="highest")))
        assert (step((x, w), x)[0] == 1.000244140625).all()
        text = jax.export.export(step, platforms=["cuda"])((x, w), x).mlir_module()
    assert (text.count("precision HIGHEST"), text.count("precision DEFAULT")) == (6, 0)


@pytest.mark.parametrize(
    "loss",
    [ops.sparse_softmax_cross_entropy, lambda z, labels: ops.nll_loss(z, labels, reduction="none")],
)
def test_a_masked_label_out_of_range_has_no_gradient(loss):
    @jax.jit
    def gradient(labels, real):
        return jax.grad(lambda z: jnp.where(real, loss(z, labels), 0).sum())(jnp.eye(2, 3))

    first = np.array([True, False])
    assert_close(gradient(np.array([0, -100]), first), gradient(np.array([0, 1]), first), 0)
    assert np.isnan(gradient(np.array([0, -100]), ~first)[1]).all()
