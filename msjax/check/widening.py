"""Runs a forward as exactly as it allows, and measures how exact that is."""

from collections.abc import Callable, Container, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from msjax.check.differences import Function, scales
from msjax.check.numpy_forward import NumpyForward
from msjax.check.problem import Arrays, Problem
from msjax.check.tolerance import magnitude, typical

_LONG, _SHORT, _POINTS = 2.0**-20, 2.0**-32, 9


class Widened(NamedTuple):
    """`function(arrays)` is rounded by `epsilon`."""

    function: Function
    arrays: Arrays
    epsilon: float


def reference_of(problem: Problem) -> Callable[..., Any]:
    """From NumPy arrays to the outputs. Converting them costs more than a small forward."""
    flat = problem.flat(problem.function)
    if isinstance(problem.function, NumpyForward):
        return flat
    return lambda *arrays: flat(*map(jnp.asarray, arrays))


def run(flat: Callable[..., Any], arrays: Arrays) -> Arrays:
    """The outputs for these very dtypes."""
    with jax.enable_x64(any(array.dtype == "float64" for array in arrays)):
        return list(map(np.asarray, flat(*arrays)))


def widest(
    flat: Callable[..., Any], arrays: Arrays, outputs: Arrays, rng: np.random.Generator
) -> Widened:
    """On float64 arguments if they give the same `outputs`, and compiled if it can be traced."""
    compiled = jax.jit(flat)
    wide = [np.array(array, np.float64) for array in arrays]
    for function, given in (compiled, wide), (flat, wide), (compiled, arrays):
        with suppress(Exception):  # it has worked as it was given, and may refuse anything else
            if all(map(_is_near, run(function, given), outputs, strict=True)):
                break
    else:
        function, given = flat, arrays

    def forward(arrays: Arrays) -> Arrays:
        try:
            return run(function, arrays)
        except Exception:  # it works at `given`, so a step has left its domain
            return [np.full(output.shape, np.nan) for output in outputs]

    epsilon = max(float(jnp.finfo(array.dtype).eps) for array in (*given, *forward(given)))
    if epsilon < (single := float(np.finfo(np.float32).eps)):
        epsilon = min(_noise(forward, given, rng), single)
    return Widened(forward, given, epsilon)


def _is_near(got: np.ndarray, want: np.ndarray) -> bool:
    """C code that reads float64 buffers as float32 gives no error, only other numbers."""
    share = float(jnp.finfo(want.dtype).eps) ** 0.25
    got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
    slack = share * magnitude(want).max(initial=0)
    return got.shape == want.shape and np.allclose(got, want, 0, slack, equal_nan=True)


def _noise(function: Function, arrays: Arrays, rng: np.random.Generator) -> float:
    """The outputs' relative rounding, since float64 results may come from float32 arithmetic.

    Over a step that float32 just resolves, fourth differences hold only rounding and kinks.
    A far shorter step avoids the kinks, and counts if the outputs still follow each argument.
    """
    directions = [scales(a) * rng.uniform(0.5, 1.5, a.shape) for a in arrays]
    every = range(len(arrays))

    def line(offsets: Iterable[float], leaves: Container[int] = every) -> Arrays:
        """Each output, stacked over points at which `leaves` have moved by the offsets."""
        points = (
            [np.asarray(arrays[i] + (_LONG + t * (i in leaves)) * directions[i]) for i in every]
            for t in offsets
        )
        return list(map(np.stack, zip(*map(function, points), strict=True)))

    def follows(leaf: int) -> bool:
        for start, near, far in line([0, _SHORT, _LONG], [leaf]):
            predicted = start + (near - start) * _LONG / _SHORT
            slack = 0.01 * abs(far - start) + 4 * short * abs(start) * _LONG / _SHORT
            if np.linalg.norm(far - predicted) > np.linalg.norm(slack):
                return False
        return True

    long, short = (_roughness(line(step * np.arange(_POINTS))) for step in (_LONG, _SHORT))
    # Rounding falls only with the root of the step, until nothing moves at all.
    return short if short < long / 1000 and all(map(follows, every)) else long


def _roughness(lines: Arrays) -> float:
    noises = [float(np.finfo(np.float64).eps)]
    for values in lines:
        if size := typical(magnitude(values)):
            if (np.float32(values) == values).all() and (values % 1).any():
                return np.inf
            # A quantile, since a few elements may cross a kink.
            noises.append(np.quantile(magnitude(np.diff(values, 4, 0)), 0.8) / size)
    return float(max(noises))
