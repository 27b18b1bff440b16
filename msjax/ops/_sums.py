"""Several sums over all axes but the channels, in one pass over memory."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

# LLVM vectorises a reduction over the channels only if it can unroll the summed axis in full.
_MAX_RUN = 16
_MAX_UNROLLED_TERMS = 72


def channel_sums(arrays: Sequence[Array]) -> Array:
    """`[len(arrays), C]` from arrays `[..., W, C]`, none of which is stored on the way."""
    *leading, width, channels = arrays[0].shape
    longest = max(min(_MAX_RUN, _MAX_UNROLLED_TERMS // len(arrays)), 4)
    divisors = [run for run in range(longest, longest // 3, -1) if width % run == 0]
    run = divisors[0] if divisors else -(-width // -(-width // longest))
    whole = width - width % run

    def sums(start: int, stop: int, run: int) -> Array:
        runs = [a[..., start:stop, :].reshape(*leading, -1, run, channels) for a in arrays]
        zeros = [np.zeros((), arrays[0].dtype)] * len(runs)
        axis = len(leading) + 1
        partial = lax.reduce(
            runs, zeros, lambda a, b: list(map(lax.add, a, b, strict=True)), (axis,)
        )
        return jnp.stack([part.sum(tuple(range(axis))) for part in partial])

    result = sums(0, whole, run)
    return result if whole == width else result + sums(whole, width, width - whole)
