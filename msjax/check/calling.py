"""Explains a failure or an error by how the user's functions take their arguments."""

import inspect
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import jax
import numpy as np

from msjax.check.cotangents import random_cotangents
from msjax.check.diagnosis import IGNORED_COTANGENT
from msjax.check.numpy_forward import NumpyForward
from msjax.check.problem import is_float, parameter_names, signature
from msjax.check.pytorch import TorchBackward
from msjax.check.report import Report, Verdict
from msjax.check.subject import Subject
from msjax.errors import ArgumentError

# JAX and PyTorch have no error class for each other's arrays, but name what they got.
_SIGNS_OF_MIXING = "Tracer", "must be Tensor, not jax", "Got tensor(", "type <class 'torch.Tensor'>"
_TORCH_CALL = (
    "give the gradient to check; for a PyTorch function f, call "
    "check_gradient(torch_forward(f), args, backward=torch_backward(f)), from msjax.check"
)
_REFERENCE_IS_JAX = (
    "the reference must be written in jax.numpy, or else wrapped: NumPy or C code in "
    "msjax.check.numpy_forward, PyTorch's in torch_forward with backward=torch_backward(function). "
    "Convert a tensor that JAX code closes over with .numpy()"
)


def refuse_wrong_kinds(subject: Subject, is_transformed: bool) -> None:
    """PyTorch or NumPy code in a place that would not check it."""
    reference = subject.reference
    if _is_autograd_function(reference):
        raise ArgumentError(_REFERENCE_IS_JAX)
    if _is_autograd_function(subject.backward):
        raise ArgumentError("backward is a class or its `apply`; wrap it in torch_backward")
    if subject.backward is subject.candidate is subject.recorded is None:
        if tensors_in(subject.args):
            raise ArgumentError(_TORCH_CALL)
        if isinstance(reference, NumpyForward):
            raise ArgumentError("give the gradient to check, as backward, candidate or recorded")
    if isinstance(reference, NumpyForward) and is_transformed:
        raise ArgumentError(
            "`under` is for JAX code, and cannot transform this reference; "
            "for PyTorch's second order, see torch.autograd.gradgradcheck"
        )


def _is_autograd_function(function: Any) -> bool:
    owner = getattr(inspect.unwrap(function), "__self__", None)
    return isinstance(function, type) or hasattr(owner, "setup_context")


def mixes_frameworks(error: Exception) -> bool:
    """Whether NumPy or PyTorch met one of JAX's tracers, or JAX a tensor."""
    return not isinstance(error, ArgumentError) and (
        any(sign in str(error) for sign in _SIGNS_OF_MIXING)
        or isinstance(error, jax.errors.TracerArrayConversionError)
        or isinstance(error.__cause__, jax.errors.ConcretizationTypeError)  # from y[i] = x
    )


def tensors_in(args: Any) -> list[Any]:
    return [leaf for leaf in jax.tree.leaves(args) if hasattr(leaf, "detach")]


def mistakes(subject: Subject, report: Report, check: Callable[[Subject], Report]) -> Iterator[str]:
    """Notes for the report of a failed check."""
    if subject.backward is None:
        yield from _loss_for_a_cotangent(subject, check)
        return
    yield from _wrong_order(subject)
    yield from _extra_outputs(subject)
    if any(each.verdict is Verdict.FAIL and each.index is None for each in report.findings):
        yield from _several_cotangents(subject)  # NumPy broadcasts a tuple of them silently
    if any(finding.cause == IGNORED_COTANGENT for finding in report.findings):
        yield from _for_a_cotangent_of_one(subject, check)
    problem = subject.problem()
    pairs = zip(problem.names, problem.arrays, strict=True)
    if strided := [name for name, array in pairs if not array.flags.c_contiguous]:
        dense = problem.with_arrays([np.array(array, order="C") for array in problem.arrays])
        if check(subject._replace(args=dense.args)).ok:
            yield f"it passes on a contiguous copy of {', '.join(strided)}: strides are ignored"


