"""Says why a gradient failed against finite differences, and what a pass leaves open."""

import math
from collections.abc import Iterator

import numpy as np

from msjax.check.diagnosis import IGNORED_COTANGENT, NO_GRADIENT, Evidence
from msjax.check.observed import SINGLE, Observed
from msjax.check.probing import SAMPLE, WHOLE, Outcome
from msjax.check.report import Caveat, Verdict
from msjax.check.tolerance import Precision
from msjax.check.widening import Widened

_LONG_AXIS = 256  # where float32 may hide a slip such as n - 1 for n
_UNUSED = "the forward does not change with {}: it is flat here, or reads a copy of its own"
_BLUR = "because of kinks, ties or the forward's rounding"


def causes(outcome: Outcome, observed: Observed, leaf: int) -> Iterator[str]:
    """Of a failure, the likeliest first."""
    finding = outcome.finding
    if observed.results[leaf] is None:
        yield NO_GRADIENT
    if observed.ignores_cotangent(leaf):
        yield IGNORED_COTANGENT
    if finding.cause:
        yield finding.cause
    if outcome.failure is None:
        return
    positions, found, terms = outcome.failure
    if not found.want.any() and np.isfinite(found.got).all():
        yield _UNUSED.format("this argument")
    if not found.wrong.any():
        return
    for name, other in zip(observed.problem.names, observed.gots, strict=True):
        if other.shape == finding.shape and found.fits(other.flat[positions]):
            yield f"its gradient was returned for {name}: the results are swapped"
    shape = finding.shape if math.prod(finding.shape) <= WHOLE else (-1,)
    largest = observed.largest[leaf].flat[positions].reshape(shape)
    evidence = Evidence(found.shaped(shape, observed.cotangents), 0, finding, largest)
    yield from evidence.causes(terms, finding.tolerance or 0, [], [finding.name])


def notes(outcomes: list[Outcome], precision: Precision, forward: Widened) -> Iterator[str]:
    yield "checked by finite differences, whose own noise the errors include"
    limits = [*_limits(outcome, precision) for outcome in outcomes]
    yield from limits
    for dtype in forward.hidden:
        is_felt = forward.epsilon > SINGLE
        effect = "blurs its differences" if is_felt else "lets errors of some percent pass"
        yield Caveat(
            f"the forward {'computes in' if is_felt else 'stores'} {dtype} inside, which {effect}: "
            "also check it without that cast or autocast"
        )
    is_narrow = any(array.dtype != "float64" for array in forward.arrays)
    if is_narrow and (limits or any(o.finding.verdict is Verdict.INCONCLUSIVE for o in outcomes)):
        yield (
            "the forward does not work in float64, which would sharpen the check; "
            "for a PyTorch module, call .double() on it and on its inputs"
        )
    longest = max(max(outcome.finding.shape, default=0) for outcome in outcomes)
    is_passed = all(outcome.finding.verdict.ok for outcome in outcomes)
    if is_passed and not limits and forward.epsilon >= SINGLE and longest >= _LONG_AXIS:
        yield Caveat(f"an error of 1 part in {longest} can hide here: check a small shape too")
    failures = [each.finding for each in outcomes if each.finding.verdict is Verdict.FAIL]
    if any(math.prod(failure.shape) > WHOLE for failure in failures):
        yield f"above {WHOLE:,} elements, a count is a rough estimate from {SAMPLE} of them"
    if failures and all(failure.error < 0.02 and not failure.cause for failure in failures):
        yield "errors this small come from a missing small term, or from a solver's tolerance"


def _limits(outcome: Outcome, precision: Precision) -> Iterator[str]:
    name, is_ok = outcome.finding.name, outcome.finding.verdict.ok
    if is_ok and outcome.is_coarse(precision):
        yield Caveat(
            f"in {name}, errors below about {100 * outcome.resolution:.1f}% would pass: "
            "take fewer elements, keep the forward in float64, or improve its conditioning"
        )
    if outcome.may_undercount:
        yield f"in {name}, another {outcome.unclear:.0%} may be wrong too, by less than the noise"
    if outcome.is_unused:
        yield Caveat(f"{_UNUSED.format(name)}; its gradient was only compared with zero")
    if is_ok and outcome.unclear:
        note = f"about {100 * outcome.unclear:.2g}% of {name} could not be judged, {_BLUR}"
        yield Caveat(note) if outcome.unclear > 0.05 else note
    if is_ok and not outcome.is_covered:
        yield Caveat(f"only {SAMPLE} elements of {name} were checked, {_BLUR}")
