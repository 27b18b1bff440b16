"""Runs a backward under several cotangents, and sums up what the comparisons found."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from msjax.check.compare import Comparison, compare
from msjax.check.diagnosis import explain
from msjax.check.oracle import Oracle
from msjax.check.problem import Arrays, MalformedGradients, Problem, is_float
from msjax.check.report import Caveat, Finding, Report, Verdict
from msjax.check.tolerance import Precision, magnitude, neighbouring, typical, units

type Backward = Callable[[Arrays], Sequence[np.ndarray | None]]

UNREPEATABLE = "the same call gives other results: a buffer is not zeroed, or it is random"
_LONG_AXIS = 1024
_ENOUGH_WRONG = 1000  # to show a failure's pattern without another cotangent


def judge(
    name: str,
    problem: Problem,
    oracle: Oracle,
    backward: Backward,
    cotangents: Sequence[Arrays],
    seed: int,
    outputs: Callable[[], Arrays],
) -> Report:
    """`outputs` gives those of the forward under test, which alone may show mixed precision."""

    def report(verdict: Verdict, findings: Sequence[Finding] = (), *notes: str) -> Report:
        return Report(name, verdict, tuple(findings), seed, len(cotangents), notes)

    if emptiness := nothing_to_check(problem.arrays, oracle.outputs):
        return report(Verdict.INCONCLUSIVE, (), emptiness)
    try:
        results = [backward(cotangent) for cotangent in cotangents]
    except MalformedGradients as error:
        return report(Verdict.FAIL, (), str(error))
    if mismatches := type_mismatches(problem, results[0]):
        return report(Verdict.FAIL, mismatches)

    given: list[Any] = [*problem.arrays, *oracle.outputs, *outputs()]
    given += [gradient for gradient in results[0] if gradient is not None]
    precision = Precision.of([array.dtype for array in given])
    rng = np.random.default_rng([seed, 1])
    with np.errstate(all="ignore"):  # NaN and infinity are findings here, not accidents
        arrays, comparisons, settled = _wide(problem.arrays), [], set[int]()
        for cotangent, result in zip(cotangents, results, strict=True):
            got = dense(arrays, result)
            comparisons.append(
                compare(oracle, arrays, _wide(cotangent), _wide(got), precision, rng, settled)
            )
            settled |= {i for i, w in enumerate(comparisons[-1].wrong) if w.sum() >= _ENOUGH_WRONG}
            if all(wrong.any() for wrong in comparisons[-1].wrong):
                break
        findings = [_finding(problem, leaf, comparisons) for leaf in range(len(arrays))]
        findings = [
            explain(
                finding, leaf, comparisons, oracle, problem, [result[leaf] for result in results]
            )
            for leaf, finding in enumerate(findings)
        ]

    verdict = Verdict.worst(*(finding.verdict for finding in findings))
    if verdict.ok and not any(map(_is_visible, comparisons)):
        note = (
            "a gradient of zeros would pass too: the true one is zero, or no larger than what "
            "rounding does to it; try other arguments, or a wider dtype"
        )
        if any(np.isnan(want).any() for want in comparisons[0].want):
            note = "autodiff gives NaN here: wrap the reference in numpy_forward, for differences"
        return report(Verdict.INCONCLUSIVE, findings, note)
    notes = []
    if verdict is Verdict.FAIL and is_unrepeatable(partial(backward, cotangents[0])):
        notes.append(UNREPEATABLE)
    for leaf in _zero_by_chance(oracle, arrays, comparisons, rng) if verdict.ok else ():
        notes.append(
            Caveat(
                f"the true gradient of {problem.names[leaf]} is zero at these arguments, which "
                "hides its formula: use random values, also for weights that start at zero"
            )
        )
    if verdict.ok and _may_hide_a_term(findings, precision):
        hidden = f"along so long an axis, {precision.dtype} can hide a whole missing term"
        notes.append(Caveat(f"{hidden}: check a small shape or float32 too"))
    if any(array.dtype.itemsize > precision.dtype.itemsize for array in problem.arrays):
        pairs = zip(problem.names, problem.arrays, strict=True)
        coarsest = next((n for n, array in pairs if array.dtype == precision.dtype), "a result")
        notes.append(f"the tolerances are those of {precision.dtype}, the dtype of {coarsest}")
    if any(
        f.verdict is Verdict.PASS and (f.error or 0) > 16 * precision.of_terms for f in findings
    ):
        notes.append("a large error passes where the gradient cancels, or amplifies rounding")
    return report(verdict, findings, *notes)


def nothing_to_check(arguments: Arrays, outputs: Sequence[Any]) -> str | None:
    if not any(array.size for array in arguments):
        return "nothing to check: the arguments hold no floating-point values"
    if not any(array.size for array in outputs):
        return "nothing to check: the reference returns None, or no floating-point values"
    return None


@np.errstate(all="ignore")
def _zero_by_chance(
    oracle: Oracle, arrays: Arrays, comparisons: list[Comparison], rng: np.random.Generator
) -> list[int]:
    """The leaves whose gradient is all zeros here, but not at other arguments."""
    zero = [leaf for leaf in range(len(arrays)) if not any(c.want[leaf].any() for c in comparisons)]
    if not zero:
        return []
    filled = [np.where(a, a, rng.uniform(0.1, 0.9, a.shape)) for a in arrays]  # in most domains
    drawn = [np.asarray(rng.standard_normal(a.shape)) for a in arrays]
    others = [oracle.gradient(each, comparisons[0].cotangents) for each in (filled, drawn)]
    return [leaf for leaf in zero if any(magnitude(other[leaf]).any() for other in others)]


def _may_hide_a_term(findings: Sequence[Finding], precision: Precision) -> bool:
    """Whether an error passed that is more than the result's own rounding, beside a long sum."""
    return precision.dtype.itemsize <= 2 and any(
        max(f.shape, default=0) >= _LONG_AXIS and (f.error or 0) > precision.epsilon
        for f in findings
    )


