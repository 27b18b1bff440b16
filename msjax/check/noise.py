"""Measures how coarsely a forward rounds inside, whatever the dtype of its results."""

from collections.abc import Container, Iterable
from functools import lru_cache

import numpy as np

from msjax.check.differences import Function, scales
from msjax.check.problem import Arrays
from msjax.check.tolerance import magnitude, typical

_LONG, _SHORT, _POINTS = 2.0**-20, 2.0**-32, 9
_SEARCHED, _FINEST = 2.0**-14, 2.0**-52


def rounding_of(function: Function, arrays: Arrays, rng: np.random.Generator) -> float:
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
    if (jump := _largest_jump(function, arrays, directions)) > 1000 * short:
        return max(long, jump)
    # Rounding falls only with the root of the step, until nothing moves at all.
    return short if short < long / 1000 and all(map(follows, every)) else long


def _largest_jump(function: Function, arrays: Arrays, directions: Arrays) -> float:
    """A float32 statistic, such as a norm, moves in rare jumps that the lines above can miss.

    Halving an interval around its second difference takes a kink's away, and leaves a jump's.
    """
    pairs = list(zip(arrays, directions, strict=True))

    @lru_cache(8)
    def at(offset: float) -> Arrays:
        # Outwards and upwards, so that both a norm and a mean change.
        return function([np.asarray(a + offset * np.where(a < 0, -d / 2, d)) for a, d in pairs])

    sizes = [size + (typical(size) or np.inf) for size in map(magnitude, at(_LONG))]

    def bend(start: float) -> float:
        ends = zip(at(start), at(start + width / 2), at(start + width), sizes, strict=True)
        return max((magnitude(a - 2 * b + c) / size).max(initial=0) for a, b, c, size in ends)

    start, width = _LONG, _SEARCHED
    while width > _FINEST:
        width /= 2
        start = max(start, start + width / 2, start + width, key=bend)
    return float(bend(start))


def _roughness(lines: Arrays) -> float:
    noises = [float(np.finfo(np.float64).eps)]
    for values in lines:
        if size := typical(magnitude(values)):
            if (np.float32(values) == values).all() and (values % 1).any():
                return np.inf
            # A quantile, since a few elements may cross a kink.
            noises.append(np.quantile(magnitude(np.diff(values, 4, 0)), 0.8) / size)
    return float(max(noises))
