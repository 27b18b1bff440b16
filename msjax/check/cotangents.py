"""The random cotangents that a gradient is checked under."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from msjax.check.problem import Arrays

_MAX_SINGLE_OUTPUTS = 8


def random_cotangents(outputs: Sequence[Any], count: int, seed: int) -> Iterator[Arrays]:
    """`count` cotangents for all outputs at once, then one for each output alone.

    Signs and sizes vary, but no entry is near zero, where it would hide an error. Nor is a
    loss's cotangent near one, where it could be forgotten.
    """
    rng = np.random.default_rng([seed, 0x6D73])  # not the stream that the user drew arguments from

    def draw() -> Arrays:
        return [np.asarray(_spaced(rng.uniform(-1, 1, o.shape)), o.dtype) for o in outputs]

    for _ in range(count):
        yield draw()
    if len(outputs) > 1:
        for alone in rng.permutation(len(outputs))[:_MAX_SINGLE_OUTPUTS]:
            yield [c if i == alone else np.zeros_like(c) for i, c in enumerate(draw())]


def _spaced(uniform: np.ndarray) -> np.ndarray:
    return uniform + np.copysign(1.5 if uniform.size == 1 else 0.5, uniform)