@np.errstate(all="ignore")
def is_unrepeatable(backward: Callable[[], Sequence[Any]], share: float = 0.05) -> bool:
    """Whether it is random, or adds to a buffer, however much that holds already."""
    calls = [backward() for _ in range(3)]
    for first, second, third in (
        _wide(each) for each in zip(*calls, strict=True) if each[0] is not None
    ):
        step = np.linalg.norm(magnitude(second - first))
        is_steady = np.linalg.norm(magnitude(third - 2 * second + first)) < step / 10
        if is_steady and step > 1e-5 * np.linalg.norm(magnitude(first)):
            return True
    return varies(calls[0], calls[1], share)


def varies(first: Sequence[Any], second: Sequence[Any], share: float) -> bool:
    """Whether two calls differ by more than the order of a parallel sum explains."""
    pairs = (_wide(pair) for pair in zip(first, second, strict=True) if pair[0] is not None)
    return any(
        not np.allclose(a, b, share, share * typical(magnitude(a)), equal_nan=True)
        for a, b in pairs
    )


def _is_visible(comparison: Comparison) -> bool:
    """Whether a gradient of zeros would have failed."""
    pairs = zip(comparison.want, comparison.bounds, strict=True)
    return any((magnitude(want) > bound).any() for want, bound in pairs)


def _wide(arrays: Sequence[np.ndarray]) -> Arrays:
    return [np.asarray(array, np.float64) for array in arrays]


def dense(arrays: Arrays, gradients: Sequence[np.ndarray | None]) -> Arrays:
    """With zeros in place of None."""
    return [np.zeros_like(a) if g is None else g for a, g in zip(arrays, gradients, strict=True)]


def type_mismatches(problem: Problem, gradients: Sequence[np.ndarray | None]) -> list[Finding]:
    findings = []
    for name, array, gradient in zip(problem.names, problem.arrays, gradients, strict=True):
        if gradient is None:
            continue
        cause = None
        if gradient.shape != array.shape:
            cause = f"the gradient has shape {gradient.shape}, not {array.shape}"
            cause += "; sum it over any axes of broadcasting" * (gradient.size > array.size)
        # JAX computes on float64 arguments in float32, unless its x64 mode is on.
        elif not is_float(gradient) or gradient.itemsize < min(array.itemsize, 4):
            cause = f"the gradient has dtype {gradient.dtype}, not {array.dtype}"
        if cause:
            findings.append(Finding(name, array.shape, str(array.dtype), Verdict.FAIL, cause=cause))
    return findings


def _finding(problem: Problem, leaf: int, comparisons: list[Comparison]) -> Finding:
    array = problem.arrays[leaf]
    identity = problem.names[leaf], array.shape, str(array.dtype)
    per = units(array)
    error = max(_relative_error(comparison, leaf, per) for comparison in comparisons)
    for verdict, field in (
        (Verdict.FAIL, "wrong"),
        (Verdict.NOT_FINITE, "undefined"),
        (Verdict.KINK, "alternative"),
    ):
        masks = [getattr(comparison, field)[leaf] for comparison in comparisons]
        if any(mask.any() for mask in masks):
            mask, worst = max(zip(masks, comparisons, strict=True), key=lambda pair: pair[0].sum())
            got, want, bound = worst.got[leaf], worst.want[leaf], worst.bounds[leaf]
            distance = np.nan_to_num(abs(got - want), nan=np.inf)
            index = np.unravel_index(np.argmax(np.where(mask, distance, -1)), array.shape)
            values = float(got[index]), float(want[index]), float(bound[index])
            count = int(np.any(masks, axis=0).sum())
            return Finding(
                *identity,
                verdict,
                error,
                count,
                tuple(map(int, index)),
                *values,
                excess=distance / bound,
            )
    return Finding(*identity, Verdict.PASS, error)


def _relative_error(comparison: Comparison, leaf: int, per: np.ndarray) -> float:
    got, want = comparison.got[leaf], comparison.want[leaf]
    size = magnitude(want)
    scale = size + (neighbouring(size, per) if size.any() else 1)
    errors = abs(got - want) / np.maximum(scale, comparison.bounds[leaf])
    counted = ~(comparison.alternative[leaf] | comparison.undefined[leaf])
    return float(np.max(np.nan_to_num(errors, nan=np.inf, posinf=np.inf), initial=0, where=counted))
