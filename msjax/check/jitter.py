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
from jax.extend.core import Literal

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
        self._sizes: dict[Any, Array] = {}  # of the operands of each difference
        self._gains: dict[Any, Array] = {}  # of each exponential, whose error is its argument's

    def __call__(self, equation: Any, operands: list[Any]) -> list[Any]:
        """The operands as this equation is to see them."""
        name = equation.primitive.name
        if name == "sub":
            self._sizes[equation.outvars[0]] = jnp.maximum(*map(jnp.abs, operands))
        elif name == "exp" and (size := _lookup(self._sizes, equation.invars[0])) is not None:
            # A kernel may compute it anew for each use, as flash attention does.
            self._gains[equation.outvars[0]] = jnp.where(jnp.isfinite(size), size, 0)
        pairs = zip(equation.invars, operands, strict=True)
        return [self._shaken(equation, atom, operand) for atom, operand in pairs]

    def _shaken(self, equation: Any, atom: Any, operand: Any) -> Any:
        gain, name = _lookup(self._gains, atom), equation.primitive.name
        if name in _SUMS and jnp.result_type(operand).kind == "f":
            axes = equation.params["axes"] if name == "reduce_sum" else ()
            terms = math.prod(jnp.shape(operand)[axis] for axis in axes)
            own = jnp.maximum(self._growth * math.sqrt(terms), 1)
            gain = own if gain is None else own + gain
        if gain is None:
            return operand
        return operand * (1 + self._amplitude * gain * self._noise(jnp.shape(operand)))

    def _noise(self, shape: tuple[int, ...]) -> Array:
        """Uniform in -1 to 1, from a hash that compiles far faster than `jax.random`."""
        bits = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)
        for salt in self._seed, np.uint32(next(self._salts) << 12), np.uint32(0):
            bits = (bits ^ (bits >> 15) ^ salt) * np.uint32(0x9E3779B1)
        return bits / 2.0**31 - 1


def _lookup(table: dict[Any, Array], atom: Any) -> Array | None:
    return None if isinstance(atom, Literal) else table.get(atom)
