"""Training in half precision: bfloat16 products on request, and loss scaling for float16 files."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from msjax.errors import ArgumentError
from msjax.graph.graph import Graph
from msjax.graph.roles import Roles
from msjax.graph.steps import Step, downstream, needed_for
from msjax.populate import Op, populate
from msjax.schema import Primitive
from msjax.schema.records import code_of

SCALE = -1  # the tensor that holds the loss scale
_FIRST_SCALE, _SMALLEST_SCALE, _RETREAT = 128.0, 2.0**-9, 16

_PRODUCTS = (
    "Conv2DFusion",
    "Conv2dTransposeFusion",
    "Conv2DBackpropInputFusion",
    "Conv2DBackpropFilterFusion",
    "DeConv2DGradFilter",
    "FullConnection",
    "MatMulFusion",
)


def computing_in(graph: Graph, dtype: Any) -> Graph:
    """With convolutions and matrix products in `dtype`, and all else as the file has it."""
    if dtype in (None, "float32", jnp.float32):
        return graph
    if dtype not in ("bfloat16", jnp.bfloat16):
        raise ArgumentError(f"compute_dtype must be bfloat16 or float32, got {dtype!r}")
    return graph.with_steps(
        [s._replace(op=_in_bfloat16(s.op)) if s.kind in _PRODUCTS else s for s in graph.steps]
    )


def _in_bfloat16(op: Op) -> Op:
    @functools.wraps(op.entry.kernel)
    def kernel(first: Array, *others: Any, **kwargs: Any) -> Array:
        narrow = first.astype(jnp.bfloat16) if first.dtype == jnp.float32 else first
        return op.entry.kernel(narrow, *others, **kwargs).astype(first.dtype)

    return dataclasses.replace(op, entry=dataclasses.replace(op.entry, kernel=kernel))


def with_loss_scaling(graph: Graph, roles: Roles) -> Graph | None:
    """Scale gradients up where they enter float16, and down where they leave it.

    None if there is no such place, or if a scaled gradient would meet an unscaled one.
    """
    if roles.loss is None:
        return None
    forward = {step.node for step in needed_for(graph.steps, [roles.loss])}
    from_loss = downstream(graph.steps, roles.targets)
    multiply, divide = populate(Primitive("MulFusion")), populate(Primitive("RealDiv"))
    steps: list[Step] = []
    scaled: set[int] = set()
    for step in graph.steps:
        inside, new = not scaled.isdisjoint(step.inputs), SCALE - 1 - len(steps)
        target = _cast_target(graph, step) if step.node not in forward else None
        if target == code_of("float16") and not inside and step.inputs[0] in from_loss:
            steps.append(Step(new, "loss scale", multiply, (step.inputs[0], SCALE), (new,)))
            steps.append(step._replace(inputs=(new, *step.inputs[1:])))
            scaled.update(step.outputs)
        elif target == code_of("float32") and inside:
            steps.append(step._replace(outputs=(new,)))
            steps.append(Step(new, "loss scale", divide, (new, SCALE), step.outputs))
        elif inside and (
            step.writes
            or (
                step.kind in ("AddN", "AddFusion", "SubFusion")
                and not scaled.issuperset(step.inputs)
            )
        ):
            return None
        else:
            steps.append(step)
            scaled.update(step.results if inside else ())
    return graph.with_steps(steps) if scaled else None


def _cast_target(graph: Graph, step: Step) -> int | None:
    if step.kind != "Cast" or step.inputs[1] not in graph.constants:
        return None
    return graph.tensors[step.inputs[1]].array().item()


def at_largest_safe_scale(run: Callable[[Array], Any]) -> Any:
    """`run(scale)`, repeated at a smaller scale while its result is not finite.

    Unlike a scale that adapts over time, this skips no step and leaves no state to save.
    """

    def attempt(carry: Sequence[Any]) -> tuple[Any, ...]:
        result = run(carry[0])
        finite = jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(result)]).all()
        return carry[0] / _RETREAT, finite, result

    scale = jnp.float32(_FIRST_SCALE)
    start = scale, jnp.array(False), jax.tree.map(jnp.zeros_like, jax.eval_shape(run, scale))
    return lax.while_loop(lambda carry: ~carry[1] & (carry[0] >= _SMALLEST_SCALE), attempt, start)[
        2
    ]
