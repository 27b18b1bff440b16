"""Finite differences: a second opinion on autodiff, and the oracle where there is no autodiff."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from msjax.check.cotangents import random_cotangents
from msjax.check.problem import Arrays, Problem
from msjax.check.report import Caveat, Finding, Report, Verdict
from msjax.check.tolerance import Precision, magnitude, typical

type Function = Callable[[Arrays], Arrays]

_MAX_ELEMENTS = 400


def slope(
    function: Function,
    arrays: Arrays,
    cotangents: Arrays,
    leaf: int,
    index: Any,
    epsilon: float = 2.0**-52,
) -> tuple[np.ndarray, float]:
    """The terms that one element of the gradient is the sum of, and that sum's uncertainty.

    There is a term for each element of the outputs, which `function` rounds by `epsilon`.
    """
    origin = float(arrays[leaf][index])
    step = epsilon ** (1 / 3) * max(abs(origin), min(typical(magnitude(arrays[leaf])) or 1, 1))
    step = 2.0 ** np.round(np.log2(step))

    def at(steps: int) -> np.ndarray:
        moved = list(arrays)
        moved[leaf] = arrays[leaf].copy()
        moved[leaf][index] = origin + steps * step
        pairs = zip(function(moved), cotangents, strict=True)
        return np.concatenate([(np.float64(y) * np.float64(c)).ravel() for y, c in pairs])

    far_back, back, here, ahead, far_ahead = map(at, range(-2, 3))
    terms = (8 * (ahead - back) - (far_ahead - far_back)) / (12 * step)
    # The one-sided estimates part at a kink, and wherever the step is too long.
    left = (3 * here - 4 * back + far_back).sum() / (2 * step)
    right = -(3 * here - 4 * ahead + far_ahead).sum() / (2 * step)
    rounding = 4 * epsilon * np.linalg.norm(here[ahead != back]) / step
    return terms, float(abs(left - terms.sum()) + abs(right - terms.sum()) + rounding)


def judge_by_differences(
    name: str, problem: Problem, backward: Callable[[Arrays], Sequence[Any]], seed: int
) -> Report:
    flat = problem.flat(problem.function)
    outputs = flat(*map(jnp.asarray, problem.arrays))
    cotangents = next(random_cotangents(outputs, 1, seed))
    gradients, rng = backward(cotangents), np.random.default_rng(seed)
    function, arrays = _widest(flat, problem.arrays)
    epsilon = max(float(jnp.finfo(array.dtype).eps) for array in (*arrays, *function(arrays)))
    precision = Precision.of([array.dtype for array in (*problem.arrays, *outputs)])

    findings = []
    for leaf, (array, got) in enumerate(zip(problem.arrays, gradients, strict=True)):
        if not array.size:
            continue
        indices = [np.unravel_index(i, array.shape) for i in _sample(array.size, rng)]
        with np.errstate(all="ignore"):
            estimates = [slope(function, arrays, cotangents, leaf, i, epsilon) for i in indices]
        want = np.array([terms.sum() for terms, _ in estimates])
        sizes = np.array([np.linalg.norm(terms) for terms, _ in estimates])
        doubts = np.array([doubt for _, doubt in estimates])
        bounds = doubts + precision.of_terms * (sizes + typical(sizes)) + precision.tiny
        values = np.array([got[i] for i in indices], float)
        sure = doubts <= 0.01 * (sizes + typical(sizes))
        wrong = np.isfinite(bounds) & ~(abs(values - want) <= bounds)
        identity = problem.names[leaf], array.shape, str(array.dtype)
        errors = np.where(sure | wrong, abs(values - want) / (sizes + (typical(sizes) or 1)), 0)
        if wrong.any():
            at = int(np.argmax(np.where(wrong, errors, -1)))
            worst: Any = (
                tuple(map(int, indices[at])),
                float(values[at]),
                float(want[at]),
                float(bounds[at]),
            )
            count = round(wrong.mean() * array.size)
            findings.append(Finding(*identity, Verdict.FAIL, float(errors[at]), count, *worst))
        else:
            verdict = Verdict.PASS if sure.mean() > 0.5 and sizes.any() else Verdict.INCONCLUSIVE
            findings.append(Finding(*identity, verdict, float(errors.max())))
    note = (
        f"autodiff cannot follow the forward, so up to {_MAX_ELEMENTS} elements "
        "of each argument were checked by finite differences"
    )
    verdict = Verdict.worst(*(finding.verdict for finding in findings))
    if verdict is Verdict.FAIL:
        note += "; if the forward iterates to a tolerance, small errors may come from that"
    if any(array.size > _MAX_ELEMENTS for array in arrays):
        note = Caveat(note)
    return Report(name, verdict, tuple(findings), seed, 1, (note,), oracle="differences")


def _sample(size: int, rng: np.random.Generator) -> np.ndarray:
    """Flat positions, with the first and the last: between them they lie on every border."""
    inner = 1 + rng.permutation(max(size - 2, 0))[: _MAX_ELEMENTS - 2]
    return np.union1d(inner, [0, size - 1])


def _widest(flat: Callable[..., Any], arrays: Arrays) -> tuple[Function, Arrays]:
    """The function on float64 arguments if it takes them, and compiled if it can be traced."""

    def run(function: Callable[..., Any], arrays: Arrays) -> Arrays:
        with jax.enable_x64(any(array.dtype == "float64" for array in arrays)):
            return list(map(np.asarray, function(*map(jnp.asarray, arrays))))

    wide, compiled = [np.array(array, np.float64) for array in arrays], jax.jit(flat)
    for function, given in (compiled, wide), (flat, wide), (compiled, arrays):
        with suppress(TypeError, ValueError, jax.errors.JaxRuntimeError):
            run(function, given)
            return partial(run, function), given
    return partial(run, flat), arrays
