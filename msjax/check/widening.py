"""Runs a forward as exactly as it allows, and measures how exact that is."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from msjax.check.differences import Function
from msjax.check.noise import rounding_of
from msjax.check.numpy_forward import NumpyForward
from msjax.check.problem import Arrays, Problem
from msjax.check.tolerance import magnitude


class Widened(NamedTuple):
    """`function(arrays)` is rounded by `epsilon`. Only intermediates have the `hidden` dtypes."""

    function: Function
    arrays: Arrays
    epsilon: float
    hidden: set[np.dtype]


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


def widest(problem: Problem, outputs: Arrays, rng: np.random.Generator) -> Widened:
    """On float64 arguments if they give the same `outputs`, and compiled if it can be traced."""
    flat, arrays = reference_of(problem), problem.arrays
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

    shown, hidden = {array.dtype for array in (*given, *forward(given))}, {}
    if isinstance(problem.function, NumpyForward):
        hidden = problem.function.half_dtypes(*problem.arguments(given))
    felt = shown.union(dtype for dtype, matters in hidden.items() if matters)
    epsilon = max(float(jnp.finfo(dtype).eps) for dtype in felt)
    if epsilon < (single := float(np.finfo(np.float32).eps)):
        epsilon = min(rounding_of(forward, given, rng), single)
    return Widened(forward, given, epsilon, hidden.keys() - shown)


def _is_near(got: np.ndarray, want: np.ndarray) -> bool:
    """C code that reads float64 buffers as float32 gives no error, only other numbers."""
    share = float(jnp.finfo(want.dtype).eps) ** 0.25
    got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
    slack = share * magnitude(want).max(initial=0)
    return got.shape == want.shape and np.allclose(got, want, 0, slack, equal_nan=True)
