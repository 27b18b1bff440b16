"""Gradients that are small differences of large terms, or lie at the ends of the range."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from msjax import check_gradient
from msjax.check import torch_backward
from tests.helpers import normal


def biased_norm(x, bias):
    return (x + bias - (x + bias).mean(0)) / jnp.sqrt((x + bias).var(0) + 1e-5)


def biased_norm_grad(dy, x, bias):
    deviation = np.sqrt((x + bias).var(0) + 1e-5)
    unit = (x + bias - (x + bias).mean(0)) / deviation
    dx = (dy - dy.mean(0) - unit * (dy * unit).mean(0)) / deviation
    return dx, dx.sum(0)


def in_a_scan(x, bias):
    return jax.lax.scan(lambda x, bias: (biased_norm(x, bias), None), x, bias[None])[0]


@pytest.mark.parametrize(("reference", "rows"), [(biased_norm, 20_000), (in_a_scan, 64)])
def test_a_bias_before_batch_norm_has_a_gradient_of_rounding_noise(rng, reference, rows):
    args = normal(rng, rows, 16), normal(rng, 16)
    report = check_gradient(reference, args, backward=biased_norm_grad)
    assert (report.ok, "where the gradient cancels" in str(report)) == (True, True)
    report = check_gradient(
        reference, args, backward=lambda dy, *args: (biased_norm_grad(dy, *args)[0], dy.sum(0))
    )
    assert [finding.verdict for finding in report.findings] == ["pass", "fail"]


@pytest.mark.parametrize(("factor", "ok"), [(1, True), (1.002, False)])
def test_peaked_attention_with_the_backward_of_flash_attention(rng, factor, ok):
    def backward(do, q, k, v):
        p = np.exp(
            q @ k.T - np.logaddexp.reduce(np.float64(q @ k.T), -1, keepdims=True).astype("f")
        )
        ds = p * (do @ v.T - (do * (p @ v)).sum(-1, keepdims=True))
        return factor * ds @ k, ds.T @ q, p.T @ do

    q, k, v = normal(rng, 3, 128, 16)
    report = check_gradient(
        lambda q, k, v: jax.nn.softmax(q @ k.T) @ v, (4 * q, 4 * k, v), backward=backward
    )
    assert report.ok == ok, report


def test_a_gradient_that_is_zero_up_to_rounding_proves_nothing(rng):
    x = normal(rng, 16, 50)
    report = check_gradient(jax.nn.softmax, (x,), recorded=(np.ones_like(x), (0 * x,)))
    assert report.verdict == "inconclusive"


@pytest.mark.parametrize(
    ("reference", "backward", "verdict"),
    [
        (jnp.sort, lambda dy, x: (dy[[1, 0, 2]],), "valid at a kink"),
        (jnp.sort, lambda dy, x: (dy[[2, 0, 1]],), "fail"),
        (lambda x: jnp.sort(x)[0], lambda dy, x: (dy * np.isinf(x),), "fail"),
    ],
)
def test_infinities_tie(reference, backward, verdict):
    x = np.float32([-np.inf, -np.inf, 1])
    assert check_gradient(reference, (x,), backward=backward).verdict == verdict


def test_a_gradient_past_the_range_of_the_dtype_is_not_the_kernels_fault():
    x = np.full(6, 1e10, "float32")
    report = check_gradient(jnp.cumprod, (x,), backward=lambda dy, x: (np.nan * x,))
    assert report.verdict == "reference not finite"


def test_a_row_of_zeros_finds_a_forgotten_epsilon(rng):
    report = check_gradient(
        lambda x: jnp.sqrt((x * x).sum(-1, keepdims=True) + 1e-12),
        (normal(rng, 8, 64),),
        backward=lambda dy, x: (dy * x / jnp.linalg.norm(x, axis=-1, keepdims=True),),
        edges=True,
    )
    assert "with a row of zeros: FAIL" in str(report)
    assert "look at an epsilon" in str(report)


def test_nan_may_spread_where_the_reference_is_undefined(rng):
    def backward(dy, x, y):
        dx = dy * np.cos(np.where(np.isinf(x), np.nan, x))
        return dx, dy + 0 * dx

    args = tuple(normal(rng, 2, 50))
    report = check_gradient(
        lambda x, y: jnp.sin(x) + y, args, backward=backward, edges="infinities"
    )
    assert (report.ok, report.notes) == (True, ("with infinities: reference not finite",))


@pytest.mark.parametrize("seed", range(4))
def test_the_ties_reach_the_maximum(seed):
    x = normal(np.random.default_rng(seed), 100)
    report = check_gradient(jnp.max, (x,), backward=lambda d, x: (d * (x == x.max()),), edges=True)
    assert "with ties: FAIL" in str(report)


def test_a_smooth_point_where_autodiff_errs_has_its_true_slope():
    x = np.float32([-1, 0, 1])

    def softplus(x):
        return jnp.maximum(x, 0) + jnp.log1p(jnp.exp(-jnp.abs(x)))

    def check(at_zero):
        slope = np.where(x == 0, at_zero, jax.nn.sigmoid(x))
        return check_gradient(softplus, (x,), recorded=(np.ones_like(x), (slope,)))

    assert check(0.5).verdict == "pass"
    assert [check(wrong).findings[0].want for wrong in (0, 1)] == pytest.approx([0.5, 0.5])


def test_a_kernel_may_refuse_an_edge_outside_the_domain(rng):
    report = check_gradient(
        jnp.log,
        (np.exp(normal(rng, 50)),),
        backward=lambda dy, x: (dy / np.asarray_chkfinite(np.where(x == 0, np.nan, x).clip(-1e9)),),
        edges=True,
    )
    assert "with zeros: reference not finite" in report.notes


def test_an_error_on_an_edge_input_names_the_edge(rng):
    def backward(dy, x):
        return (dy * (1 - np.tanh(np.asarray_chkfinite(x)) ** 2),)

    with pytest.raises(ValueError, match="the one with infinities"):
        check_gradient(jnp.tanh, (normal(rng, 50),), backward=backward, edges=True)


def test_the_oracles_noise_is_no_tiny_gradient():
    def causal(q, k, v):
        return jax.nn.softmax(jnp.where(np.tri(32, dtype=bool), q @ k.T / 8, -jnp.inf)) @ v

    args = tuple(np.random.default_rng(6).standard_normal((3, 32, 64)).astype("float32"))
    assert check_gradient(causal, args, candidate=causal, edges=["ties"]).ok


def test_a_row_that_is_a_multiple_of_one_cancelling_sum():
    def normed(x):
        return jax.nn.relu(x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-5))

    x, dy = np.random.default_rng(0).normal(size=(2, 8, 64)).astype("float32")
    y = np.asarray(normed(x))
    dy[0] -= y[0] * (dy[0] @ y[0] - 1e-4) / (y[0] @ y[0])
    assert check_gradient(normed, (x,), recorded=(dy, jax.vjp(normed, x)[1](dy))).ok


def test_a_row_of_causal_attention_that_cancels_in_half_precision(torch):
    def causal(q, k, v):
        return jax.nn.softmax(jnp.where(np.tri(16, dtype=bool), q @ k.mT / 8**0.5, -jnp.inf)) @ v

    def in_torch(q, k, v):
        future = torch.ones(16, 16).tril() == 0
        return (q @ k.mT / 8**0.5).masked_fill(future, -torch.inf).softmax(-1) @ v

    torch.manual_seed(0)
    args = [torch.randn(2, 3, 16, 8).half() for _ in "qkv"]
    assert check_gradient(causal, args, backward=torch_backward(in_torch)).ok


def test_digits_lost_in_a_total_minus_a_prefix_are_told_from_a_wrong_formula(rng):
    densities, colours = rng.gamma(1, 0.15, (16, 64)), rng.random((16, 64))

    def shares(xp, x):
        return xp.exp(x - xp.cumsum(x, 1)) * (1 - xp.exp(-x)) * colours.astype(x.dtype)

    def backward(shift, dy, x):
        prefix = np.cumsum(shares(np, x), 1)
        behind = np.roll(prefix[:, -1:] - prefix, shift, 1)
        return dy[:, None] * (np.exp(-np.cumsum(x, 1)) * colours.astype(x.dtype) - behind)

    def check(dtype, shift):
        return check_gradient(
            lambda x: shares(jnp, x).sum(1),
            (densities.astype(dtype),),
            backward=lambda dy, x: backward(shift, dy, x),
        )

    assert "probably lost digits" in str(check("float32", 0))
    assert "lost digits" not in str(check("float32", 1))
    assert check("float64", 0).ok
