"""One group's 3x3 convolution at stride 1 by Winograd's minimal filtering, F(m x m, 3 x 3).

Tiles of the input and the filter are evaluated at a few points, multiplied there (a batch of
matrix products over the channels), and interpolated back. It needs 4 times fewer
multiplications than the direct sum for m = 4, and 2.25 times fewer for m = 2.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from msjax.ops._blocks import Blocks
from msjax.ops._window import Window, pad_spatial, total
from msjax.ops.conv import xla
from msjax.ops.conv.problem import Problem

# Exact in binary, and well spread: they round far less than the customary 0, +-1, +-2.
_POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}

_Pass = Callable[..., Array]


@dataclass(frozen=True)
class Winograd:
    tile: int

    def counts(self, window: Window) -> tuple[int, int]:
        """How many tiles cover the output, down and across."""
        return -(-window.rows.out // self.tile), -(-window.columns.out // self.tile)

    def filter_bytes(self, problem: Problem) -> int:
        return 4 * (self.tile + 2) ** 2 * problem.inputs * problem.outputs

    def blocks(self, problem: Problem) -> Blocks:
        """As large as memory allows: XLA runs small batched products on one thread."""
        points = (self.tile + 2) ** 2 * math.prod(self.counts(problem.window))
        sample_bytes = 12 * points * max(problem.inputs, problem.outputs)
        budget = problem.workspace_limit - self.filter_bytes(problem)
        return Blocks(problem.batch, sample_bytes, budget)

    def forward(self, x: Array, w: Array, problem: Problem) -> Array:
        return _if_tame(self._forward, xla.forward, x, w, problem)

    def grad_input(self, dy: Array, w: Array, problem: Problem) -> Array:
        return _if_tame(partial(self._forward, transposed=True), xla.grad_input, dy, w, problem)

    def grad_filter(self, dy: Array, x: Array, problem: Problem) -> Array:
        return _if_tame(self._grad_filter, partial(xla.grad_filter, canonical=True), dy, x, problem)

    def _forward(self, x: Array, w: Array, problem: Problem, transposed: bool = False) -> Array:
        of_input, of_filter, of_output = _transforms(self.tile)
        product = "pti,pio->pto"
        if transposed:
            problem, of_filter, product = problem.reversed(), of_filter[:, ::-1], "pto,pio->pti"
        window, tile = problem.window, self.tile
        down, across = self.counts(window)
        # XLA runs a batch of small products on one thread, but two batches side by side.
        halves = np.array_split(range(len(of_input)), 2)
        filters = [_mix(of_filter[half], w.reshape(9, *w.shape[2:])) for half in halves]

        def block(x: Array) -> Array:
            inputs = self._input_tiles(x, window)
            tiles = total(
                _mix(of_output[half].T, jnp.einsum(product, _mix(of_input[half], inputs), part))
                for half, part in zip(halves, filters, strict=True)
            )
            y = tiles.reshape(tile, tile, len(x), down, across, -1).transpose(2, 3, 0, 4, 1, 5)
            y = y.reshape(len(x), down * tile, across * tile, -1)
            return y[:, : window.rows.out, : window.columns.out]

        return self.blocks(problem).map(block, x)

    def _grad_filter(self, dy: Array, x: Array, problem: Problem) -> Array:
        of_input, of_filter, of_output = _transforms(self.tile)

        def block(dy: Array, x: Array) -> Array:
            inputs = _mix(of_input, self._input_tiles(x, problem.window))
            outputs = _mix(of_output, self._output_tiles(dy, problem.window))
            return _mix(of_filter.T, jnp.einsum("pti,pto->pio", inputs, outputs))

        dw = self.blocks(problem).sum(block, dy, x)
        return dw.reshape(3, 3, problem.inputs, problem.outputs)

    def _input_tiles(self, x: Array, window: Window) -> Array:
        """Overlapping tiles, as `[position in the tile, tile, channel]`."""
        side = self.tile + 2
        tiling = Window(
            *(
                axis._replace(kernel=side, stride=self.tile, out=count)
                for axis, count in zip(window, self.counts(window), strict=True)
            )
        )
        padded = tiling.pad(x)
        wide = jnp.stack([padded[:, :, tiling.columns.tap(j)] for j in range(side)])
        tiles = jnp.stack([wide[:, :, tiling.rows.tap(i)] for i in range(side)])
        return tiles.reshape(side * side, -1, x.shape[3])

    def _output_tiles(self, dy: Array, window: Window) -> Array:
        tile, (down, across) = self.tile, self.counts(window)
        padded = pad_spatial(dy, [(0, -axis.out % tile) for axis in window])
        tiles = padded.reshape(len(dy), down, tile, across, tile, -1).transpose(2, 4, 0, 1, 3, 5)
        return tiles.reshape(tile * tile, -1, dy.shape[3])


@cache
def _transforms(tile: int) -> tuple[np.ndarray, ...]:
    """The Toom-Cook matrices that take input tiles, filters and output tiles to the points."""
    points = np.array(_POINTS[tile], float)

    def evaluate(terms: int) -> np.ndarray:
        at_infinity = np.eye(terms)[-1]
        return np.vstack([np.vander(points, terms, increasing=True), at_infinity])

    matrices = np.linalg.inv(evaluate(tile + 2)).T, evaluate(3), evaluate(tile)
    return tuple(np.kron(matrix, matrix) for matrix in matrices)


def _mix(matrix: np.ndarray, planes: Array) -> Array:
    mixed = matrix.astype(planes.dtype) @ planes.reshape(len(planes), -1)
    return mixed.reshape(len(matrix), *planes.shape[1:])


def _if_tame(tiled: _Pass, direct: _Pass, a: Array, b: Array, problem: Problem) -> Array:
    """A NaN, an infinity or an overflow would spoil its whole tile, so those go the direct way.

    As one conditional, a pass also frees its workspace before the next pass starts.
    """
    tame = jnp.isfinite((a * a).sum() + (b * b).sum())
    return lax.cond(tame, partial(tiled, problem=problem), partial(direct, problem=problem), a, b)
