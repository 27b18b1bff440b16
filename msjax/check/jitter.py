"""Shakes the terms of every sum in a traced function, as rounding would.

A gradient can be a small difference of large intermediates: that of a bias before batch norm, or
of a peaked softmax. The arguments and the result do not show how large those are, but this does.
The branches of a `cond` are left alone.
"""

import itertools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

_SUMS = {
    "add",
    "add_any",
    "conv_general_dilated",
    "cumsum",
    "dot_general",
    "reduce_sum",
    "reduce_window_sum",
    "scatter-add",
    "sub",
}


class Jitter:
    """Changes each term by a random share of up to `amplitude`, for one trace.

    A running sum of n terms rounds about `growth * sqrt(n)` times as much as its terms do.
    """

    def __init__(self, amplitude: Array, growth: Array, seed: Array) -> None:
        self._amplitude, self._growth, self._seed = amplitude, growth, seed
        self._salts = itertools.count(1)

    def __call__(self, equation: Any, operand: Any) -> Any:
        if equation.primitive.name not in _SUMS or jnp.result_type(operand).kind != "f":
            return operand
        terms = 1
        if equation.primitive.name == "reduce_sum":
            terms = math.prod(jnp.shape(operand)[axis] for axis in equation.params["axes"])
        amplitude = self._amplitude * jnp.maximum(self._growth * math.sqrt(terms), 1)
        return operand * (1 + amplitude * self._noise(jnp.shape(operand)))

    def _noise(self, shape: tuple[int, ...]) -> Array:
        """Uniform in -1 to 1, from a hash that compiles far faster than `jax.random`."""
        bits = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)
        for salt in self._seed, np.uint32(next(self._salts) << 12), np.uint32(0):
            bits = (bits ^ (bits >> 15) ^ salt) * np.uint32(0x9E3779B1)
        return bits / 2.0**31 - 1
