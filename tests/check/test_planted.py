"""The benchmark's kernels: every bug is caught, and no correct kernel is blamed."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.planted import kernels
from msjax import check_gradient
from tests.helpers import normal

CAUSES = {
    "sign": "sign is flipped",
    "0.1% off": "factor of 1.001",
    "cotangent ignored": "cotangent is ignored",
    "one element": "one element alone",
    "transposed": "transposed",
    "mean for sum": "a sum and a mean",
    "last row only": "overwritten instead of accumulated",
    "overwritten": "overwritten instead of accumulated",
    "border": "only the border",
    "dw flipped": "flipped along the axes [0, 1]",
    "equality mask": "they must share it",
    "one gate": "only block 2 of 4",
    "results swapped": "swapped",
}


@pytest.mark.parametrize(
    "kernel", list(kernels()), ids=lambda kernel: f"{kernel.name}: {kernel.bug}"
)
def test_verdict_and_cause(kernel):
    report = check_gradient(kernel.forward, kernel.args, backward=kernel.backward)
    assert report.verdict == "fail" if kernel.bug else report.ok, report
    assert CAUSES.get(kernel.bug, "") in str(report)


@pytest.mark.parametrize("seed", range(3))
def test_the_tail_of_a_widespread_error_is_no_place(seed):
    x = np.random.default_rng(0).standard_normal((8, 768)).astype(jnp.bfloat16)
    report = check_gradient(
        lambda x: x - x.mean(-1, keepdims=True), (x,), backward=lambda dy, x: dy, seed=seed
    )
    assert "look for a missing term" in report.findings[0].cause


def test_a_failure_shows_the_digits_that_differ():
    x = np.linspace(1, 2, 5)
    report = check_gradient(jnp.sin, (x,), backward=lambda dy, x: dy * np.cos(x) * (1 + 1e-8))
    got, want = re.search(r"got (\S+), want (\S+)", str(report)).groups()
    assert float(got) / float(want) - 1 == pytest.approx(1e-8, rel=0.1)


def test_a_factor_is_named_under_a_wide_tolerance():
    def loss(z):
        return -jax.nn.log_softmax(z)[:, 0].mean()

    z = (np.random.default_rng(0).standard_normal((32, 1000)) * 2).astype(jnp.bfloat16)
    report = check_gradient(loss, (z,), candidate=lambda z: loss(z.astype("float32")) * 27 / 32)
    assert "constant factor of 0.84" in str(report)


def test_a_forgotten_mask_is_no_gate(rng):
    z, mask = rng.normal(size=(32, 10)).astype("float32"), np.arange(32)[:, None] < 24
    report = check_gradient(lambda z: jnp.sin(z) * mask, (z,), candidate=jnp.sin)
    assert "a missing mask" in str(report)


def test_swapped_parameters_are_named(rng):
    x, w = normal(rng, 4, 4), normal(rng, 4, 3)
    report = check_gradient(jnp.sin, (x,), backward=lambda x, dy: dy * np.cos(x))
    assert "the call is backward(cotangent, x)" in str(report)
    with pytest.raises(ValueError, match=r"backward\(cotangent, x, w\)"):
        check_gradient(lambda x, w: x @ w, (x, w), backward=lambda x, w, dy: (dy @ w.T, x.T @ dy))
    assert not check_gradient(jnp.sin, (x,), backward=lambda dy, x: dy).notes


def remainder_skipped(shape, dy, x):
    dx = (dy * np.cos(x)).reshape(shape)
    dx[:, dx.shape[1] // 8 * 8 :] = 0
    return dx.reshape(x.shape)


@pytest.mark.parametrize(
    ("backward", "hint"),
    [
        (partial(remainder_skipped, (1, -1)), "the last 7 elements are wrong"),
        (partial(remainder_skipped, (3, -1)), "the last 5 elements of each row"),
        (lambda dy, x: 3 + dy * np.cos(x), "a constant 3 is added"),
        (lambda dy, x: dy * 1e-315, "float32 bits"),
        (lambda dy, x: dy * np.cos(np.float32(x)), "those of float32"),
        (lambda dy, x: dy * np.cos(x.ravel("K").reshape(x.shape)), "strides are ignored"),
        (lambda dy, x, out=np.zeros((3, 37)): np.add(out, dy * np.cos(x), out), "not zeroed"),  # noqa: B008
    ],
)
def test_the_mistakes_of_a_c_kernel_are_named(rng, backward, hint):
    assert hint in str(check_gradient(jnp.sin, (rng.normal(size=(37, 3)).T,), backward=backward))
