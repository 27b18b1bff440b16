"""How far a backward's values agree with slopes from finite differences."""

from typing import NamedTuple

import numpy as np

from msjax.check.compare import Comparison
from msjax.check.differences import Slope
from msjax.check.problem import Arrays
from msjax.check.tolerance import Precision, magnitude, neighbouring, typical


class Probe(NamedTuple):
    """What the backward gave for one slope, that value's own rounding, and the estimate.

    `unit` is the size of the element that moved.
    """

    got: float
    noise: float
    slope: Slope
    unit: float = 1


class Agreement:
    def __init__(self, probes: list[Probe], precision: Precision) -> None:
        self.got, noises = np.array([probe[:2] for probe in probes]).T
        self.want, sizes, doubts, per = np.array([(*p.slope, p.unit) for p in probes]).T

        def beside(share: float) -> np.ndarray:
            return neighbouring(
                sizes, per, lambda each: max(typical(each), np.quantile(magnitude(each), share))
            )

        scales = sizes + neighbouring(sizes, per)
        # A saturated function has a few large slopes among many that vanish.
        self.large = sizes + beside(0.9)
        rounding = precision.of_terms * scales + precision.of_inputs * beside(0.99) + precision.tiny
        self.bounds = doubts + 2 * noises + rounding
        distances = np.nan_to_num(abs(self.got - self.want), nan=np.inf, posinf=np.inf)
        self.excess = np.where(np.isfinite(self.bounds), distances / self.bounds, 0)
        self.errors = distances / np.where(scales, scales, 1)
        self.sure = doubts + noises <= max(0.01, 2 * precision.of_terms) * self.large
        self.wrong = self.excess > np.where(self.sure, 1, 4)  # a large doubt is itself uncertain

    def fits(self, values: np.ndarray) -> bool:
        """Whether these would have agreed, where zeros would not."""
        is_known = np.isfinite(self.bounds)
        want, bounds = self.want[is_known], self.bounds[is_known]
        return bool((abs(values[is_known] - want) <= bounds).all() and (abs(want) > bounds).any())

    def shaped(self, shape: tuple[int, ...], cotangents: Arrays) -> Comparison:
        """As against autodiff, with one argument. A slope that is not finite agrees."""
        is_known = np.isfinite(self.bounds)
        want, bounds = (
            np.where(is_known, self.want, self.got),
            np.where(is_known, self.bounds, np.inf),
        )
        got, wanted, allowed, wrong = (
            [a.reshape(shape)] for a in (self.got, want, bounds, self.wrong)
        )
        return Comparison(cotangents, got, wanted, allowed, wrong, [], [])
