"""Harder variants of a check: edge or nearby inputs, JAX's transformations, and smaller shapes."""

import dataclasses
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from msjax.check.cotangents import random_cotangents
from msjax.check.differences import scales
from msjax.check.problem import Arrays, Problem, copy_with_strides, is_float
from msjax.check.report import Caveat, Report, Verdict
from msjax.check.rewrite import without_rules
from msjax.check.subject import Subject
from msjax.check.tolerance import magnitude, typical

EDGES = ("ties", "zeros", "zero_row", "offset", "infinities")
_ZERO_ROW, _INFINITIES = "with a row of zeros", "with infinities"
TRANSFORMATIONS = ("jit", "vmap", "second_order")


def variants(
    subject: Subject, edges: Collection[str], under: Collection[str], seed: int
) -> Iterator[tuple[str, Subject]]:
    problem = subject.problem()
    if edges:
        for edge, label, arrays in _edge_inputs(problem.arrays, np.random.default_rng(seed)):
            if edge in edges:
                yield label, subject._replace(args=problem.with_arrays(arrays).args)
    if under:
        yield from _transformed(subject, problem.narrowed(), under, seed)


def off_the_kinks(subject: Subject, report: Report, check: Callable[[Subject], Report]) -> Report:
    """Differences show no slope at a kink, as for a zero bias before a ReLU. So move off it."""
    has_failed = report.verdict is Verdict.FAIL
    unclear = [
        each.name
        for each in report.findings
        if (each.unclear > 0.5 if has_failed else each.verdict is Verdict.INCONCLUSIVE)
    ]
    if not unclear or subject.recorded:
        return report
    problem, rng = subject.problem(), np.random.default_rng(report.seed)
    moved = list(map(copy_with_strides, problem.arrays))
    for name, array in zip(problem.names, moved, strict=True):
        if name in unclear:  # upwards, since a domain may end at zero
            array[...] = array + scales(array) * rng.uniform(0.02, 0.05, array.shape)
    with suppress(Exception):  # outside the domain
        other = check(subject._replace(args=problem.with_arrays(moved).args))
        # A failure stands, but many more wrong elements show its cause better.
        before, after = (sum(each.count for each in one.findings) for one in (report, other))
        if (
            other.verdict is Verdict.FAIL and after > 2 * before
            if has_failed
            else other.verdict in (Verdict.PASS, Verdict.FAIL)
        ):
            note = f"no clear slope in {', '.join(unclear)}, as at a kink"
            return other.with_note(Caveat(f"{note}: this report is for slightly larger values"))
    return report


def concluded(label: str, report: Report) -> Report:
    """A variant's report, given that the plain check passed."""
    is_undefined = any(finding.verdict is Verdict.NOT_FINITE for finding in report.findings)
    if is_undefined and label == _INFINITIES:
        # They lie outside the function's domain, so NaN may spread to other arguments too.
        return dataclasses.replace(report, verdict=Verdict.NOT_FINITE)
    if label != _ZERO_ROW:
        return report
    cause = "a row of zeros is mishandled: look at an epsilon, or at a division by a norm"
    findings = (
        dataclasses.replace(f, cause=cause) if f.verdict is Verdict.FAIL else f
        for f in report.findings
    )
    return dataclasses.replace(report, findings=tuple(findings))


def _edge_inputs(arrays: Arrays, rng: np.random.Generator) -> Iterator[tuple[str, str, Arrays]]:
    """Each edge's name, its label in a report, and its arguments."""

    def each(change: Callable[[Any], Any], only_first: bool = False) -> Arrays:
        chosen = arrays[:1] if only_first else arrays
        changed = [np.asarray(change(np.float64(array)), array.dtype) for array in chosen]
        return changed + arrays[len(chosen) :]

    def tied(array: Any) -> Any:
        unit = 2.0 ** np.round(np.log2(typical(magnitude(np.asarray(array))) or 1))
        levels = np.minimum(np.ceil(abs(array) / unit), 2)  # so that the extremes tie too
        return np.copysign(levels, array) * unit

    def sprinkled(value: float, share: float, array: Any) -> Any:
        return np.where(rng.random(np.shape(array)) < share, value, array)

    def with_zero_row(array: Any) -> Any:
        flat = np.arange(array.size).reshape(array.shape)
        return np.where(flat < np.shape(array)[-1], 0, array)

    yield "ties", "with ties", each(tied)
    yield "zeros", "with zeros", each(partial(sprinkled, 0, 0.5))
    if arrays[0].ndim > 1:  # as of a padding token, where a norm is zero
        yield "zero_row", _ZERO_ROW, each(with_zero_row, only_first=True)
    # An offset or an infinity belongs in the data, which is usually first, and not in a weight.
    offset = min(1e4, float(jnp.finfo(arrays[0].dtype).eps) ** -0.5)
    for label, shift in ("with a large offset", offset), ("with a large negative offset", -offset):
        yield "offset", label, each(partial(np.add, shift), only_first=True)
    yield "infinities", _INFINITIES, each(partial(sprinkled, -np.inf, 0.1), only_first=True)