def stale_state(subject: Subject, edge: Subject) -> Iterator[str]:
    """A note for an edge that fails because the backward never saw its arguments."""
    if edge.backward is None:
        return

    def gradients(each: Subject) -> list[Any]:
        problem = each.problem()
        return [*each.gradients(problem, next(random_cotangents(problem.output_types(), 1, 0)))]

    if all(map(np.array_equal, gradients(subject), gradients(edge), strict=True)):
        yield (
            "the gradient did not change with the arguments; if the backward reads what a layer "
            "stored, give forward=lambda *args: (layer.forward(*args), None)"
        )


@contextmanager
def errors_explained(subject: Subject) -> Iterator[None]:
    """A backward that expects other arguments may raise in its own code."""
    try:
        yield
    except Exception as error:
        for note in _wrong_order(subject):
            error.add_note(note)
        with suppress(Exception):  # the first error is the one to show
            for note in itertools.chain(_extra_outputs(subject), _several_cotangents(subject)):
                error.add_note(note)
        raise


def not_in_jax(subject: Subject) -> str:
    """Which function failed on JAX's tracers, and what to do about it."""
    problem = subject.problem()
    try:
        problem.output_types()
    except TypeError, AttributeError, IndexError, ValueError:
        return _REFERENCE_IS_JAX
    if subject.candidate:
        return "a candidate must be JAX; give other code as backward=, or by torch_backward"
    if isinstance(subject.backward, TorchBackward):
        return "`under` is for JAX code, and cannot transform PyTorch's"
    return "a backward gets JAX arrays if the arguments are, and with `under` must be JAX code"


def _for_a_cotangent_of_one(subject: Subject, check: Callable[[Subject], Report]) -> Iterator[str]:
    """The gradient of a scalar loss is often written without its cotangent."""
    problem = subject.problem()
    outputs = problem.output_types()
    if [output.shape for output in outputs] != [()]:
        return
    one = np.ones((), outputs[0].dtype)
    report = check(subject._replace(backward=None, recorded=(one, subject.given(problem, [one]))))
    if report.ok:
        yield "it is right for a cotangent of 1, so multiply it by the cotangent"
    for each in report.findings:
        if each.verdict is Verdict.FAIL:
            yield f"{each.name} is wrong for a cotangent of 1 too: {each.cause}"


def _loss_for_a_cotangent(subject: Subject, check: Callable[[Subject], Report]) -> Iterator[str]:
    cotangent, gradients = subject.recorded or (1, ())
    is_number = is_float(cotangent) and not np.ndim(cotangent) and cotangent != 1
    if is_number and check(subject._replace(recorded=(1.0, gradients))).ok:
        yield "it is right for a cotangent of 1: recorded starts with that, not with the loss"


def _extra_outputs(subject: Subject) -> Iterator[str]:
    if subject.forward is None:
        return
    problem = subject.problem()
    if len(wanted := problem.output_types()) > (count := len(subject.own_outputs(problem))):
        yield (
            f"the reference returns {len(wanted)} arrays and the forward's output has {count}; "
            "the reference must return the output alone, without the residuals"
        )


def _several_cotangents(subject: Subject) -> Iterator[str]:
    if subject.backward and not subject.forward and not isinstance(subject.backward, TorchBackward):
        count = len(subject.problem().output_types())
        if count > 1:
            yield (
                f"the reference returns {count} arrays, so the cotangent holds {count} too; "
                "if some are residuals, return the output alone and see forward="
            )


def _wrong_order(subject: Subject) -> Iterator[str]:
    if subject.backward is None or not isinstance(subject.args, tuple | list):
        return
    (first,) = parameter_names(subject.backward, 1)
    names = parameter_names(subject.reference, len(subject.args))
    passed = ["cotangent", *["residuals"] * bool(subject.forward), *names]
    call = f"the call is backward({', '.join(passed)})"
    if first.isidentifier() and first in names:
        yield f"the backward starts with {first}, but {call}"
    elif subject.forward and not _takes(subject.backward, len(passed)):
        yield f"{call}; if the residuals are enough, end its parameters with *_"
    elif not _takes(subject.backward, len(passed)):
        yield (
            f"{call}; wrap a layer's as `lambda dy, *_: layer.backward(dy)`, and "
            "if it takes a cache from the forward, see forward="
        )


def _takes(function: Callable[..., Any], count: int) -> bool:
    try:
        signature(function).bind(*range(count))
    except TypeError:
        return False
    except ValueError:  # a built-in may have no signature
        pass
    return True
