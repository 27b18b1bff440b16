"""Judges a backward by finite differences, where autodiff cannot follow the forward."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial

import numpy as np

from msjax.check import explain_differences, widening
from msjax.check.differences import Differences
from msjax.check.judge import (
    UNREPEATABLE,
    is_unrepeatable,
    nothing_to_check,
    type_mismatches,
    varies,
)
from msjax.check.observed import SINGLE, Backward, Observed
from msjax.check.probing import Gradient, Outcome, stretches
from msjax.check.problem import Arrays, MalformedGradients, Problem
from msjax.check.report import Finding, Report, Verdict
from msjax.check.tolerance import Precision

_RANDOM = (
    "the forward gives other results for the same arguments: fix its seed, reset its state, "
    "turn dropout off with .eval(), or give C code its own dtype"
)
_NOT_FINITE = (
    "the forward gives NaN or infinity at these arguments, which has no differences: "
    "make a mask finite, or give C code its own dtype"
)


def judge_by_differences(
    name: str,
    problem: Problem,
    backward: Backward,
    draw: Callable[[Arrays], list[Arrays]],
    seed: int,
    is_recorded: bool,
) -> Report:
    """`draw` gives cotangents for the outputs. A recorded backward has only one result."""

    def report(findings: list[Finding], *notes: str, verdict: Verdict | None = None) -> Report:
        verdict = verdict or Verdict.worst(*(finding.verdict for finding in findings))
        return Report(name, verdict, tuple(findings), seed, 1, notes, oracle="differences")

    flat, rng = widening.reference_of(problem), np.random.default_rng(seed)
    outputs = widening.run(flat, problem.arrays)
    if emptiness := nothing_to_check(problem.arrays, outputs):
        return report([], emptiness)
    if not all(np.isfinite(output).all() for output in outputs):
        return report([], _NOT_FINITE, verdict=Verdict.NOT_FINITE)
    # A sum, such as a loss, averages most of its randomness away.
    repeats = [widening.run(flat, problem.arrays) for _ in range(3)]
    if any(varies(outputs, again, _drift(outputs)) for again in repeats):
        return report([], _RANDOM)
    cotangents = draw(outputs)[0]
    try:
        gradients = backward(problem, cotangents)
    except MalformedGradients as error:
        return report([], str(error), verdict=Verdict.FAIL)
    if mismatches := type_mismatches(problem, gradients):
        return report(mismatches)
    if is_unrepeatable(partial(backward, problem, cotangents), _drift([*outputs, *problem.arrays])):
        return report([], UNREPEATABLE, verdict=Verdict.FAIL)
    with np.errstate(all="ignore"):
        forward = widening.widest(problem, outputs, rng)
        dtypes = [a.dtype for a in (*problem.arrays, *outputs, *gradients) if a is not None]
        dtypes += forward.hidden
        # A difference keeps at most two thirds of the forward's digits.
        precision = Precision.of(dtypes, least=min(forward.epsilon ** (5 / 8), SINGLE))
        observed = Observed(problem, backward, cotangents, gradients, precision, rng, is_recorded)
        leaves = (leaf for leaf, array in enumerate(problem.arrays) if array.size)
        outcomes = [_judged(forward, observed, leaf, rng) for leaf in leaves]
    notes = explain_differences.notes(outcomes, precision, forward)
    judged = report(list(_with_zeros_passed(outcomes)), *notes)
    if not judged.ok and any(varies(outputs, again, 0) for again in repeats):
        is_blurred = judged.verdict is Verdict.INCONCLUSIVE
        return report([], _RANDOM) if is_blurred else judged.with_note(_RANDOM)
    return judged


def _drift(arrays: Arrays) -> float:
    """How far two calls in these dtypes may differ, by the order of a parallel sum."""
    return min(0.05, 2 * Precision.of([array.dtype for array in arrays], least=SINGLE).of_terms)


def _judged(
    forward: widening.Widened, observed: Observed, leaf: int, rng: np.random.Generator
) -> Outcome:
    function, arrays, epsilon, _ = forward
    along = cache(partial(Differences, function, arrays, observed.cotangents, leaf, epsilon))
    tries: list[Outcome] = []
    for differences in map(along, stretches(along, rng)):
        tries.append(Gradient(differences, observed, leaf, rng).judged())
        if not (tries[-1].is_coarse(observed.precision) or tries[-1].may_undercount):
            break
    if not (failures := [each for each in tries if each.finding.verdict is Verdict.FAIL]):
        return min(tries, key=lambda outcome: (outcome.resolution, outcome.zero_within))
    best = min(failures, key=lambda outcome: outcome.unclear)
    causes = explain_differences.causes(best, observed, leaf)
    finding = replace(best.finding, cause=next(causes, None), unclear=best.unclear)
    return Outcome(finding, unclear=best.unclear)


def _with_zeros_passed(outcomes: list[Outcome]) -> Iterator[Finding]:
    """A gradient of zero, as for a bias before batch norm, passes if it is sure beside others."""
    largest = max(outcome.size for outcome in outcomes)
    for outcome in outcomes:
        finding, is_zero = outcome.finding, outcome.zero_within < 0.01 * largest
        yield replace(finding, verdict=Verdict.PASS, cause=None) if is_zero else finding
