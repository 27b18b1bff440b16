"""Convolution with one input channel per group, as shifted multiply-adds in one fused loop."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from msjax.ops._blocks import CACHED_BYTES, Blocks
from msjax.ops._window import Window, total
from msjax.ops.conv.problem import Problem

# LLVM vectorises a reduction over the channels only if it can unroll the summed axis in full.
_MAX_RUN = 16
_MAX_UNROLLED_PRODUCTS = 72


def forward(x: Array, w: Array, problem: Problem) -> Array:
    weights = w.reshape(-1, w.shape[3])

    def region(window: Window, x: Array) -> Array:
        taps = window.taps(_per_filter(x, problem))
        return total(tap * weights[index] for index, tap in enumerate(taps))

    return problem.window.map(region, x)


def grad_input(dy: Array, w: Array, problem: Problem) -> Array:
    weights, copies = w.reshape(-1, w.shape[3]), problem.outputs

    def term(taps: np.ndarray, dy: Array) -> Array:
        picked = jnp.stack([weights[tap] for tap in taps.flat])
        return dy * picked.reshape(*taps.shape[:3], -1)

    if problem.window.stride == (1, 1) and copies == 1:
        return forward(dy, w[::-1, ::-1], problem.reversed())
    dx = problem.window.spread(term, dy)
    return total(dx[..., copy::copies] for copy in range(copies))


def grad_filter(dy: Array, x: Array, problem: Problem) -> Array:
    width = problem.window.columns.kernel

    def block(dy: Array, x: Array) -> Array:
        products = [tap * dy for tap in problem.window.taps(_per_filter(x, problem))]
        rows = (products[start : start + width] for start in range(0, len(products), width))
        return jnp.concatenate([_channel_sums(row) for row in rows])

    sample_bytes = 8 * math.prod(problem.window.size) * dy.shape[3]
    blocks = Blocks(problem.batch, sample_bytes, min(CACHED_BYTES, problem.workspace_limit))
    return blocks.sum(block, dy, x).reshape(problem.w_shape)


def _per_filter(x: Array, problem: Problem) -> Array:
    return x if problem.outputs == 1 else jnp.repeat(x, problem.outputs, axis=3)


def _channel_sums(arrays: list[Array]) -> Array:
    """Sum each array over all but its channels, in one pass that stores none of them."""
    batch, height, width, channels = arrays[0].shape
    longest = max(min(_MAX_RUN, _MAX_UNROLLED_PRODUCTS // len(arrays)), 4)
    run = -(-width // -(-width // longest))
    whole = width - width % run

    def sums(start: int, stop: int, run: int) -> Array:
        runs = [a[:, :, start:stop].reshape(batch, height, -1, run, channels) for a in arrays]
        zeros = [np.zeros((), arrays[0].dtype)] * len(runs)
        partial = lax.reduce(runs, zeros, lambda a, b: list(map(lax.add, a, b)), (3,))
        return jnp.stack([part.sum((0, 1, 2)) for part in partial])

    result = sums(0, whole, run)
    return result if whole == width else result + sums(whole, width, width - whole)
