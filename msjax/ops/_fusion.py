"""Keeps XLA from fusing a kernel into the ops around it, where that is slower."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax


def apart(function: Callable[..., Any], *arrays: Array) -> Any:
    """`function(*arrays)`, with its result stored once.

    XLA's CPU backend takes a chain of cheap ops for cheap, and repeats it in every consumer,
    unvectorised if that one transposes. An optimization barrier does not stop this on all
    versions, but a conditional that it cannot decide does.
    """

    def unreachable(*arrays: Array) -> Any:
        shapes = jax.eval_shape(function, *arrays)
        return jax.tree.map(lambda s: jnp.zeros_like(arrays[0], s.dtype, s.shape), shapes)

    function = jax.jit(function)  # traced once for both branches
    return lax.cond(lax.optimization_barrier(True), function, unreachable, *arrays)


def settled[T](sums: T) -> T:
    """The same sums, finished before anything reads them.

    XLA's CPU backend fuses a sum with its readers, and then stores each broadcast in full.
    """
    return lax.platform_dependent(sums, cpu=lax.optimization_barrier, default=lambda same: same)
