"""Hand-written gradients for scoring checkers: each one correct, and with planted bugs.

A backward takes `bug`, the name of the mistake to make, or None.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

FAMILIES = []
SETTINGS = [("float32", 1), ("float32", 8), ("bfloat16", 2), ("float16", 2)]


class Kernel(NamedTuple):
    name: str
    forward: Callable
    backward: Callable
    args: tuple
    bug: str | None


def family(forward, shapes, bugs, prepare=lambda x: x):
    """`shapes` gives the arguments' shapes at a scale n. `prepare` changes the first argument."""
    return lambda backward: FAMILIES.append((backward, forward, shapes, bugs, prepare))


def kernels():
    """Every family correct in every setting, and each bug in one of the settings."""
    rng, planted = np.random.default_rng(0), 0
    for backward, forward, shapes, bugs, prepare in FAMILIES:
        chosen = [(None, setting) for setting in SETTINGS]
        for bug in bugs:
            # These are below the rounding of half precision.
            subtle = "%" in bug or "one element" in bug or "epsilon" in bug or "tanh form" in bug
            chosen.append((bug, SETTINGS[planted % (2 if subtle else 4)]))
            planted += 1
        for bug, (dtype, n) in chosen:
            first, *others = (rng.standard_normal(shape) for shape in shapes(n))
            args = tuple(jnp.asarray(array, dtype) for array in (prepare(first), *others))
            name = f"{backward.__name__}, {dtype}, {sum(a.size for a in args):,} inputs"
            yield Kernel(name, jax.jit(forward), jax.jit(partial(backward, bug=bug)), args, bug)


@family(jnp.sin, lambda n: [(2 * n**6,)], ["sign", "0.1% off", "cotangent ignored", "one element"])
def sine(dy, x, bug):
    dx = jnp.cos(x) * (1 if bug == "cotangent ignored" else dy)
    dx = dx.at[len(x) // 3].multiply(1.01) if bug == "one element" else dx
    return (dx * {"sign": -1, "0.1% off": 1.001}.get(bug, 1),)


@family(
    lambda x: 1e-9 * jnp.float32(x) ** 2,
    lambda n: [(9 * n, 7)],
    ["1% off at 1e-9"],
    lambda x: 300 * x,
)
def tiny_square(dy, x, bug):
    dx = (2.02e-9 if bug else 2e-9) * dy * x
    return (dx.astype(x.dtype),)


@family(jnp.tanh, lambda n: [(20 * n, 9)], ["x for y", "1% off"], lambda x: 5 * x)
def saturated_tanh(dy, x, bug):
    y = x if bug == "x for y" else jnp.tanh(x)
    return (dy * (1 - y * y) * (1.01 if bug == "1% off" else 1),)


@family(
    lambda x: jnp.maximum(x, 0), lambda n: [(12 * n, 11)], ["2 at the kink", "no mask"], np.round
)
def relu(dy, x, bug):
    return (
        dy
        * jnp.where(
            x == 0, 2 if bug == "2 at the kink" else 1, (x > 0) | (bug == "no mask")
        ).astype(x.dtype),
    )


@family(
    partial(jax.nn.gelu, approximate=False), lambda n: [(30 * n, 5)], ["tanh form", "term missing"]
)
def gelu(dy, x, bug):
    wide = x.astype(jnp.promote_types(x.dtype, "float32"))
    gate = jax.scipy.stats.norm.cdf(wide)
    if bug == "tanh form":
        gate = (1 + jnp.tanh(0.7978846 * (wide + 0.044715 * wide**3))) / 2
    return (
        dy
        * (gate + (bug != "term missing") * wide * jax.scipy.stats.norm.pdf(wide)).astype(x.dtype),
    )


@family(
    lambda x, w, b: x @ w + b,
    lambda n: [(6 * n, 8 * n), (8 * n, 8 * n), (8 * n,)],
    ["transposed", "mean for sum", "last row only", "w not transposed", "0.2% off"],
)
def dense(dy, x, w, b, bug):
    dw = dy.T @ x if bug == "transposed" else x.T @ dy
    db = {"mean for sum": dy.mean(0), "last row only": dy[-1]}.get(bug, dy.sum(0))
    return (
        dy @ (w if bug == "w not transposed" else w.T),
        dw * (1.002 if bug == "0.2% off" else 1),
        db,
    )


@family(
    jax.nn.softmax, lambda n: [(5 * n, 10 * n)], ["diagonal only", "wrong axis"], lambda x: 3 * x
)
def softmax(dy, x, bug):
    y = jax.nn.softmax(x)
    inner = (dy * y).sum(0 if bug == "wrong axis" else 1, keepdims=True)
    return (y * (dy - (dy * y if bug == "diagonal only" else inner)),)


def normalise(x, gain):
    return (x - x.mean(0)) * lax.rsqrt(x.var(0) + 0.01) * gain


@family(
    normalise,
    lambda n: [(10 * n, 6), (6,)],
    ["no variance term", "no mean term", "epsilon left out", "n - 1 (a few %)"],
    lambda x: x + 3,
)
def batch_norm(dy, x, gain, bug):
    inverse = lax.rsqrt(x.var(0) + (0 if bug == "epsilon left out" else 0.01))
    unit, count = (x - x.mean(0)) * inverse, len(x) - (bug == "n - 1 (a few %)")
    dgain = (dy * unit).sum(0)
    drift = (bug != "no mean term") * dy.sum(0) + (bug != "no variance term") * unit * dgain
    return gain * inverse * (dy - drift / count), dgain


def convolve(x, w, mode="constant"):
    padded = jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)), mode)
    return lax.conv_general_dilated(
        padded, w, (1, 1), "VALID", None, None, ("NHWC", "HWIO", "NHWC")
    )


