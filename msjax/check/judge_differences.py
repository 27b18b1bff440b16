"""Judges a backward by finite differences, where autodiff cannot follow the forward."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from msjax.check import explain_differences, widening
from msjax.check.diagnosis import IGNORED_COTANGENT, NO_GRADIENT
from msjax.check.differences import Differences, scales
from msjax.check.judge import (
    UNREPEATABLE,
    dense,
    is_unrepeatable,
    nothing_to_check,
    type_mismatches,
    varies,
)
from msjax.check.probing import Gradient, Outcome
from msjax.check.problem import Arrays, MalformedGradients, Problem, copy_with_strides
from msjax.check.report import Finding, Report, Verdict
from msjax.check.tolerance import Precision, magnitude, neighbouring, units

_FACTORS = 0.57, 0.63, 0.71, 0.77, 0.83, 0.91
_NUDGES, _ZERO_RISE = 6, 16
_SINGLE = float(np.finfo(np.float32).eps)
_RANDOM = (
    "the forward gives other results for the same arguments: fix its seed, reset its state, "
    "turn dropout off with .eval(), or give C code its own dtype"
)
_NOT_FINITE = "the forward gives NaN or infinity at these arguments, which has no differences"


def judge_by_differences(
    name: str,
    problem: Problem,
    backward: Callable[[Problem, Arrays], Sequence[np.ndarray | None]],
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
    if varies(outputs, widening.run(flat, problem.arrays)):
        return report([], _RANDOM)
    cotangents = draw(outputs)[0]
    try:
        gradients = backward(problem, cotangents)
    except MalformedGradients as error:
        return report([], str(error), verdict=Verdict.FAIL)
    if mismatches := type_mismatches(problem, gradients):
        return report(mismatches)
    if is_unrepeatable(partial(backward, problem, cotangents)):
        return report([], UNREPEATABLE, verdict=Verdict.FAIL)
    dtypes = [array.dtype for array in (*problem.arrays, *outputs, *gradients) if array is not None]

    def judged(leaf: int) -> Outcome:
        tries: list[Outcome] = []
        for stretch in 1, 16:  # a sum over many elements is large beside its slopes
            differences = Differences(function, arrays, cotangents, leaf, epsilon, stretch)
            gradient = Gradient(
                differences, gots[leaf], noises[leaf], per[leaf], floor, precision, rng
            )
            tries.append(gradient.judged(problem.names[leaf], problem.arrays[leaf].dtype))
            if not tries[-1].is_coarse(precision):
                break
        best = min(tries, key=lambda outcome: (outcome.resolution, outcome.zero_within))
        if best.finding.verdict is Verdict.FAIL:
            return Outcome(replace(best.finding, cause=cause_of(best, leaf)))
        return best

    def cause_of(outcome: Outcome, leaf: int) -> str | None:
        if gradients[leaf] is None:
            return NO_GRADIENT
        is_constant = all(np.array_equal(other[leaf], gots[leaf]) for other in scaled)
        if is_constant and gots[leaf].any() and not is_recorded:
            return IGNORED_COTANGENT
        if outcome.failure is None:
            return outcome.finding.cause
        named = dict(zip(problem.names, gots, strict=True))
        causes = explain_differences.causes(
            outcome.finding, outcome.failure, named, cotangents, beside[leaf]
        )
        return next(causes, None)

    with np.errstate(all="ignore"):
        function, arrays, epsilon = widening.widest(flat, problem.arrays, outputs, rng)
        gots = [np.asarray(got, np.float64) for got in dense(problem.arrays, gradients)]
        scaled = [
            dense(gots, backward(problem, [np.asarray(c * factor, c.dtype) for c in cotangents]))
            for factor in _FACTORS
        ]
        # A difference keeps at most two thirds of the forward's digits.
        precision = Precision.of(dtypes, least=min(epsilon ** (5 / 8), _SINGLE))
        largest = max(magnitude(got).max(initial=0) for got in gots)
        floor = Precision.of(dtypes, least=_SINGLE).of_terms * largest
        noises = _rounding(gots, scaled, precision, floor)
        per = list(map(units, problem.arrays))
        beside = _largest_beside(gots, per)
        if is_recorded:  # its rounding cannot be measured
            each = zip(noises, beside, strict=True)
            noises = [np.minimum(noise, precision.of_inputs * size) for noise, size in each]
        for near in _nudged(problem, rng):
            with suppress(Exception):  # a nudge may leave the domain
                moved = zip(noises, dense(gots, backward(near, cotangents)), gots, strict=True)
                noises = [np.maximum(noise, magnitude(other - got)) for noise, other, got in moved]
        outcomes = [judged(leaf) for leaf, got in enumerate(gots) if got.size]
    is_narrow = any(array.dtype != "float64" for array in arrays)
    notes = explain_differences.notes(outcomes, precision, is_narrow)
    return report(list(_with_zeros_passed(outcomes)), *notes)


def _largest_beside(gradients: Arrays, per: Arrays) -> Arrays:
    """For each element, the largest gradient of any argument whose rounding may reach it."""
    sizes, flat = (np.concatenate(each, axis=None) for each in (gradients, per))
    largest = neighbouring(magnitude(sizes), flat, np.max)
    parts = np.split(largest, np.cumsum([gradient.size for gradient in gradients[:-1]], dtype=int))
    return [part.reshape(g.shape) for part, g in zip(parts, gradients, strict=True)]


def _nudged(problem: Problem, rng: np.random.Generator) -> Iterator[Problem]:
    """With arguments that differ in their last bits, which moves a gradient at a tie or a pole."""

    def near(array: np.ndarray) -> np.ndarray:
        epsilon = Precision.of([array.dtype]).epsilon
        shares = epsilon * rng.integers(-2, 3, array.shape)
        # Zeros tie too, as on a black background. They only rise, since a domain may end there.
        risen = _ZERO_RISE * min(epsilon, _SINGLE) * scales(array) * rng.random(array.shape)
        copy = copy_with_strides(array)  # or a backward that ignores them would seem noisy
        copy[...] = np.where(array == 0, risen, array * (1 + shares))
        return copy

    for _ in range(_NUDGES):
        yield problem.with_arrays(list(map(near, problem.arrays)))


def _with_zeros_passed(outcomes: list[Outcome]) -> Iterator[Finding]:
    """A gradient of zero, as for a bias before batch norm, passes if it is sure beside others."""
    largest = max(outcome.size for outcome in outcomes)
    for outcome in outcomes:
        finding, is_zero = outcome.finding, outcome.zero_within < 0.01 * largest
        yield replace(finding, verdict=Verdict.PASS, cause=None) if is_zero else finding


def _rounding(got: Arrays, scaled: list[Arrays], precision: Precision, limit: float) -> Arrays:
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
    return [n.clip(saved * size, limit) for n, size in zip(noises, largest, strict=True)]
