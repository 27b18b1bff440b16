"""Chooses the algorithm for each pass of a convolution, by shape and by platform."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array, lax

from msjax.errors import ArgumentError
from msjax.ops._arguments import cast, float_dtype, require_choice, widen
from msjax.ops._fusion import apart
from msjax.ops.conv import depthwise, products, xla
from msjax.ops.conv.problem import Problem
from msjax.ops.conv.winograd import Winograd

Pass = Literal["forward", "grad_input", "grad_filter"]

_WINOGRAD = {"winograd2": Winograd(2), "winograd4": Winograd(4)}
ALGORITHMS: dict[str, Any] = {"xla": xla, "products": products, "depthwise": depthwise, **_WINOGRAD}

_MAX_UNROLLED_TAPS = 169
# In multiply-adds of a large matrix product: what it costs to move one float through a
# Winograd transform, and what a multiply-add costs in the best direct algorithm.
_TRANSFORM_COST = 80
_DIRECT_COST = 1.25


def run(which: Pass, a: Array, b: Array, problem: Problem, algorithm: str | None) -> Array:
    """One pass over its two operands, by `algorithm` or else by the fastest one."""
    dtype = float_dtype(a, b)
    if 0 in (a.size, b.size):
        shapes = {"forward": problem.y_shape, "grad_input": problem.x_shape}
        return jnp.zeros(shapes.get(which, problem.w_shape), dtype)

    def by(name: str, a: Array, b: Array) -> Array:
        return _kernel(name, which, problem)(*widen(a, b)).astype(dtype)

    if algorithm is not None:
        require_choice("algorithm", algorithm, ALGORITHMS)
        if not applies(algorithm, problem):
            raise ArgumentError(f"algorithm {algorithm!r} does not apply to this convolution")
        return by(algorithm, a, b)
    return lax.platform_dependent(
        *cast((a, b), dtype),
        cpu=partial(by, fastest_on_cpu(which, problem)),
        default=partial(getattr(xla, which), problem=problem),
    )


def applies(algorithm: str, problem: Problem) -> bool:
    window = problem.window
    if algorithm in _WINOGRAD:
        return window.kernel == (3, 3) and window.stride == window.dilation == (1, 1)
    return algorithm != "depthwise" or problem.inputs == 1


def fastest_on_cpu(which: Pass, problem: Problem) -> str:
    window, inputs, outputs = problem.window, problem.inputs, problem.outputs
    if window.tap_count > _MAX_UNROLLED_TAPS:
        return "xla"
    if inputs == 1 and problem.groups > 1:
        return "depthwise"
    if window.tap_count == 1:
        return "products"
    if winograd := _paying_winograd(problem):
        return winograd

    if inputs == 1 and outputs <= 8 and which != "grad_filter":
        return "depthwise"

    # XLA's convolution needs no patches, but it is slow for few channels and for very many,
    # and it multiplies the zeros that a stride leaves in dy.
    strided = window.stride != (1, 1)
    if problem.groups > 1:
        wins = inputs < 16
    elif which == "forward":
        wins = inputs >= 256 or (inputs >= 96 and strided) or (inputs <= 4 and outputs < 32)
    elif which == "grad_input":
        wins = inputs >= 256 or strided or inputs < 12
    else:
        wins = inputs >= 256 or (inputs >= 64 and strided)
    return "products" if wins and _patches_fit(which, problem) else "xla"


def _patches_fit(which: Pass, problem: Problem) -> bool:
    """Whether all the patches fit the memory limit, or else blocks large enough to be fast."""
    copies = 1 if which == "grad_input" else 2
    blocks = products.blocks(problem, copies)
    block_bytes = blocks.size * copies * products.patch_bytes(problem)
    return block_bytes <= problem.workspace_limit and (blocks.count == 1 or block_bytes > 3 << 20)


def _paying_winograd(problem: Problem) -> str | None:
    if not applies("winograd4", problem) or _wants_highest(problem.precision):
        return None
    pairs, channels = problem.inputs * problem.outputs, problem.inputs + problem.outputs

    def cost(name: str) -> float:
        variant = _WINOGRAD[name]
        tiles = problem.batch * math.prod(variant.counts(problem.window))
        points = (variant.tile + 2) ** 2
        if variant.filter_bytes(problem) > 0.7 * problem.workspace_limit:
            return math.inf
        return points * (tiles * pairs + _TRANSFORM_COST * (tiles * channels + pairs))

    best = min(_WINOGRAD, key=cost)
    direct = 9 * problem.batch * math.prod(problem.window.out) * pairs
    return best if cost(best) < _DIRECT_COST * direct else None


def _wants_highest(precision: lax.PrecisionLike) -> bool:
    each = precision if isinstance(precision, tuple) else (precision,)
    return any(p in ("highest", "float32", lax.Precision.HIGHEST) for p in each)


def _kernel(name: str, which: Pass, problem: Problem) -> Callable[[Array, Array], Array]:
    kernel = partial(getattr(ALGORITHMS[name], which), problem=problem)
    if (name, which) == ("xla", "grad_filter"):
        kernel = partial(kernel, canonical=True)
    if name == "depthwise":
        return partial(apart, kernel)
    if problem.groups == 1:
        return kernel

    # In all three passes the last axis of both operands, and of the result, holds the groups.
    def by_group(*operands: Array) -> Array:
        split = [jnp.moveaxis(a.reshape(*a.shape[:3], problem.groups, -1), 3, 0) for a in operands]
        if name == "products":
            result = jax.vmap(kernel)(*split)
        else:
            result = lax.map(lambda group: kernel(*group), split)
        return jnp.moveaxis(result, 0, 3).reshape(*result.shape[1:4], -1)

    return by_group
