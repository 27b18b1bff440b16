"""Slopes by finite differences, each with its uncertainty."""

from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from msjax.check.problem import Arrays
from msjax.check.tolerance import length, magnitude, typical

type Function = Callable[[Arrays], Arrays]

_SMALL = 0.01
_RETREATS = 1, 2**-6, 2**-12


class Slope(NamedTuple):
    """`value` is a sum over the outputs, and `size` the length of its terms.

    `doubt` bounds the value's error.
    """

    value: float
    size: float
    doubt: float

    def over(self, step: float) -> Slope:
        return Slope(*(field / step for field in self))


def scales(array: np.ndarray) -> np.ndarray:
    """For each element, the size that a step should be small beside."""
    sizes = magnitude(array)
    if sizes.size and 0 < (spread := sizes.std()) < sizes.min() / 16:  # far from zero
        return np.maximum(spread, sizes / 256)
    return np.maximum(sizes, min(typical(sizes) or 1, 1))


class Differences:
    """Of `function`, weighted by the cotangents, along one argument. It rounds by `epsilon`."""

    def __init__(
        self,
        function: Function,
        arrays: Arrays,
        cotangents: Arrays,
        leaf: int,
        epsilon: float = 2.0**-52,
        stretch: float = 1,
    ) -> None:
        self._function, self._arrays, self.cotangents = function, arrays, cotangents
        self._leaf, self._epsilon = leaf, epsilon
        self.origin = np.asarray(arrays[leaf], np.float64)
        self.steps = stretch * 2.0 ** np.round(np.log2(epsilon ** (1 / 3) * scales(self.origin)))
        self._here, self._weights = _joined(function(arrays)), np.float64(_joined(cotangents))
        self._largest = magnitude(self._here * self._weights).max(initial=0)

    def at(self, index: Any, stretch: float = 1) -> Slope:
        """One element of the gradient, by that multiple of the usual step."""
        return self._surest(index, stretch)[0]

    def terms(self, index: Any) -> np.ndarray:
        """What each element of the outputs adds to `at(index)`."""
        step, terms = self._surest(index, 1)[1], np.zeros(self._here.size)
        changed, values = self._around(index, step)
        terms[changed] = _central(*values) / step
        return terms

    def _surest(self, index: Any, stretch: float) -> tuple[Slope, float]:
        """The slope, and the step that gave it."""

        def by(step: float) -> tuple[Slope, float]:
            slope, share = self._retreating(index, step * stretch)
            return slope.over(step * stretch), step * stretch * share

        usual, short = by(self.steps[index]), _SMALL * abs(self.origin[index])
        if not 0 < short < self.steps[index] or usual[0].doubt <= _SMALL * usual[0].size:
            return usual
        # A tiny element may lie beside a pole, or the end of the domain.
        own = by(2.0 ** np.floor(np.log2(short)))
        return usual if usual[0].doubt <= own[0].doubt else own

    def along(self, index: Any, direction: Any) -> Slope:
        """The gradient at `index` times `direction`, whose sizes are those of `steps` there."""
        return self._retreating(index, direction)[0]

    def _retreating(self, index: Any, direction: Any) -> tuple[Slope, float]:
        for share in _RETREATS:  # from the end of the domain
            slope = self._along(index, direction * share)
            if np.isfinite(slope.doubt):
                break
        return slope.over(share), share

    def _along(self, index: Any, direction: Any) -> Slope:
        far_back, back, here, ahead, far_ahead = values = self._around(index, direction)[1]
        terms = _central(*values)
        # The one-sided estimates part at a kink, and wherever the step is too long.
        left = (3 * here - 4 * back + far_back) / 2 - terms
        right = -(3 * here - 4 * ahead + far_ahead) / 2 - terms
        parting = sum(max(abs(side.sum()), length(side)) for side in (left, right))
        # An output may also have moved by less than it can show.
        rounding = self._epsilon * (4 * length(here[ahead != back]) + self._largest)
        return Slope(terms.sum(), length(terms), parting + rounding)

    def _around(self, index: Any, direction: Any) -> tuple[np.ndarray, Arrays]:
        """Which outputs change within two steps, which are often few, and their weighted values."""

        def moved(steps: int) -> np.ndarray:
            arrays = list(self._arrays)
            arrays[self._leaf] = arrays[self._leaf].copy()
            arrays[self._leaf][index] = self.origin[index] + steps * direction
            return _joined(self._function(arrays))

        outputs = [moved(steps) if steps else self._here for steps in range(-2, 3)]
        changed = np.flatnonzero(reduce(np.logical_or, (y != self._here for y in outputs)))
        weights = self._weights[changed]
        return changed, [np.float64(y[changed]) * weights for y in outputs]


def _central(*values: np.ndarray) -> np.ndarray:
    far_back, back, _, ahead, far_ahead = values
    return (8 * (ahead - back) - (far_ahead - far_back)) / 12


def _joined(arrays: Arrays) -> np.ndarray:
    return arrays[0].ravel() if len(arrays) == 1 else np.concatenate(arrays, None, dtype="float64")
