"""Chooses the fastest algorithm on a CPU for each pass of a convolution, by its shape."""

import math
from typing import Any, Literal

from jax import lax

from msjax.ops.conv import adjoint, depthwise, pixels, products, xla
from msjax.ops.conv.problem import Problem
from msjax.ops.conv.winograd import Winograd
from msjax.ops.conv.xla import NARROW

type Pass = Literal["forward", "grad_input", "grad_filter"]

WINOGRAD = {"winograd2": Winograd(2), "winograd4": Winograd(4)}
ALGORITHMS: dict[str, Any] = {
    "xla": xla,
    "products": products,
    "adjoint": adjoint,
    "pixels": pixels,
    "depthwise": depthwise,
    **WINOGRAD,
}
NEEDS = {
    "adjoint": "a stride of 1",
    "depthwise": f"at most {depthwise.MAX_INPUTS} input channels per group",
    "winograd2": "a 3x3 or 5x5 filter, with a stride and a dilation of 1",
    "winograd4": "a 3x3 filter, with a stride and a dilation of 1",
}

_MAX_UNROLLED_TAPS = 169
# In multiply-adds of a large matrix product: what it costs to move one float through a Winograd
# transform, to start a Winograd pass at all, and to do one multiply-add directly.
_TRANSFORM_COST, _START_COST = 50, 10**7
_DIRECT_COST, _SLOW_DIRECT_COST = 1.2, 1.9
# Below this many multiply-adds, rearranging the arrays costs more than it saves.
_MIN_REARRANGED_WORK = 10**6


def applies(algorithm: str, problem: Problem) -> bool:
    if algorithm in WINOGRAD:
        return WINOGRAD[algorithm].applies(problem.window)
    if algorithm == "adjoint":
        return problem.window.stride == (1, 1)
    return algorithm != "depthwise" or problem.inputs <= depthwise.MAX_INPUTS


def fastest_on_cpu(which: Pass, problem: Problem) -> str:
    taps, inputs = problem.window.tap_count, problem.inputs
    if taps > _MAX_UNROLLED_TAPS:
        return "xla"
    if problem.groups > 1 and applies("depthwise", problem) and inputs * taps <= _MAX_UNROLLED_TAPS:
        return "depthwise"
    if taps == 1:
        return "products"
    if xla.is_wide_row(problem) and (which != "grad_input" or problem.window.stride[1] == 1):
        return "xla"
    if winograd := _paying_winograd(which, problem):
        return winograd
    if inputs == 1 and problem.outputs <= {"forward": 8, "grad_input": 1}.get(which, 0):
        return "depthwise"
    if _adjoint_pays(which, problem) and products.fits(problem.reversed()):
        return "adjoint"
    if _merging_pays(which, problem) and _patches_fit(which, pixels.merged(problem)):
        return "pixels"
    return "products" if _products_pay(which, problem) and _patches_fit(which, problem) else "xla"


def _merging_pays(which: Pass, problem: Problem) -> bool:
    columns, inputs, outputs = problem.window.columns, problem.inputs, problem.outputs
    if problem.groups > 1 or columns.dilation > 1 or columns.kernel <= 2 * columns.stride:
        return False
    if problem.multiply_adds < _MIN_REARRANGED_WORK:
        return False
    if which == "forward":
        return inputs <= 4 and outputs <= NARROW
    return inputs < 12 if which == "grad_input" else inputs == 1 and outputs <= 8


def _adjoint_pays(which: Pass, problem: Problem) -> bool:
    if not applies("adjoint", problem) or 2 * problem.outputs > problem.inputs:
        return False
    if problem.multiply_adds < _MIN_REARRANGED_WORK:
        return False
    if which == "forward":
        return problem.outputs <= NARROW and problem.window.tap_count <= 9
    return which == "grad_filter" or problem.inputs < 32


def _products_pay(which: Pass, problem: Problem) -> bool:
    """XLA's convolution needs no patches, which cost the more, the fewer outputs share them.

    But it is slow for few channels, for very many and for few pixels. It multiplies the zeros
    that a stride leaves in dy, and sums a filter's gradient over a small batch poorly.
    """
    window, inputs, outputs = problem.window, problem.inputs, problem.outputs
    strided, is_shared = window.stride != (1, 1), outputs >= min(inputs, 64)
    has_few_pixels = math.prod(problem.y_shape[:3]) <= 256 or any(a.size < a.extent for a in window)
    if is_shared and (inputs >= 256 or (inputs > NARROW and has_few_pixels)):
        return True
    if which == "grad_input":
        return strided or (inputs < 8 and problem.multiply_adds >= _MIN_REARRANGED_WORK)
    if which == "grad_filter":
        return strided and (inputs >= 32 or inputs <= 4 or problem.batch < 8)
    return (strided and inputs >= 96 and is_shared) or (inputs <= 4 and outputs < 32)


def _patches_fit(which: Pass, problem: Problem) -> bool:
    if which == "grad_filter" and problem.inputs > 8:
        return True  # it can go tap by tap
    return products.fits(problem, copies=1 if which == "grad_input" else 2)


def _paying_winograd(which: Pass, problem: Problem) -> str | None:
    pairs, channels = problem.inputs * problem.outputs, problem.inputs + problem.outputs

    def cost(name: str) -> float:
        variant, window = WINOGRAD[name], problem.window
        if not variant.applies(window) or not variant.fits(problem):
            return math.inf
        tiles = problem.batch * math.prod(variant.counts(window))
        per_point = tiles * pairs + _TRANSFORM_COST * (tiles * channels + pairs)
        return _START_COST + problem.groups * variant.side(window) ** 2 * per_point

    is_wide = max(problem.inputs, problem.outputs) > NARROW
    is_slow = is_wide and which == "grad_filter"
    direct = problem.multiply_adds * (_SLOW_DIRECT_COST if is_slow else _DIRECT_COST)
    best = min(WINOGRAD, key=cost)
    return best if cost(best) < direct and not _wants_highest(problem.precision) else None


def _wants_highest(precision: lax.PrecisionLike) -> bool:
    each = precision if isinstance(precision, tuple) else (precision,)
    return any(p in ("highest", "float32", lax.Precision.HIGHEST) for p in each)
