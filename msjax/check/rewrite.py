"""Re-evaluates a traced function without its custom derivative rules, and optionally in float64.

Promoting the trace, and not just the arguments, also reaches casts, closed-over weights and
loop carries, and it leaves random masks as they were.
"""

import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, Literal, jaxprs_in_params

from msjax.check.jitter import Jitter
from msjax.check.problem import Problem

_CALLS = {
    "checkpoint",
    "closed_call",
    "core_call",
    "custom_jvp_call",
    "custom_vjp_call",
    "eval_jaxpr",
    "jit",
    "remat2",
}
# These depend on the exact bits of their operands, or run code that cannot be rewritten.
_OPAQUE = {"bitcast_convert_type", "ffi_call", "io_callback", "pallas_call", "pure_callback"}


def without_rules(function: Callable[..., Any], problem: Problem) -> Callable[..., Any]:
    """`function` with every `custom_jvp` and `custom_vjp` in it replaced by its forward."""

    def plain(*arguments: Any) -> Any:
        # Only the floats are traced: the other arguments may be shapes, names or flags.
        leaves = jax.tree.leaves(arguments)
        floats = [leaves[position] for position in problem.positions]
        trace = jax.make_jaxpr(
            lambda floats: function(*problem.arguments(floats)), return_shape=True
        )
        traced, shapes = trace(floats)
        return jax.tree.unflatten(jax.tree.structure(shapes), evaluate(traced, floats, wide=False))

    return plain


def rules_in(jaxpr: Jaxpr) -> set[str]:
    """Which of "custom_jvp" and "custom_vjp" a jaxpr has, at any depth, beside JAX's own."""
    found = set()
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        if name == "custom_vjp_call" or (name == "custom_jvp_call" and not _is_jaxs(equation)):
            found.add(name.removesuffix("_call"))
        found.update(*map(rules_in, jaxprs_in_params(equation.params)))
    return found


def _is_jaxs(equation: Any) -> bool:
    """Whether JAX itself defines both the function and its rule, as for `jax.nn.relu`."""
    parts = equation.params["call_jaxpr"], equation.params["jvp_jaxpr_fun"]
    places = (part.debug_info.func_src_info for part in parts)
    return all(f" at {jax.__path__[0]}{os.sep}" in place for place in places)


def evaluate(
    jaxpr: Jaxpr, arguments: Sequence[Any], *, wide: bool, jitter: Jitter | None = None
) -> list[Any]:
    """Run a jaxpr on flat arguments. With `wide`, every float is a float64."""
    promote = _promote if wide else lambda value: value
    values = dict(zip(jaxpr.constvars, map(promote, jaxpr.consts), strict=True))
    values.update(zip(jaxpr.invars, map(promote, arguments), strict=True))

    def read(atom: Any) -> Any:
        if isinstance(atom, Literal):
            return promote(np.asarray(atom.val, cast(Any, atom.aval).dtype)) if wide else atom.val
        return values[atom]

    for equation in jaxpr.eqns:
        primitive, params = equation.primitive, equation.params
        operands = list(map(read, equation.invars))
        operands = jitter(equation, operands) if jitter else operands
        if primitive.name in _CALLS:
            called = params.get("call_jaxpr") or params["jaxpr"]
            results = evaluate(called, operands, wide=wide, jitter=jitter)
        elif jitter and primitive.name == "scan":  # a rewritten body could not hold its tracers
            body = partial(evaluate, params["jaxpr"], wide=wide, jitter=jitter)
            results = _scan(equation, operands, body)
        else:
            if primitive.name in _OPAQUE:
                pairs = zip(operands, equation.invars, strict=True)
                operands = [jnp.astype(x, cast(Any, v.aval).dtype) for x, v in pairs]
            else:
                params = {name: _rewritten(name, value, wide) for name, value in params.items()}
            results = primitive.bind(*operands, **params)
            results = results if primitive.multiple_results else [results]
        values.update(zip(equation.outvars, map(promote, results), strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def _scan(equation: Any, operands: list[Any], body: Callable[..., list[Any]]) -> list[Any]:
    """A scan equation with another body. What is not scanned over has the same rank inside."""
    params = equation.params
    inner = params["jaxpr"]
    fixed, carried = (
        sum(a.aval.ndim == b.aval.ndim for a, b in zip(outside, inside, strict=True))
        for outside, inside in ((equation.invars, inner.invars), (equation.outvars, inner.outvars))
    )
    constants, start = operands[: fixed - carried], operands[fixed - carried : fixed]

    def step(carry: list[Any], slices: list[Any]) -> tuple[list[Any], list[Any]]:
        results = body([*constants, *carry, *slices])
        return results[:carried], results[carried:]

    carry, stacked = jax.lax.scan(
        step, start, operands[fixed:], params["length"], params["reverse"]
    )
    return [*carry, *stacked]


def _wide_dtype(dtype: Any) -> Any:
    if jnp.issubdtype(dtype, jnp.floating):
        return np.dtype("float64")
    return np.dtype("complex128") if jnp.issubdtype(dtype, jnp.complexfloating) else dtype


def _promote(value: Any) -> Any:
    dtype = value.dtype if hasattr(value, "dtype") else np.result_type(value)
    return value if _wide_dtype(dtype) == dtype else jnp.asarray(value, _wide_dtype(dtype))


def _rewritten(name: str, value: Any, wide: bool) -> Any:
    """A parameter of a primitive: loops and branches hold jaxprs, casts hold dtypes."""
    if isinstance(value, Jaxpr):
        types = [
            jax.ShapeDtypeStruct(t.shape, _wide_dtype(t.dtype) if wide else t.dtype)
            for t in cast(Any, value.in_avals)
        ]
        return jax.make_jaxpr(partial(evaluate, value, wide=wide))(types)
    if isinstance(value, tuple) and any(isinstance(each, Jaxpr) for each in value):
        parts = [_rewritten(name, each, wide) for each in value]
        return type(value)(*parts) if hasattr(value, "_fields") else tuple(parts)
    if wide and name == "precision":
        return None  # a float64 product on a CPU is exact enough, and takes no other algorithm
    return _wide_dtype(value) if wide and isinstance(value, np.dtype) else value
