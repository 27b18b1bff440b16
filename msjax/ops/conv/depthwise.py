"""Convolution with one input channel per group, as shifted multiply-adds in one fused loop.

A group of a few input channels is a sum of such convolutions, one for each channel.
"""

import math
from functools import partial

import jax.numpy as jnp
from jax import Array

from msjax.ops._blocks import CACHED_BYTES, Blocks
from msjax.ops._fusion import apart
from msjax.ops._sums import channel_sums
from msjax.ops._window import Window, total
from msjax.ops.conv.problem import Problem
from msjax.ops.conv.xla import adjoint_filter

MAX_INPUTS = 4


def forward(x: Array, w: Array, problem: Problem) -> Array:
    def convolve(x: Array, w: Array) -> Array:
        def region(window: Window, x: Array) -> Array:
            return total(tap * w[index] for index, tap in enumerate(window.taps(x)))

        return problem.window.map(region, x)

    return total(map(partial(apart, convolve), _per_filter(x, problem), _by_input(w), strict=True))


def grad_input(dy: Array, w: Array, problem: Problem) -> Array:
    if problem.window.stride == (1, 1) and problem.outputs <= MAX_INPUTS:
        return forward(dy, adjoint_filter(w, problem.groups), problem.reversed())

    def spread(dy: Array, w: Array) -> Array:
        dx = problem.window.spread(lambda taps, dy: dy * w[taps[..., 0]], dy)
        return total(dx[..., copy :: problem.outputs] for copy in range(problem.outputs))

    dx = jnp.stack([apart(spread, dy, weights) for weights in _by_input(w)], -1)
    return dx.reshape(len(dy), *problem.x_shape[1:])


def grad_filter(dy: Array, x: Array, problem: Problem) -> Array:
    width = problem.window.columns.kernel

    def block(dy: Array, x: Array) -> Array:
        products = [tap * dy for tap in problem.window.taps(x)]
        rows = (products[start : start + width] for start in range(0, len(products), width))
        return jnp.concatenate([channel_sums(row) for row in rows])

    sample_bytes = 8 * math.prod(problem.window.size) * dy.shape[3]
    blocks = Blocks(problem.batch, sample_bytes, min(CACHED_BYTES, problem.workspace_limit))
    dw = [apart(partial(blocks.sum, block), dy, plane) for plane in _per_filter(x, problem)]
    return jnp.stack(dw, 1).reshape(problem.w_shape)


def _by_input(w: Array) -> list[Array]:
    """For each input channel of a group, the weights as `[tap, filter]`."""
    return [w[:, :, channel].reshape(-1, w.shape[3]) for channel in range(w.shape[2])]


def _per_filter(x: Array, problem: Problem) -> list[Array]:
    """For each input channel of a group, x with that channel in the place of every filter."""

    def planes(x: Array) -> list[Array]:
        channels = (x[..., channel :: problem.inputs] for channel in range(problem.inputs))
        return [jnp.repeat(channel, problem.outputs, axis=3) for channel in channels]

    return planes(x) if problem.inputs == 1 else apart(planes, x)
