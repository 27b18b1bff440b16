"""Slopes by finite differences, each with its uncertainty."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from msjax.check.problem import Arrays
from msjax.check.tolerance import length, magnitude, typical

type Function = Callable[[Arrays], Arrays]

_SMALL = 0.01
_RETREATS = 1, 2**-6, 2**-12


class Slope(NamedTuple):
    """`terms` has one entry for each element of the outputs. `doubt` bounds their sum's error."""

    terms: np.ndarray
    doubt: float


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
        self._here = self._weighted(arrays)
        self._largest = magnitude(self._here).max(initial=0)

    def at(self, index: Any, stretch: float = 1) -> Slope:
        """One element of the gradient, by that multiple of the usual step."""
        step, short = self.steps[index], _SMALL * abs(self.origin[index])
        usual = self._by(index, step * stretch)
        if not 0 < short < step or usual.doubt <= _SMALL * length(usual.terms):
            return usual
        # A tiny element may lie beside a pole, or the end of the domain.
        own = self._by(index, 2.0 ** np.floor(np.log2(short)) * stretch)
        return usual if usual.doubt <= own.doubt else own

    def _by(self, index: Any, step: float) -> Slope:
        terms, doubt = self.along(index, step)
        return Slope(terms / step, doubt / step)

    def along(self, index: Any, direction: Any) -> Slope:
        """The gradient at `index` times `direction`, whose sizes are those of `steps` there."""
        for share in _RETREATS:  # from the end of the domain
            terms, doubt = self._along(index, direction * share)
            if np.isfinite(doubt):
                break
        return Slope(terms / share, doubt / share)

    def _along(self, index: Any, direction: Any) -> Slope:
        def moved(steps: int) -> np.ndarray:
            arrays = list(self._arrays)
            arrays[self._leaf] = arrays[self._leaf].copy()
            arrays[self._leaf][index] = self.origin[index] + steps * direction
            return self._weighted(arrays)

        here, (far_back, back, ahead, far_ahead) = self._here, map(moved, (-2, -1, 1, 2))
        terms = (8 * (ahead - back) - (far_ahead - far_back)) / 12
        # The one-sided estimates part at a kink, and wherever the step is too long.
        left = (3 * here - 4 * back + far_back) / 2 - terms
        right = -(3 * here - 4 * ahead + far_ahead) / 2 - terms
        parting = sum(max(abs(side.sum()), length(side)) for side in (left, right))
        # An output may also have moved by less than it can show.
        rounding = self._epsilon * (4 * length(here[ahead != back]) + self._largest)
        return Slope(terms, float(parting + rounding))

    def _weighted(self, arrays: Arrays) -> np.ndarray:
        pairs = zip(self._function(arrays), self.cotangents, strict=True)
        return np.concatenate([(np.float64(y) * np.float64(c)).ravel() for y, c in pairs])
