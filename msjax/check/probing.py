"""Compares one argument's gradient with finite differences.

A sample of elements is checked one by one. The others are moved in groups, and a group that
disagrees is halved down to one element. Tied elements are judged by their sum.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from msjax.check.agreement import Agreement, Probe
from msjax.check.diagnosis import UNSHARED
from msjax.check.differences import Differences
from msjax.check.observed import Observed
from msjax.check.report import Finding, Verdict
from msjax.check.tolerance import Precision, length, magnitude, typical

SAMPLE, _GROUPS, _SUSPECTS, _SMALLEST = 400, 64, 3, 16
WHOLE = 2000  # up to this size, a gradient that fails is measured in every element
_FINE = 1e-3  # the relative error that a pass is expected to rule out
_OTHER_STEPS, _SHORTER = (1 / 8, 1 / 64, 8), (2**-4, 2**-8, 2**-12)
_ZERO = (
    "zeros would pass: the forward is flat in this argument, or rounding or a kink hides its slope"
)
_BLURRED = (
    "kinks or rounding hide the slope: add a little noise to break any ties, or try float64, "
    "a smaller shape, or the forward without its last sum"
)


class Failure(NamedTuple):
    """The elements at the flat `positions`, as `found`, and the terms of the worst one's slope."""

    positions: list[int]
    found: Agreement
    terms: np.ndarray


class Outcome(NamedTuple):
    """`resolution` is the least relative error that would show, or 0 if no other step can help."""

    finding: Finding
    resolution: float = 0
    is_covered: bool = True  # whether the groups were clear enough to show a wrong element
    zero_within: float = np.inf  # for a gradient that the differences cannot tell from zero
    unclear: float = 0  # the share of the sample that could not be judged
    is_unused: bool = False  # whether no output moved at all
    size: float = 0  # of a gradient that passed
    failure: Failure | None = None  # of single elements

    @property
    def may_undercount(self) -> bool:
        return self.finding.verdict is Verdict.FAIL and self.unclear > 0.1

    def is_coarse(self, precision: Precision) -> bool:
        return self.resolution > _expected_resolution(precision)


def _expected_resolution(precision: Precision) -> float:
    return max(_FINE, 2 * precision.of_terms)


def stretches(along: Callable[[float], Differences], rng: np.random.Generator) -> Sequence[float]:
    """The multiples of the usual step to try in turn.

    A forward may vary far faster than its argument's size suggests, as over pixel coordinates.
    Otherwise a longer step may help: a sum over many elements is large beside its slopes.
    """
    usual = along(1)
    trials = rng.permutation(usual.origin.size)[:_SMALLEST]

    def doubt(differences: Differences) -> tuple[float, float]:
        slopes = [differences.at(np.unravel_index(p, usual.origin.shape)) for p in trials]
        doubts, sizes = np.array([(slope.doubt, slope.size) for slope in slopes]).T
        doubts = np.nan_to_num(doubts[sizes > 0], nan=np.inf)
        high = np.quantile(doubts, 0.8, method="lower") if doubts.size else np.inf
        return high, typical(magnitude(sizes))

    first, size = doubt(usual)
    if size and first > _FINE * size:
        least, stretch = min((doubt(along(each))[0], each) for each in _SHORTER)
        if least < first / 4:
            return [stretch]
    return 1, 16


