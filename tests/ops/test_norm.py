import jax
import jax.numpy as jnp
import numpy as np
import pytest

from msjax import ops
from tests.helpers import assert_close, normal, torch_value_and_gradients, value_and_gradients


@pytest.mark.parametrize("shape", [(7, 3), (2, 5, 3), (3, 4, 5, 2)])
def test_batch_norm_agrees_with_torch(torch, rng, shape):
    def theirs(x, scale, offset):
        rows = x.reshape(-1, shape[-1])
        y = torch.nn.functional.batch_norm(rows, None, None, scale, offset, training=True, eps=0.01)
        return y.reshape(shape), rows.mean(0), rows.var(0, correction=0)

    arguments = normal(rng, *shape), normal(rng, shape[-1]), normal(rng, shape[-1])
    want, cotangent = torch_value_and_gradients(torch, theirs, arguments, rng)
    assert_close(
        value_and_gradients(lambda *a: ops.batch_norm(*a, epsilon=0.01), arguments, cotangent), want
    )


def normalised(x, scale, offset):
    return ops.batch_norm(x, scale, offset)[0]


def test_a_large_offset_does_not_cancel_the_variance():
    arguments = np.float32([[19999], [20000], [20001]]), jnp.ones(1), jnp.zeros(1)
    y, (dx, _, _) = value_and_gradients(normalised, arguments, np.float32([[1], [0], [0]]))
    assert_close(y.ravel(), np.array([-1.224736, 0, 1.224736]))
    assert_close(dx.ravel(), np.array([0.204132, -0.408245, 0.204113]))


@pytest.mark.parametrize("shape", [(4, 40, 40, 24), (3, 1999, 23)])
def test_one_pass_over_a_large_input_is_accurate(rng, shape):
    """With a large offset, and with first rows that are no fair sample of the rest."""
    x, scale = normal(rng, *shape) + 1000, normal(rng, shape[-1])
    x[:, : shape[1] // 16] += 50
    cotangents = normal(rng, *shape), scale[::-1], scale
    got = value_and_gradients(ops.batch_norm, (x, scale, scale), cotangents)
    with jax.enable_x64(True):
        wide = jax.tree.map(np.float64, ((x, scale, scale), cotangents))
        want = jax.device_get(value_and_gradients(ops.batch_norm.reference, *wide))
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert np.abs(np.asarray(ours) - theirs).max() < 2e-5 * np.abs(theirs).max()


def test_one_value_per_channel():
    arguments = np.float32([[5]]), np.float32([2]), np.float32([3])
    y, gradients = value_and_gradients(normalised, arguments, jnp.ones((1, 1)))
    assert [array.item() for array in (y, *gradients)] == [3, 0, 0, 1]


def test_half_precision_keeps_float32_statistics():
    x = jnp.tile(jnp.array([[-300], [300]], "float16"), (4000, 1))
    y, mean, variance = ops.batch_norm(x, jnp.ones(1), jnp.zeros(1))
    assert (y.dtype, y[1].item(), mean.item()) == ("float16", 1, 0)
    assert_close(variance, np.array([90000]))
