"""Judges a backward by finite differences, where autodiff cannot follow the forward.

A sample of elements is checked one by one. The others are moved in groups, and a group that
disagrees is halved down to one element, so only single elements ever fail.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from msjax.check import widening
from msjax.check.diagnosis import IGNORED_COTANGENT, NO_GRADIENT
from msjax.check.differences import Differences, Slope
from msjax.check.judge import NOTHING_TO_CHECK, Backward, dense, type_mismatches
from msjax.check.problem import Arrays, MalformedGradients, Problem
from msjax.check.report import Caveat, Finding, Report, Verdict
from msjax.check.tolerance import Precision, magnitude, typical

_SAMPLE, _GROUPS, _SUSPECTS = 400, 64, 3
_FINE = 1e-3  # the relative error that a pass is expected to rule out
_OTHER_STEPS = 1 / 8, 1 / 64, 8
_FACTORS = 0.57, 0.63, 0.71, 0.77, 0.83, 0.91
_ZERO = "the forward does not change with this argument beyond its rounding, so zeros would pass"
_BLURRED = (
    "the forward's rounding, kinks or randomness hide its slope: compute it in float64, "
    "on a smaller shape, or without its last sum"
)


def judge_by_differences(
    name: str,
    problem: Problem,
    backward: Backward,
    draw: Callable[[Arrays], Arrays],
    seed: int,
    is_recorded: bool,
) -> Report:
    """`draw` gives the cotangents for the outputs. A recorded backward has only one result."""

    def report(findings: list[Finding], *notes: str) -> Report:
        verdict = Verdict.worst(*(finding.verdict for finding in findings))
        return Report(name, verdict, tuple(findings), seed, 1, notes, oracle="differences")

    flat, rng = problem.flat(problem.function), np.random.default_rng(seed)
    outputs = widening.run(flat, problem.arrays)
    if not all(any(array.size for array in arrays) for arrays in (problem.arrays, outputs)):
        return report([], NOTHING_TO_CHECK)
    cotangents = draw(outputs)
    try:
        gradients = backward(cotangents)
    except MalformedGradients as error:
        return Report(name, Verdict.FAIL, (), seed, 1, (str(error),), oracle="differences")
    if mismatches := type_mismatches(problem, gradients):
        return report(mismatches)
    # Never that of float64, which neither a difference nor a solver's tolerance reaches.
    precision = Precision.of([np.float32, *(array.dtype for array in (*problem.arrays, *outputs))])

    outcomes, notes = [], ["autodiff cannot follow the forward, so finite differences checked it"]
    with np.errstate(all="ignore"):
        function, arrays, epsilon = widening.widest(flat, problem.arrays, rng)
        gots = [np.asarray(got, np.float64) for got in dense(problem.arrays, gradients)]
        scaled = [
            dense(gots, backward([np.asarray(c * factor, c.dtype) for c in cotangents]))
            for factor in _FACTORS
        ]
        noises = _rounding(gots, scaled, precision)
        for leaf, argument in enumerate(problem.names):
            if not gots[leaf].size:
                continue
            tries: list[_Outcome] = []
            for stretch in 1, 16:  # a sum over many elements is large beside its slopes
                differences = Differences(function, arrays, cotangents, leaf, epsilon, stretch)
                gradient = _Gradient(differences, gots[leaf], noises[leaf], precision, rng)
                tries.append(gradient.judged(argument, problem.arrays[leaf].dtype))
                if tries[-1].resolution <= max(_FINE, 2 * precision.of_terms):
                    break
            best = min(tries, key=lambda outcome: (outcome.resolution, outcome.zero_within))
            finding = best.finding
            if finding.verdict is Verdict.FAIL and gradients[leaf] is None:
                finding = replace(finding, cause=NO_GRADIENT)
            elif finding.verdict is Verdict.FAIL and not is_recorded and gots[leaf].any():
                is_constant = all(np.array_equal(other[leaf], gots[leaf]) for other in scaled)
                finding = replace(finding, cause=IGNORED_COTANGENT) if is_constant else finding
            outcomes.append(best._replace(finding=finding))
            notes += best.caveats(precision)
    findings = list(_with_zeros_passed(outcomes))
    failures = [finding for finding in findings if finding.verdict is Verdict.FAIL]
    if any(math.prod(failure.shape) > _SAMPLE for failure in failures):
        notes.append(f"the counts are estimates, from {_SAMPLE} elements")
    if failures and all(failure.error < 0.02 for failure in failures):
        notes.append("if the forward iterates to a tolerance, small errors may come from that")
    return report(findings, *notes)


def _with_zeros_passed(outcomes: list[_Outcome]) -> Iterator[Finding]:
    """A gradient of zero, as for a bias before batch norm, passes if it is sure beside others."""
    largest = max(outcome.size for outcome in outcomes)
    for outcome in outcomes:
        finding, is_zero = outcome.finding, outcome.zero_within < 0.01 * largest
        yield replace(finding, verdict=Verdict.PASS, cause=None) if is_zero else finding


def _rounding(got: Arrays, scaled: list[Arrays], precision: Precision) -> Arrays:
    """The backward's own rounding, which is large where its terms cancel.

    A gradient is linear in the cotangents, so scaling those changes nothing else. The limit
    is for a backward that is not.
    """
    noises = list(map(np.zeros_like, got))
    for factor, others in zip(_FACTORS, scaled, strict=True):
        for noise, each, other in zip(noises, got, others, strict=True):
            np.maximum(noise, magnitude(np.float64(other) / factor - each), out=noise)
    largest = [magnitude(each).max(initial=0) for each in got]
    # In half precision the saved activations are rounded too, and alike in every call.
    saved = precision.epsilon * (precision.dtype.itemsize <= 2)
    limit = precision.of_terms * max(largest, default=0)
    return [n.clip(saved * size, limit) for n, size in zip(noises, largest, strict=True)]


class _Probe(NamedTuple):
    """What the backward gave for one slope, that value's own rounding, and the estimate."""

    got: float
    noise: float
    slope: Slope