class Gradient:
    """One argument's gradient. Positions are flat."""

    def __init__(
        self, differences: Differences, observed: Observed, leaf: int, rng: np.random.Generator
    ) -> None:
        self.differences, self.observed, self.leaf, self.rng = differences, observed, leaf, rng
        self.got, self.noise = observed.gots[leaf], observed.noises[leaf]
        self.units, self.precision = observed.units[leaf], observed.precision

    def judged(self) -> Outcome:
        problem, shape = self.observed.problem, self.got.shape
        name, dtype = problem.names[self.leaf], problem.arrays[self.leaf].dtype
        sample, others = np.split(self._order(), [SAMPLE])
        suspects, is_covered = self._search(others) if others.size else ([], True)
        positions = [*sample, *suspects]
        probes = list(map(self._alone, positions))
        found, identity = Agreement(probes, self.precision), (name, shape, str(dtype))
        for at in np.argsort(-found.errors):
            index = tuple(map(int, np.unravel_index(positions[at], shape)))
            if (
                found.wrong[at]
                and self._is_confirmed(index, found.want[at], found.sure[at])
                and not self._agrees_on_average(index, found.want[at], found.bounds[at])
            ):
                worst = float(found.got[at]), float(found.want[at]), float(found.bounds[at])
                failure = Finding(
                    *identity, Verdict.FAIL, float(found.errors[at]), 0, index, *worst
                )
                known = dict(zip(positions, probes, strict=True))
                return self._failed(failure, known)
        if unshared := self._at_ties(*identity):
            return Outcome(unshared)
        clear = found.sure & ~found.wrong
        if (abs(found.want) <= found.bounds).all():
            is_unused = not any(probe.slope.size for probe in probes)
            zero = Finding(*identity, Verdict.INCONCLUSIVE, cause=_ZERO)
            return Outcome(zero, np.inf, zero_within=found.bounds.max(), is_unused=is_unused)
        if clear.mean() <= 0.5:
            return Outcome(Finding(*identity, Verdict.INCONCLUSIVE, cause=_BLURRED), np.inf)
        error = float(found.errors.max(initial=0, where=clear & (found.bounds < abs(found.want))))
        resolution = float(np.median((found.bounds / found.large)[clear]))
        passed, unclear = Finding(*identity, Verdict.PASS, error), 1 - clear.mean()
        return Outcome(passed, resolution, is_covered, unclear=unclear, size=found.large.min())

    def _alone(self, position: int) -> Probe:
        index = np.unravel_index(position, self.got.shape)
        return Probe(
            self.got[index], self.noise[index], self.differences.at(index), self.units[index]
        )

    def _failed(self, finding: Finding, known: dict[int, Probe]) -> Outcome:
        """With a count of the wrong elements. `known` is in the order of the sample."""
        size = self.got.size
        positions = list(range(size) if size <= WHOLE else known)
        found = Agreement([known.get(p) or self._alone(p) for p in positions], self.precision)
        count, blur = max(int(found.wrong.sum()), 1), _expected_resolution(self.precision)
        if size > WHOLE:  # only those drawn at random stand for the rest
            count += round(found.wrong[_SMALLEST + 2 : SAMPLE].mean() * (size - len(positions)))
        return Outcome(
            replace(finding, count=count),
            unclear=np.mean(~found.wrong & (found.bounds > blur * found.large)),
            failure=Failure(positions, found, self.differences.terms(finding.index)),
        )

    def _order(self) -> np.ndarray:
        """Random, after the two ends, which lie on every border, and those nearest a pole at 0."""
        sizes = abs(self.differences.origin).ravel()
        first = np.union1d(
            [0, sizes.size - 1], np.argsort(np.where(sizes, sizes, np.inf))[:_SMALLEST]
        )
        return np.concatenate(
            [first, self.rng.permutation(np.delete(np.arange(sizes.size), first))]
        )

    def _at_ties(self, name: str, shape: tuple[int, ...], dtype: str) -> Finding | None:
        """Equal elements stay tied if they move as one, so the sum of their gradients is exact."""
        origin = self.differences.origin
        values, counts = np.unique(origin[np.isfinite(origin)], return_counts=True)
        for value in self.rng.permutation(values[counts > 1])[:_GROUPS]:
            tied = origin == value
            step = self.differences.steps[tied][0]
            slope = self.differences.along(tied, step).over(step)
            got, want = float(self.got[tied].sum()), float(slope.value)
            size = max(slope.size, length(self.got[tied]))
            bound = float(max(0.05, 4 * self.precision.of_terms) * size + self.observed.floor)
            is_smooth = slope.doubt < _FINE * slope.size
            if is_smooth and abs(got - want) > bound:
                index = tuple(map(int, np.argwhere(tied)[0]))
                cause = f"{UNSHARED} (the values are sums over all that equal {value:.7g})"
                error, count = abs(got - want) / size, int(tied.sum())
                worst = index, got, want, bound
                return Finding(name, shape, dtype, Verdict.FAIL, error, count, *worst, cause)
        return None

    def _is_confirmed(self, index: Any, want: float, is_sure: bool) -> bool:
        """Whether no other step sides with the backward, as one does beside a pole or a kink."""
        got = self.got[index]
        slopes = [self.differences.at(index, stretch) for stretch in _OTHER_STEPS]
        others = [slope.value for slope in slopes]
        # A step across several kinks averages them, and so seems surer than it is.
        if not is_sure and abs(others[0] - got) <= slopes[0].doubt:
            return False
        # Inside an epsilon that is finer than any step, slopes grow towards the true one.
        growing = np.array([want, *others[:2]]) / got
        if 0 < 16 * growing[0] < 4 * growing[1] < growing[2] < 1:
            return False
        return not any(abs(other - got) < abs(other - want) for other in others)

    def _agrees_on_average(self, index: Any, want: float, bound: float) -> bool:
        """A step averages over many small kinks, as of a sort. So try the backward along it."""
        if self.observed.is_recorded:
            return False
        offsets = np.linspace(-2, 2, 129)[1::2]
        values = self.differences.origin[index] + offsets * self.differences.steps[index]
        along = np.array([self.observed.at(self.leaf, index, value) for value in values])
        mean = (4 * along[abs(offsets) < 1].mean() - along.mean()) / 3  # as a `Slope` weights them
        return bool(along.min() <= self.got[index] <= along.max() and abs(mean - want) <= bound)

    def _search(self, positions: np.ndarray) -> tuple[list[int], bool]:
        """The likeliest wrong elements, and whether most groups had a clear slope."""
        groups = np.array_split(positions, min(_GROUPS, len(positions)))
        found = self._compared(groups)
        worst = (groups[i] for i in np.argsort(-found.excess)[:_SUSPECTS] if found.wrong[i])
        return list(map(self._narrowed, worst)), bool(found.sure.mean() > 0.9)

    def _narrowed(self, group: np.ndarray) -> int:
        while len(group) > 1:
            halves = np.array_split(group, 2)
            group = halves[np.argmax(self._compared(halves).excess)]
        return int(group[0])

    def _compared(self, groups: list[np.ndarray]) -> Agreement:
        return Agreement(list(map(self._together, groups)), self.precision)

    def _together(self, group: np.ndarray) -> Probe:
        """Random signs keep a group's errors from cancelling."""
        index = np.unravel_index(group, self.got.shape)
        direction = self.differences.steps[index] * self.rng.choice([-1, 1], len(group))
        noise = float(length(self.noise[index] * direction))
        return Probe(self.got[index] @ direction, noise, self.differences.along(index, direction))
