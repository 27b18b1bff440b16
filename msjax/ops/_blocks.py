"""Runs a kernel over a few samples at a time, so that its workspace stays in the CPU's cache.

This also spares page faults: XLA allocates the workspace anew on every call, and the C library
maps fresh pages for a large one.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

CACHED_BYTES = 10 << 20
# The C library recycles allocations below 32 MiB.
MAX_WORKSPACE_BYTES = 28 << 20


class Blocks:
    """Equal blocks that cover a batch; the last may overlap the one before.

    Each block takes samples from every device's share, so a sharded batch stays where it is.
    """

    def __init__(self, batch: int, sample_bytes: int, budget: int) -> None:
        self.lanes = math.gcd(batch, jax.device_count())
        self.length = batch // self.lanes
        self.count = -(-self.length // max(budget // max(sample_bytes, 1), 1))
        self.size = -(-self.length // max(self.count, 1))

    def map(self, function: Callable[[Array], Array], x: Array) -> Array:
        """`function(x)`, for a function that treats each sample by itself."""
        if self.count <= 1:
            return function(x)
        sample = jax.eval_shape(function, self._take(x, 0)).shape[1:]

        def step(index: Array, result: Array) -> Array:
            block = function(self._take(x, index)).reshape(self.lanes, self.size, *sample)
            return lax.dynamic_update_slice_in_dim(result, block, self._start(index), 1)

        empty = jnp.zeros_like(x, shape=(self.lanes, self.length, *sample))
        return lax.fori_loop(0, self.count, step, empty).reshape(-1, *sample)

    def sum(self, function: Callable[[Array, Array], Array], a: Array, b: Array) -> Array:
        """`function(a, b)`, for a bilinear function that sums over the samples."""
        if self.count <= 1:
            return function(a, b)

        def block(index: Array | int) -> Array:
            operands = self._take(a, index), self._take(b, index)
            if self.length % self.size == 0:
                return function(*operands)
            fresh = self._start(index) + jnp.arange(self.size) >= index * self.size
            fresh = jnp.tile(fresh, self.lanes)[:, None, None, None]
            return function(*(jnp.where(fresh, operand, 0) for operand in operands))

        zeros = jnp.zeros_like(a, shape=jax.eval_shape(block, 0).shape)
        return lax.fori_loop(0, self.count, lambda index, result: result + block(index), zeros)

    def _start(self, index: Array | int) -> Array:
        return jnp.minimum(index * self.size, self.length - self.size).astype(jnp.uint32)

    def _take(self, x: Array, index: Array | int) -> Array:
        lanes = x.reshape(self.lanes, self.length, *x.shape[1:])
        block = lax.dynamic_slice_in_dim(lanes, self._start(index), self.size, 1)
        return block.reshape(-1, *x.shape[1:])