class _Comparison:
    def __init__(self, probes: list[_Probe], precision: Precision) -> None:
        self.got, noises = np.array([probe[:2] for probe in probes]).T
        self.want = np.array([probe.slope.terms.sum() for probe in probes])
        sizes = np.array([np.linalg.norm(probe.slope.terms) for probe in probes])
        doubts, scales = np.array([probe.slope.doubt for probe in probes]), sizes + typical(sizes)
        self.bounds = doubts + 2 * noises + precision.of_terms * scales + precision.tiny
        distances = np.nan_to_num(abs(self.got - self.want), nan=np.inf, posinf=np.inf)
        self.excess = np.where(np.isfinite(self.bounds), distances / self.bounds, 0)
        self.errors = distances / np.where(scales, scales, 1)
        self.wrong = self.excess > 1
        # A saturated function has a few large slopes among many that vanish.
        self.large = sizes + max(typical(sizes), np.quantile(magnitude(sizes), 0.9))
        self.sure = doubts + noises <= max(0.01, 2 * precision.of_terms) * self.large

    def cause(self) -> str | None:
        factor = self.got @ self.want / (self.want @ self.want)
        fits = abs(self.got - factor * self.want) <= max(abs(factor), 1) * self.bounds
        return f"it is {factor:.4g} times the true value" if fits.all() else None


class _Outcome(NamedTuple):
    """`resolution` is the least relative error that would show, or 0 if no other step can help."""

    finding: Finding
    resolution: float = 0
    is_covered: bool = True  # whether the groups were clear enough to show a wrong element
    zero_within: float = np.inf  # for a gradient that the differences cannot tell from zero
    size: float = 0  # of a gradient that passed

    def caveats(self, precision: Precision) -> Iterator[Caveat]:
        name = self.finding.name
        if self.finding.verdict.ok and self.resolution > max(_FINE, 2 * precision.of_terms):
            share = f"{100 * self.resolution:.1f}%"
            yield Caveat(
                f"in {name}, errors below about {share} would pass: try float64, or fewer elements"
            )
        if self.finding.verdict.ok and not self.is_covered:
            yield Caveat(f"only {_SAMPLE} elements of {name} were checked: the others are blurred")


class _Gradient(NamedTuple):
    """One argument's gradient. Positions are flat."""

    differences: Differences
    got: np.ndarray
    noise: np.ndarray
    precision: Precision
    rng: np.random.Generator

    def judged(self, name: str, dtype: np.dtype) -> _Outcome:
        shape, size = self.got.shape, self.got.size
        # Between them, the first and the last element lie on every border.
        order = np.array([*{0, size - 1}, *(1 + self.rng.permutation(max(size - 2, 0)))])
        sample, others = np.split(order, [_SAMPLE])
        suspects, is_covered = self._search(others) if others.size else ([], True)
        indices = [np.unravel_index(position, shape) for position in (*sample, *suspects)]
        probes = [_Probe(self.got[i], self.noise[i], self.differences.at(i)) for i in indices]
        found, identity = _Comparison(probes, self.precision), (name, shape, str(dtype))
        for at in np.argsort(-found.errors):
            if found.wrong[at] and self._is_confirmed(indices[at], found.want[at]):
                count = max(round(found.wrong[: len(sample)].mean() * size), int(found.wrong.sum()))
                index, error = tuple(map(int, indices[at])), float(found.errors[at])
                worst = float(found.got[at]), float(found.want[at]), float(found.bounds[at])
                failure = Finding(
                    *identity, Verdict.FAIL, error, count, index, *worst, found.cause()
                )
                return _Outcome(failure)
        clear = found.sure & ~found.wrong
        if (abs(found.want) <= found.bounds).all():
            zero = Finding(*identity, Verdict.INCONCLUSIVE, cause=_ZERO)
            return _Outcome(zero, np.inf, zero_within=found.bounds.max())
        if clear.mean() <= 0.5:
            return _Outcome(Finding(*identity, Verdict.INCONCLUSIVE, cause=_BLURRED), np.inf)
        error = float(found.errors.max(initial=0, where=clear & (found.bounds < abs(found.want))))
        resolution = float(np.median((found.bounds / found.large)[clear]))
        return _Outcome(
            Finding(*identity, Verdict.PASS, error), resolution, is_covered, size=found.large.min()
        )

    def _is_confirmed(self, index: Any, want: float) -> bool:
        """Whether no other step sides with the backward, as one does beside a pole or a kink."""
        others = (self.differences.at(index, stretch).terms.sum() for stretch in _OTHER_STEPS)
        return not any(abs(other - self.got[index]) < abs(other - want) for other in others)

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

    def _compared(self, groups: list[np.ndarray]) -> _Comparison:
        return _Comparison(list(map(self._together, groups)), self.precision)

    def _together(self, group: np.ndarray) -> _Probe:
        """Random signs keep a group's errors from cancelling."""
        index = np.unravel_index(group, self.got.shape)
        direction = self.differences.steps[index] * self.rng.choice([-1, 1], len(group))
        noise = float(np.linalg.norm(self.noise[index] * direction))
        return _Probe(self.got[index] @ direction, noise, self.differences.along(index, direction))
