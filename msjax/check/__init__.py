"""Compares any backward pass with autodiff of its forward. It knows no op and no file."""

import dataclasses
import warnings
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import jax
import numpy as np

from msjax.check import calling, side_outputs, stress
from msjax.check.numpy_forward import numpy_forward
from msjax.check.pytorch import TorchBackward, on_tensors, torch_backward, torch_forward
from msjax.check.report import Caveat, Finding, Report, Verdict
from msjax.check.stateful import restoring
from msjax.check.subject import Subject
from msjax.errors import ArgumentError

__all__ = [
    "Finding",
    "Report",
    "Verdict",
    "assert_gradient",
    "check_gradient",
    "numpy_forward",
    "torch_backward",
    "torch_forward",
]

_NOT_TRACEABLE = (
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerIntegerConversionError,
)


def check_gradient(
    reference: Callable[..., Any],
    args: Sequence[Any],
    *,
    backward: Callable[..., Any] | None = None,
    forward: Callable[..., Any] | None = None,
    candidate: Callable[..., Any] | None = None,
    recorded: tuple[Any, Sequence[Any]] | None = None,
    seed: int = 0,
    cotangents: int = 3,
    edges: bool | Collection[str] = False,
    under: Collection[str] = (),
    shrink: bool = False,
) -> Report:
    """Compare a gradient with float64 autodiff of `reference(*args)`, element by element.

    Give one of `backward`, `candidate` and `recorded`. With none, the custom derivative rules
    in `reference` are checked against its own forward.

    Args:
        reference: A function that works under `jax.jit`, or one from `numpy_forward` or
            `torch_forward`. Arguments and outputs may be pytrees.
        args: Its arguments. Those that are not floating-point get no gradient.
        backward: Any callable `backward(cotangent, *args)` that returns a tuple with one
            gradient per argument. None stands for zeros.
        forward: For a backward that takes residuals: `forward(*args)` returns
            `(output, residuals)`, and then the call is `backward(cotangent, residuals, *args)`.
        candidate: A function that JAX can differentiate, say through a `custom_vjp`.
        recorded: `(cotangent, gradients)`, as arrays captured elsewhere.
        seed: Decides the random cotangents.
        cotangents: How many to draw. Each of several outputs also gets one to itself.
        edges: Also check with "ties", "zeros", "zero_row", "offset" and "infinities" in the
            arguments: with all of them if True, or with those named.
        under: Also check under "jit", "vmap" and "second_order", for JAX code.
        shrink: After a failure, look for smaller shapes that still fail.
    """
    if sum(form is not None for form in (backward, candidate, recorded)) > 1:
        raise ArgumentError("give only one of backward, candidate and recorded")
    if forward is not None and backward is None:
        raise ArgumentError("forward provides the residuals for a backward, and there is none")
    if recorded is not None and not (isinstance(recorded, tuple | list) and len(recorded) == 2):
        raise ArgumentError("recorded is (cotangent, gradients); for a loss, the cotangent is 1.0")
    if recorded is not None and (edges or under or shrink):
        raise ArgumentError("recorded arrays cannot be rerun for edges, under or shrink")
    if tensors := calling.tensors_in(args):
        backward, forward = (on_tensors(each, tensors[0].device) for each in (backward, forward))
    is_torch = bool(tensors) or isinstance(backward, TorchBackward)
    subject = Subject(reference, args, backward, forward, candidate, recorded, is_torch)
    calling.refuse_wrong_kinds(subject, bool(under))
    if cotangents < 1 or seed < 0:
        raise ArgumentError(
            f"need a cotangent and a seed of 0 or more, got {cotangents} and {seed}"
        )
    edges, under = (
        _chosen("edges", edges, stress.EDGES),
        _chosen("under", under, stress.TRANSFORMATIONS),
    )

    try:
        with restoring(subject) as own:
            report = _check(
                own,
                partial(Subject.check, seed=seed, count=cotangents),
                partial(stress.variants, edges=edges, under=under, seed=seed),
                shrink,
            )
    except _NOT_TRACEABLE as error:
        raise ArgumentError(
            "the reference must work under jax.jit, so its shapes and its Python branches cannot "
            "depend on the arguments' values; so must a kernel, but only with `under`. "
            "For any other reference, see msjax.check.numpy_forward"
        ) from error
    except (TypeError, AttributeError, IndexError, ValueError) as error:
        if not calling.mixes_frameworks(error):
            raise
        raise ArgumentError(calling.not_in_jax(subject)) from error
    if report.ok and report.oracle == "itself" and candidate is None:
        warnings.warn(
            f"{report.name} has no custom rule of yours, so only JAX's gradient was checked; "
            "give the one to check as backward, candidate or recorded",
            stacklevel=2,
        )
    return report


def _chosen(option: str, value: bool | Collection[str], names: Collection[str]) -> set[str]:
    if not isinstance(value, Iterable):
        return set(names if value else ())
    chosen = {value} if isinstance(value, str) else set(value)
    if unknown := chosen.difference(names):
        raise ArgumentError(f"{option} takes {', '.join(names)}; got {sorted(unknown)}")
    return chosen


def _check(
    subject: Subject,
    check: Callable[[Subject], Report],
    variants: Callable[[Subject], Iterable[tuple[str, Subject]]],
    shrink: bool,
) -> Report:
    with calling.errors_explained(subject):
        report = check(subject)
    if report.verdict is Verdict.FAIL:
        subject, report = side_outputs.reconsidered(subject, report, check)
    if report.oracle == "differences" and not report.ok:
        report = stress.off_the_kinks(subject, report, check)
    notes = list(calling.mistakes(subject, report, check)) if report.verdict is Verdict.FAIL else []
    subject = subject._replace(by_differences=report.oracle == "differences")
    if report.ok:
        for label, variant in variants(subject):
            if refusal := variant.refusal():
                notes.append(f"{label}: skipped, since the forward raises {refusal}")
                continue
            other = stress.concluded(label, _check_variant(label, variant, check))
            limits = [n for n in other.notes if isinstance(n, Caveat) and n not in report.notes]
            notes.append("; ".join([f"{label}: {other.verdict}", *limits]))
            if other.verdict is Verdict.FAIL:
                notes += calling.stale_state(subject, variant)
                subject, report = variant, dataclasses.replace(other, name=f"{report.name} {label}")
                break
    if shrink and report.verdict is Verdict.FAIL:
        notes.append(stress.smallest_failure(subject, check))
    return dataclasses.replace(report, notes=(*report.notes, *notes))


@np.errstate(all="ignore")  # the infinities are ours, so they must not warn in the user's code
def _check_variant(label: str, variant: Subject, check: Callable[[Subject], Report]) -> Report:
    try:
        return check(variant)
    except Exception as error:
        # A kernel may refuse what lies outside the function's domain.
        with suppress(Exception):  # the first error is the one to show
            alone = check(Subject(variant.reference, variant.args))
            if alone.verdict is Verdict.NOT_FINITE:
                return alone
        error.add_note(f"The plain check passed; this is from the one {label}.")
        raise


def assert_gradient(reference: Callable[..., Any], args: Sequence[Any], **options: Any) -> None:
    """As `check_gradient`, but raise an AssertionError with the report unless it is ok.

    A note that weakens a pass becomes a warning.
    """
    __tracebackhide__ = True  # pytest then points at the caller
    if not (report := check_gradient(reference, args, **options)).ok:
        raise AssertionError(str(report))
    for note in report.notes:
        if isinstance(note, Caveat):
            warnings.warn(f"{report.name}: {note}", stacklevel=2)
