"""Judges a backward by finite differences, where autodiff cannot follow the forward.

A sample of elements is checked one by one. The others are moved in groups, and a group that
disagrees is halved down to one element, so only single elements ever fail.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from msjax.check import widening
from msjax.check.differences import Differences, Slope
from msjax.check.judge import Backward, dense, type_mismatches
from msjax.check.problem import Arrays, MalformedGradients, Problem
from msjax.check.report import Caveat, Finding, Report, Verdict
from msjax.check.tolerance import Precision, typical

_SAMPLE, _GROUPS, _SUSPECTS = 400, 64, 3
_FLAT = "the forward does not change with this argument, so a gradient of zeros would pass too"
_BLURRED = "the forward's kinks, rounding or randomness hide its slope; try other arguments"


def judge_by_differences(
    name: str, problem: Problem, backward: Backward, draw: Callable[[Arrays], Arrays], seed: int
) -> Report:
    """`draw` gives the cotangents for the outputs."""

    def report(findings: list[Finding], *notes: str) -> Report:
        verdict = Verdict.worst(*(finding.verdict for finding in findings))
        return Report(name, verdict, tuple(findings), seed, 1, notes, oracle="differences")

    flat, rng = problem.flat(problem.function), np.random.default_rng(seed)
    outputs = widening.run(flat, problem.arrays)
    cotangents = draw(outputs)
    try:
        gradients = backward(cotangents)
    except MalformedGradients as error:
        return Report(name, Verdict.FAIL, (), seed, 1, (str(error),), oracle="differences")
    if mismatches := type_mismatches(problem, gradients):
        return report(mismatches)
    with np.errstate(all="ignore"):
        function, arrays, epsilon = widening.widest(flat, problem.arrays, rng)
    # Never that of float64, which neither a difference nor a solver's tolerance reaches.
    precision = Precision.of([np.float32, *(array.dtype for array in (*problem.arrays, *outputs))])

    findings, notes = [], ["autodiff cannot follow the forward, so finite differences checked it"]
    for leaf, got in enumerate(dense(problem.arrays, gradients)):
        if not got.size:
            continue
        argument = problem.names[leaf]
        with np.errstate(all="ignore"):
            differences = Differences(function, arrays, cotangents, leaf, epsilon)
            gradient = _Gradient(differences, np.asarray(got, np.float64), precision, rng)
            finding, is_covered = gradient.finding(argument, problem.arrays[leaf].dtype)
        findings.append(finding)
        if finding.verdict is Verdict.FAIL and got.size > _SAMPLE:
            notes.append(f"the count for {argument} is an estimate from {_SAMPLE} elements")
        elif finding.verdict.ok and not is_covered:
            reason = "kinks or rounding blur the others, so check a small shape too"
            notes.append(Caveat(f"only {_SAMPLE} elements of {argument} were checked: {reason}"))
    if any(finding.verdict is Verdict.FAIL for finding in findings):
        notes.append("if the forward iterates to a tolerance, small errors may come from that")
    return report(findings, *notes)


class _Comparison:
    """What a backward gave for several slopes, beside their estimates."""

    def __init__(self, got: Any, slopes: list[Slope], precision: Precision) -> None:
        self.got, self.want = np.array(got), np.array([terms.sum() for terms, _ in slopes])
        sizes = np.array([np.linalg.norm(terms) for terms, _ in slopes])
        doubts, scales = np.array([doubt for _, doubt in slopes]), sizes + typical(sizes)
        self.bounds = doubts + precision.of_terms * scales + precision.tiny
        distances = np.nan_to_num(abs(self.got - self.want), nan=np.inf, posinf=np.inf)
        self.excess = np.where(np.isfinite(self.bounds), distances / self.bounds, 0)
        self.sure, self.wrong = doubts <= 0.01 * scales, self.excess > 1
        self.errors = np.where(self.sure | self.wrong, distances / np.where(scales, scales, 1), 0)
        self.is_flat = not sizes.any()


class _Gradient:
    """One argument's gradient. Positions are flat."""

    def __init__(
        self,
        differences: Differences,
        got: np.ndarray,
        precision: Precision,
        rng: np.random.Generator,
    ) -> None:
        self._differences, self._got, self._precision, self._rng = differences, got, precision, rng

    def finding(self, name: str, dtype: np.dtype) -> tuple[Finding, bool]:
        """Also whether the elements outside the sample could be told from their neighbours."""
        shape, size = self._got.shape, self._got.size
        # Between them, the first and the last element lie on every border.
        order = np.array([*{0, size - 1}, *(1 + self._rng.permutation(max(size - 2, 0)))])
        sample, others = np.split(order, [_SAMPLE])
        suspects, is_covered = self._search(others) if others.size else ([], True)
        indices = [np.unravel_index(position, shape) for position in (*sample, *suspects)]
        slopes = list(map(self._differences.at, indices))
        found = _Comparison([self._got[index] for index in indices], slopes, self._precision)
        identity = name, shape, str(dtype)
        if not found.wrong.any():
            cause = _FLAT if found.is_flat else None if found.sure.mean() > 0.5 else _BLURRED
            verdict = Verdict.INCONCLUSIVE if cause else Verdict.PASS
            return Finding(*identity, verdict, float(found.errors.max()), cause=cause), is_covered
        at = int(np.argmax(np.where(found.wrong, found.errors, -1)))
        count = max(round(found.wrong[: len(sample)].mean() * size), int(found.wrong.sum()))
        index = tuple(map(int, indices[at]))
        worst = float(found.got[at]), float(found.want[at]), float(found.bounds[at])
        error = float(found.errors[at])
        return Finding(*identity, Verdict.FAIL, error, count, index, *worst), is_covered

    def _search(self, positions: np.ndarray) -> tuple[list[int], bool]:
        """The likeliest wrong elements, and whether most groups had a clear slope."""
        groups = np.array_split(positions, min(_GROUPS, len(positions)))
        found = self._together(groups)
        worst = (groups[i] for i in np.argsort(-found.excess)[:_SUSPECTS] if found.wrong[i])
        return list(map(self._narrowed, worst)), bool(found.sure.mean() > 0.9)

    def _narrowed(self, group: np.ndarray) -> int:
        while len(group) > 1:
            halves = np.array_split(group, 2)
            group = halves[np.argmax(self._together(halves).excess)]
        return int(group[0])

    def _together(self, groups: list[np.ndarray]) -> _Comparison:
        got, slopes = zip(*self._directed(groups), strict=True)
        return _Comparison(got, list(slopes), self._precision)

    def _directed(self, groups: list[np.ndarray]) -> Iterator[tuple[float, Slope]]:
        """Random signs keep a group's errors from cancelling."""
        for group in groups:
            index = np.unravel_index(group, self._got.shape)
            direction = self._differences.steps[index] * self._rng.choice([-1, 1], len(group))
            yield self._got[index] @ direction, self._differences.along(index, direction)
