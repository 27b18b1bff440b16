"""One group's convolution of very few channels, with neighbouring pixels merged into channels.

A run of pixels becomes one wide pixel, and the filter a banded matrix two of those across. That
multiplies some zeros, but it fills the vectors, and the products' patches copy in long runs.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from msjax.ops._window import Axis, Window, pad_spatial
from msjax.ops.conv import products
from msjax.ops.conv.problem import Problem


def merged(problem: Problem) -> Problem:
    """The convolution of the wide pixels."""
    rows, columns = problem.window
    run = _run(columns)
    out = -(-columns.out // run)
    return problem._replace(
        window=Window(rows, Axis(out + 1, 2, 1, 1, 0, 0, out)),
        inputs=run * columns.stride * problem.inputs,
        outputs=run * problem.outputs,
    )


def forward(x: Array, w: Array, problem: Problem) -> Array:
    y = products.forward(_merge_x(x, problem), _banded(w, problem), merged(problem))
    return y.reshape(*y.shape[:2], -1, problem.outputs)[:, :, : problem.window.columns.out]


def grad_input(dy: Array, w: Array, problem: Problem) -> Array:
    dx = products.grad_input(_merge_y(dy, problem), _banded(w, problem), merged(problem))
    before, after = _x_edges(problem)
    return pad_spatial(dx.reshape(*dx.shape[:2], -1, problem.inputs), [(0, 0), (-before, -after)])


def grad_filter(dy: Array, x: Array, problem: Problem) -> Array:
    band = _band(problem.window.columns)
    wide = products.grad_filter(_merge_y(dy, problem), _merge_x(x, problem), merged(problem))
    wide = wide.reshape(len(wide), -1, problem.inputs, band.shape[1], problem.outputs)
    return jnp.einsum("pjt,hpijo->htio", band.astype(x.dtype), wide, precision=problem.precision)


def _run(columns: Axis) -> int:
    """How many outputs make a wide one: the fewest whose windows fit in two wide inputs."""
    return max(-(-columns.extent // columns.stride) - 1, 1)


def _band(columns: Axis) -> np.ndarray:
    """Whether pixel p of two wide inputs reaches output j of a run by tap t, as `[p, j, t]`."""
    run = _run(columns)
    pixels = np.arange(2 * run * columns.stride)[:, None, None]
    return pixels == columns._replace(before=0, out=run).positions()


def _banded(w: Array, problem: Problem) -> Array:
    band = _band(problem.window.columns).astype(w.dtype)
    banded = jnp.einsum("pjt,htio->hpijo", band, w, precision=problem.precision)
    return banded.reshape(*merged(problem).w_shape[:3], -1)


def _x_edges(problem: Problem) -> tuple[int, int]:
    columns = problem.window.columns
    width = merged(problem).window.columns.size * _run(columns) * columns.stride
    return columns.before, width - columns.before - columns.size


def _merge_x(x: Array, problem: Problem) -> Array:
    padded = pad_spatial(x, [(0, 0), _x_edges(problem)])
    return padded.reshape(*x.shape[:2], -1, merged(problem).inputs)


def _merge_y(dy: Array, problem: Problem) -> Array:
    columns = problem.window.columns
    padded = pad_spatial(dy, [(0, 0), (0, -columns.out % _run(columns))])
    return padded.reshape(*dy.shape[:2], -1, merged(problem).outputs)
