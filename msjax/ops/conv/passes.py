"""Runs one pass of a convolution: by an algorithm for the platform, with its groups and dtypes."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from msjax.errors import ArgumentError
from msjax.ops._arguments import cast, float_dtype, require_choice, widen
from msjax.ops._blocks import Blocks
from msjax.ops.conv import select, xla
from msjax.ops.conv.problem import Problem
from msjax.ops.conv.select import Pass

type _Kernel = Callable[..., Array]  # of two operands and their `problem`
_MAX_UNROLLED_GROUPS = 8


def run(which: Pass, a: Array, b: Array, problem: Problem, algorithm: str | None) -> Array:
    """One pass over its two operands, by `algorithm` or else by the fastest one."""
    dtype = float_dtype(a, b)
    if 0 in (a.size, b.size):
        shapes = {"forward": problem.y_shape, "grad_input": problem.x_shape}
        return jnp.zeros(shapes.get(which, problem.w_shape), dtype)

    def by(name: str, a: Array, b: Array) -> Array:
        return _kernel(name, which, problem)(*widen(a, b), problem).astype(dtype)

    if algorithm is not None:
        require_choice("algorithm", algorithm, select.ALGORITHMS)
        if not select.applies(algorithm, problem):
            needs = select.NEEDS[algorithm]
            raise ArgumentError(f"algorithm {algorithm!r} does not apply here: it needs {needs}")
        return by(algorithm, a, b)
    return lax.platform_dependent(
        *cast((a, b), dtype),
        cpu=partial(by, select.fastest_on_cpu(which, problem)),
        default=partial(getattr(xla, which), problem=problem),
    )


def _kernel(name: str, which: Pass, problem: Problem) -> _Kernel:
    kernel = getattr(select.ALGORITHMS[name], which)
    if (name, which) == ("xla", "grad_filter"):
        kernel = partial(kernel, canonical=True)
    if problem.groups > 1 and name not in ("depthwise", *select.WINOGRAD):
        kernel = partial(_in_blocks, which, partial(_by_group, kernel, name != "xla"), 2)
    elif name == "depthwise" and problem.inputs > 1:
        kernel = partial(_in_blocks, which, kernel, problem.inputs + 1)
    if name == "pixels" or name in select.WINOGRAD:
        kernel = partial(_if_tame, kernel, _kernel("xla", which, problem))
    return kernel


def _by_group(kernel: _Kernel, at_once: bool, a: Array, b: Array, problem: Problem) -> Array:
    """In all three passes the last axis of both operands, and of the result, holds the groups."""

    def one(group: Sequence[Array]) -> Array:
        return kernel(group[0], group[1], problem)

    if problem.groups <= _MAX_UNROLLED_GROUPS:
        groups = zip(*(jnp.split(c, problem.groups, 3) for c in (a, b)), strict=True)
        return jnp.concatenate(list(map(one, groups)), 3)
    split = [jnp.moveaxis(c.reshape(*c.shape[:3], problem.groups, -1), 3, 0) for c in (a, b)]
    result = jax.vmap(one)(split) if at_once else lax.map(one, split)
    return jnp.moveaxis(result, 0, 3).reshape(*result.shape[1:4], -1)


def _in_blocks(
    which: Pass, kernel: _Kernel, copies: int, a: Array, b: Array, problem: Problem
) -> Array:
    """For a kernel that makes so many copies of its images."""
    sample_bytes = 4 * max(math.prod(shape[1:]) for shape in (problem.x_shape, problem.y_shape))
    blocks = Blocks(problem.batch, copies * sample_bytes, problem.workspace_limit)

    def block(a: Array, b: Array) -> Array:
        return kernel(a, b, problem._replace(batch=len(a)))

    return blocks.sum(block, a, b) if which == "grad_filter" else blocks.map(partial(block, b=b), a)


def _if_tame(fast: _Kernel, direct: _Kernel, a: Array, b: Array, problem: Problem) -> Array:
    """`fast` mixes neighbouring pixels, so a NaN, an infinity or an overflow goes the direct way.

    As one conditional, a pass also frees its workspace before the next pass starts.
    """
    tame = _unanimous(jnp.isfinite((a * a).sum() + (b * b).sum()))
    return lax.cond(tame, partial(fast, problem=problem), partial(direct, problem=problem), a, b)


@custom_vmap
def _unanimous(holds: Array) -> Array:
    """One answer for a whole `vmap`, where a conditional would otherwise run both branches."""
    return holds


@_unanimous.def_vmap
def _unanimous_over_axis(size: int, batched: Sequence[bool], holds: Array) -> tuple[Array, bool]:
    return _unanimous(holds.all()), False