def _transformed(
    subject: Subject, problem: Problem, under: Collection[str], seed: int
) -> Iterator[tuple[str, Subject]]:
    plain = without_rules(subject.reference, problem) if subject.tests_own_rules else None
    reference = problem.flat(plain or subject.reference)
    tested = _differentiable(subject, problem, reference)
    arrays = tuple(map(jnp.asarray, problem.arrays))

    def both(transform: Callable[[Any], Any], args: Any = arrays) -> Subject:
        if subject.by_differences:
            return Subject(transform(tested), args, by_differences=True, names=problem.names)
        return Subject(transform(reference), args, candidate=transform(tested), names=problem.names)

    if "jit" in under:
        yield "under jit", both(jax.jit)
    if "vmap" in under:
        every = tuple(range(len(arrays)))
        for mapped in dict.fromkeys([every, *((leaf,) for leaf in every)]):
            axes = [0 if leaf in mapped else None for leaf in every]
            args = [
                a if axis is None else jnp.stack([a, a * 0.75, a * 0.5])
                for a, axis in zip(arrays, axes, strict=True)
            ]
            names = ", ".join(problem.names[leaf] for leaf in mapped)
            yield f"under vmap over {names}", both(partial(jax.vmap, in_axes=axes), args)
    if "second_order" in under:
        weights = next(random_cotangents(jax.eval_shape(tested, *arrays), 1, seed))

        def gradient_of(function: Callable[..., Any]) -> Callable[..., Any]:
            def gradient(*arrays: Any) -> Any:
                outputs, pull = jax.vjp(function, *arrays)
                # A cotangent that varies keeps a linear function's second order from vanishing.
                return pull([w * (1 + jnp.tanh(y)) for w, y in zip(weights, outputs, strict=True)])

            return gradient

        yield "at second order", both(gradient_of)


def _differentiable(
    subject: Subject, problem: Problem, reference: Callable[..., Any]
) -> Callable[..., Any]:
    """The gradient under test as a function of the floats that JAX can transform."""
    backward = subject.backward
    if backward is None:
        return problem.flat(subject.candidate or subject.reference)

    def pull(arrays: Any, cotangents: Any) -> tuple[Any, ...]:
        args = problem.arguments(arrays)
        gradients = problem.gradient_leaves(
            backward(problem.cotangent(cotangents), *subject.residuals(args), *args)
        )
        pairs = zip(arrays, gradients, strict=True)
        return tuple(jnp.zeros_like(a) if g is None else g.astype(a.dtype) for a, g in pairs)

    def tied_together(*arrays: Any) -> list[Any]:
        # JAX mishandles a custom_vjp with an output that is not batched, so all must be.
        nothing = sum(jnp.where(False, array, 0).sum() for array in arrays)
        return [output + jnp.asarray(nothing, output.dtype) for output in reference(*arrays)]

    wrapped = jax.custom_vjp(tied_together)
    wrapped.defvjp(lambda *arrays: (tied_together(*arrays), arrays), pull)
    return wrapped


def smallest_failure(subject: Subject, check: Callable[[Subject], Report]) -> str:
    """Halve sizes while the check still fails. Axes of equal size shrink together."""

    def cut(size: int, leaf: Any) -> Any:
        if not getattr(leaf, "shape", ()):
            return leaf
        part = leaf[tuple(slice(-(-n // 2) if n == size else n) for n in leaf.shape)]
        return part if isinstance(part, jax.Array) else np.array(part)  # with no gaps

    def fails(smaller: Subject) -> bool:
        try:
            report = check(smaller)
        except Exception:  # the functions do not take these shapes
            return False
        return any(f.verdict is Verdict.FAIL and f.index is not None for f in report.findings)

    stuck = {0, 1}
    whole = subject = subject._replace(args=subject.problem().args)
    while sizes := {*np.shape(a) for a in jax.tree.leaves(subject.args) if is_float(a)} - stuck:
        smaller = subject._replace(args=jax.tree.map(partial(cut, max(sizes)), tuple(subject.args)))
        if fails(smaller):
            subject = smaller
        else:
            stuck.add(max(sizes))
    if subject is whole:
        return "no smaller shape fails, or the functions take none"
    shapes = (
        f"{name}[{', '.join(f':{size}' for size in leaf.shape)}]"
        for name, leaf in subject.problem().named_leaves()
        if getattr(leaf, "shape", ())
    )
    return f"the smallest leading parts of the arguments that still fail: {', '.join(shapes)}"
