"""Outputs that a backward leaves out, such as a statistic beside the result."""

from collections.abc import Callable
from contextlib import suppress

import numpy as np

from msjax.check.cotangents import random_cotangents
from msjax.check.problem import MalformedGradients
from msjax.check.pytorch import TorchBackward
from msjax.check.report import Caveat, Report
from msjax.check.subject import Subject

_MOST_OUTPUTS = 16


def reconsidered(
    subject: Subject, failed: Report, check: Callable[[Subject], Report]
) -> tuple[Subject, Report]:
    """If only such outputs fail, the report says so. Those that PyTorch detaches then pass."""
    if not (ignored := _ignored(subject)):
        return subject, failed
    rest = subject._replace(unweighted=ignored)
    report, named = check(rest), f"float output {', '.join(map(str, ignored))}"
    if isinstance(subject.backward, TorchBackward) and subject.backward.detached == ignored:
        return rest, report.with_note(Caveat(f"{named} is detached, and was not checked"))
    note = (
        f"the gradient ignores {named} and is right for the others; if it is meant to, "
        "leave that out of the forward's result"
    )
    return subject, failed.with_note(note) if report.ok else failed


def _ignored(subject: Subject) -> tuple[int, ...]:
    """The outputs whose cotangents add nothing to any gradient, unless that is all of them."""
    if subject.recorded:
        return ()
    problem = subject.problem()
    outputs = problem.output_types()
    if not 1 < len(outputs) <= _MOST_OUTPUTS:
        return ()
    drawn = next(random_cotangents(outputs, 1, 0))

    def is_ignored(output: int) -> bool:
        alone = [c if i == output else np.zeros_like(c) for i, c in enumerate(drawn)]
        return not any(g is not None and g.any() for g in subject.gradients(problem, alone))

    with suppress(MalformedGradients):  # which is the failure
        ignored = tuple(filter(is_ignored, range(len(outputs))))
        return ignored if len(ignored) < len(outputs) else ()
    return ()
