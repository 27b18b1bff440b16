"""One group's convolution as matrix products, which are XLA's fast path on a CPU."""

import itertools
import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from msjax.ops._blocks import CACHED_BYTES, Blocks
from msjax.ops._fusion import apart
from msjax.ops._window import Axis, Window, total
from msjax.ops.conv.problem import Problem


def fits(problem: Problem, copies: int = 2) -> bool:
    """Whether all the patches fit the memory limit, or else blocks large enough to be fast."""
    blocks = _blocks(problem, copies)
    block_bytes = blocks.size * copies * _patch_bytes(problem)
    return block_bytes <= problem.workspace_limit and (blocks.count == 1 or block_bytes > 1 << 20)


def _blocks(problem: Problem, copies: int = 2) -> Blocks:
    """Blocks that hold `copies` of the patches: joining them from slices takes a second one."""
    filter_bytes = 4 * math.prod(problem.w_shape)
    # Every block passes over the whole filter, so a large filter wants large blocks.
    budget = min(max(CACHED_BYTES, 2 * filter_bytes), problem.workspace_limit)
    return Blocks(problem.batch, copies * _patch_bytes(problem), budget)


def _patch_bytes(problem: Problem) -> int:
    """The size of one sample's patches, unless they are the sample itself."""
    window = problem.window
    if window.tap_count == 1 and window.out == window.size:
        return 0
    return 4 * math.prod(window.out) * window.tap_count * problem.inputs * problem.groups


def forward(x: Array, w: Array, problem: Problem) -> Array:
    matrix = w.reshape(-1, problem.outputs)

    def block(x: Array) -> Array:
        y = jnp.dot(_patches(x, problem.window), matrix, precision=problem.precision)
        return y.reshape(len(x), *problem.window.out, problem.outputs)

    return _blocks(problem).map(block, x)


def grad_input(dy: Array, w: Array, problem: Problem) -> Array:
    window, matrix = problem.window, w.reshape(-1, problem.outputs)
    zero = np.zeros((), dy.dtype)
    placements = list(itertools.product(_placements(window.rows), _placements(window.columns)))

    def overlaid(patches: Array) -> Array:
        patches = patches.transpose(0, 1, 3, 2, 4, 5)
        return window.merge_cells(
            total(
                lax.pad(patches, zero, [(0, 0, 0), *rows, *columns, (0, 0, 0)])
                for rows, columns in placements
            )
        )

    def block(dy: Array) -> Array:
        patches = jnp.dot(dy.reshape(-1, problem.outputs), matrix.T, precision=problem.precision)
        patches = patches.reshape(*dy.shape[:3], *window.kernel, problem.inputs)
        # If another convolution takes its patches from the sum, XLA would store every term.
        return apart(overlaid, patches) if len(placements) > 1 else overlaid(patches)

    return _blocks(problem, copies=1).map(block, dy)


def grad_filter(dy: Array, x: Array, problem: Problem) -> Array:
    window = problem.window

    def outer(patches: Array, dy: Array) -> Array:
        left, right = (array.reshape(-1, array.shape[-1]) for array in (patches, dy))
        # The narrower operand is faster on the left. The barrier keeps XLA from swapping them.
        swaps = left.shape[1] > right.shape[1]
        left, right = (right, left) if swaps else (left, right)
        dw = lax.optimization_barrier(jnp.dot(left.T, right, precision=problem.precision))
        return dw.T if swaps else dw

    def by_tap(dy: Array, x: Array) -> Array:
        padded, span = window.pad(x), [(axis.out - 1) * axis.stride + 1 for axis in window]

        def one(corner: Array) -> Array:
            start = jnp.pad(corner, 1)
            tap = lax.dynamic_slice(padded, start, (len(x), *span, problem.inputs))
            return outer(tap[:, :: window.rows.stride, :: window.columns.stride], dy)

        corners = np.array(list(np.ndindex(window.kernel))) * window.dilation
        return lax.map(one, corners.astype(np.uint32))

    if fits(problem):
        dw = _blocks(problem).sum(lambda dy, x: outer(_patches(x, window), dy), dy, x)
    else:
        sample_bytes = 8 * math.prod(problem.x_shape[1:])
        dw = Blocks(problem.batch, sample_bytes, problem.workspace_limit).sum(by_tap, dy, x)
    return dw.reshape(*window.kernel, problem.inputs, problem.outputs)


def _patches(x: Array, window: Window) -> Array:
    """One row for each window. Joining columns, then rows, copies longer runs than taps would."""
    padded, (rows, columns) = window.pad(x), window
    wide = jnp.concatenate([padded[:, :, columns.tap(j)] for j in range(columns.kernel)], -1)
    patches = jnp.concatenate([wide[:, rows.tap(i)] for i in range(rows.kernel)], -1)
    return patches.reshape(-1, patches.shape[-1])


def _placements(axis: Axis) -> list[list[tuple[int, int, int]]]:
    """For each shift, the `lax.pad` that turns the axes (output, tap) into (cell, position)."""
    placements = []
    for shift in axis.shifts():
        first = -axis.before - shift * axis.stride
        taps = first, axis.stride - first - axis.extent, axis.dilation - 1
        placements.append([(shift, axis.cells - axis.out - shift, 0), taps])
    return placements