@family(
    convolve,
    lambda n: [(2, 4 + 4 * n, 5 + 4 * n, 2 + n), (3, 3, 2 + n, 3)],
    ["filter not flipped", "border", "first image only", "dw flipped"],
)
def convolution(dy, x, w, bug):
    flipped = w if bug == "filter not flipped" else w[::-1, ::-1]
    dx = convolve(dy, flipped.swapaxes(2, 3), "edge" if bug == "border" else "constant")
    used = slice(1 if bug == "first image only" else None)
    dw = convolve(x[used].transpose(3, 1, 2, 0), dy[used].transpose(1, 2, 0, 3)).transpose(
        1, 2, 0, 3
    )
    return dx, dw[::-1, ::-1] if bug == "dw flipped" else dw


@family(lambda x: x.max(1), lambda n: [(15 * n, 6)], ["equality mask", "minimum"], np.round)
def row_maximum(dy, x, bug):
    if bug == "equality mask":
        return (dy[:, None] * (x == x.max(1, keepdims=True)),)
    winner = x.argmin(1) if bug else x.argmax(1)  # autodiff shares a tie out; this does not
    return (dy[:, None] * jax.nn.one_hot(winner, x.shape[1], dtype=x.dtype),)


def rows(table):
    return np.arange(2 * len(table)) ** 2 % len(table)


@family(
    lambda table: table[rows(table)], lambda n: [(11 * n, 4 * n)], ["overwritten", "off by one"]
)
def embedding(dy, table, bug):
    slots = jnp.zeros_like(table).at[rows(table) - (bug == "off by one")]
    return (slots.set(dy) if bug == "overwritten" else slots.add(dy),)


def cell(z, c):
    i, f, g, o = jnp.split(z, 4, 1)
    c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
    return jax.nn.sigmoid(o) * jnp.tanh(c), c


@family(
    cell,
    lambda n: [(3 * n, 20 * n), (3 * n, 5 * n)],
    ["one gate", "state's cotangent lost", "gates swapped", "0.5% in one gate"],
)
def lstm_cell(cotangents, z, c, bug):
    (dh, dc), new_c = cotangents, cell(z, c)[1]
    i, f, g, o = jnp.split(z, 4, 1)
    i, f, g, o, squashed = (
        *map(jax.nn.sigmoid, (i, f)),
        jnp.tanh(g),
        jax.nn.sigmoid(o),
        jnp.tanh(new_c),
    )
    dc = dc * (bug != "state's cotangent lost") + dh * o * (1 - squashed**2)
    di, df = dc * g * i * (1 - i), dc * (new_c if bug == "one gate" else c) * f * (1 - f)
    dg, do = (
        dc * i * (1 - g * g),
        dh * squashed * o * (1 - o) * (1.005 if bug == "0.5% in one gate" else 1),
    )
    return jnp.concatenate(
        [df, di, dg, do] if bug == "gates swapped" else [di, df, dg, do], 1
    ), dc * f


@family(
    lambda a, b: a / (1 + b * b),
    lambda n: [(7 * n, 9), (7 * n, 9)],
    ["results swapped", "factor 2", "no gradient"],
)
def quotient(dy, a, b, bug):
    da = dy / (1 + b * b)
    db = -da * a * b / (1 + b * b) * {"factor 2": 1, "no gradient": 0}.get(bug, 2)
    return (db, da) if bug == "results swapped" else (da, db)


@family(lambda x: (x * x).mean(), lambda n: [(40 * n * n,)], ["no 1 / n", "0.3% off"])
def mean_square(dy, x, bug):
    return (
        dy * x * (2 / (1 if bug == "no 1 / n" else x.size)) * (1.003 if bug == "0.3% off" else 1),
    )


@family(lambda x: jnp.cumsum(x, 0), lambda n: [(12 * n, 3)], ["not reversed", "exclusive"])
def running_sum(dy, x, bug):
    return (lax.cumsum(dy, 0, reverse=bug != "not reversed") - (bug == "exclusive") * dy,)
