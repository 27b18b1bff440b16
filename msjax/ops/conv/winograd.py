"""Convolution at stride 1 by Winograd's minimal filtering.

Tiles of the input and the filter are evaluated at a grid of points, multiplied there (a batch of
matrix products over the channels), and interpolated back. For a 3x3 filter, output tiles of 4x4
need 4 times fewer multiplications than the direct sum, and tiles of 2x2 need 2.25 times fewer.

A transform is one fused loop along the columns and one along the rows. Each row of points has a
product of its own: XLA may run a batch of small products on one thread, but those side by side.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial

import jax.numpy as jnp
import numpy as np
from jax import Array

from msjax.ops._blocks import Blocks
from msjax.ops._fusion import apart
from msjax.ops._window import Window, total
from msjax.ops.conv import xla
from msjax.ops.conv.problem import Problem

# Exact in binary, and well spread: they round far less than the customary 0, +-1, +-2.
# With the point at infinity, by their number.
_POINTS = {4: (0, 1, -1), 6: (0, 0.625, -0.625, 1.5, -1.5)}


@dataclass(frozen=True)
class Winograd:
    """`tile` is the side of an output tile."""

    tile: int

    def side(self, window: Window) -> int:
        """The side of an input tile, and of the grid of points."""
        return self.tile + window.rows.kernel - 1

    def applies(self, window: Window) -> bool:
        is_square = window.rows.kernel == window.columns.kernel >= 3
        is_dense = window.stride == window.dilation == (1, 1)
        return is_square and is_dense and self.side(window) in _POINTS

    def counts(self, window: Window) -> tuple[int, int]:
        """How many tiles cover the output, down and across."""
        return -(-window.rows.out // self.tile), -(-window.columns.out // self.tile)

    def fits(self, problem: Problem) -> bool:
        """Whether the filter at its points, and one sample at its own, fit the memory limit."""
        needed = self._filter_bytes(problem)
        leaves_room = needed <= 0.7 * problem.workspace_limit
        return leaves_room and needed + self._sample_bytes(problem) <= problem.memory_limit

    def _filter_bytes(self, problem: Problem) -> int:
        return 4 * self.side(problem.window) ** 2 * math.prod(problem.w_shape[2:])

    def _sample_bytes(self, problem: Problem) -> int:
        points = self.side(problem.window) ** 2 * math.prod(self.counts(problem.window))
        return 6 * points * problem.groups * (problem.inputs + problem.outputs)

    def _blocks(self, problem: Problem) -> Blocks:
        budget = problem.workspace_limit - self._filter_bytes(problem)
        return Blocks(problem.batch, self._sample_bytes(problem), budget)

    def grad_input(self, dy: Array, w: Array, problem: Problem) -> Array:
        return self.forward(dy, xla.adjoint_filter(w, problem.groups), problem.reversed())

    def forward(self, x: Array, w: Array, problem: Problem) -> Array:
        window, groups = problem.window, problem.groups
        of_input, of_filter, of_output = _transforms(self.tile, window.rows.kernel)
        taps = jnp.moveaxis(w.reshape(window.tap_count, problem.inputs, groups, -1), 2, 1)
        filters = [_transform(np.kron(row, of_filter), taps, problem) for row in of_filter]
        product = partial(jnp.matmul, precision=problem.precision)

        def block(x: Array) -> Array:
            tiles = len(x), *self.counts(window)
            rows = map(
                product, _evaluate(of_input, x, self._tiling(window), groups), filters, strict=True
            )
            planes = [jnp.moveaxis(row, 1, 2).reshape(len(row), *tiles, -1) for row in rows]
            strips = apart(lambda *planes: _combine(of_output.T, planes, 3), *planes)
            y = _combine(of_output.T, list(strips), 4)
            y = y.reshape(len(x), *(count * self.tile for count in tiles[1:]), -1)
            return y[:, : window.rows.out, : window.columns.out]

        return self._blocks(problem).map(block, x)

    def grad_filter(self, dy: Array, x: Array, problem: Problem) -> Array:
        window, groups, tile = problem.window, problem.groups, self.tile
        of_input, of_filter, of_output = _transforms(tile, window.rows.kernel)
        output_tiling = Window.over(window.out, tile, tile, [(0, -a.out % tile) for a in window])
        product = partial(jnp.einsum, "pgti,pgto->pgio", precision=problem.precision)

        def block(dy: Array, x: Array) -> Array:
            inputs = _evaluate(of_input, x, self._tiling(window), groups)
            outputs = _evaluate(of_output, dy, output_tiling, groups)
            rows = map(product, inputs, outputs, strict=True)
            strips = [_transform(of_filter.T, row, problem) for row in rows]
            return _combine(of_filter.T, strips, 0)

        return jnp.moveaxis(self._blocks(problem).sum(block, dy, x), 2, 3).reshape(problem.w_shape)

    def _tiling(self, window: Window) -> Window:
        """The window whose positions are the overlapping input tiles."""
        return Window(
            *(
                axis._replace(kernel=self.side(window), stride=self.tile, out=count)
                for axis, count in zip(window, self.counts(window), strict=True)
            )
        )


@cache
def _transforms(tile: int, kernel: int) -> tuple[np.ndarray, ...]:
    """The Toom-Cook matrices that take one axis of an input, a filter and an output to points."""
    side = tile + kernel - 1

    def evaluate(terms: int) -> np.ndarray:
        at_infinity = np.eye(terms)[-1]
        return np.vstack([np.vander(_POINTS[side], terms, increasing=True), at_infinity])

    # Rounding makes exact the zeros that inversion leaves near 1e-16.
    return np.linalg.inv(evaluate(side)).T.round(15), evaluate(kernel), evaluate(tile)


def _transform(matrix: np.ndarray, array: Array, problem: Problem) -> Array:
    return jnp.tensordot(matrix.astype(array.dtype), array, 1, precision=problem.precision)


def _evaluate(matrix: np.ndarray, x: Array, tiling: Window, groups: int) -> list[Array]:
    """The tiles of x at each row of points, as `[point, group, tile, channel]`."""
    rows, columns = tiling

    def across(padded: Array) -> Array:
        return _combine(matrix, [padded[:, :, columns.tap(j)] for j in range(columns.kernel)], 1)

    strips = jnp.moveaxis(apart(across, tiling.pad(x)), 1, 0)
    planes = [strips[:, :, rows.tap(i)] for i in range(rows.kernel)]
    shape = len(matrix), -1, groups, x.shape[3] // groups
    return [jnp.moveaxis(_combine(row[None], planes, 0).reshape(shape), 2, 1) for row in matrix]


def _combine(matrix: np.ndarray, planes: Sequence[Array], axis: int) -> Array:
    """The matrix times the planes, with its rows along a new `axis`."""
    return total(
        column.astype(plane.dtype).reshape(-1, *[1] * (plane.ndim - axis))
        * jnp.expand_dims(plane, axis)
        for column, plane in zip(matrix.T, planes, strict=True)
        if column.any()
    )
