"""Elementwise primitives and their gradients."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from msjax import ops
from msjax.errors import ArgumentError
from msjax.populate._common import finish, fused, wide
from msjax.populate.registry import Attributes, register


def _divide(a: Array, b: Array) -> Array:
    """Integers divide as in C, towards zero."""
    if jnp.issubdtype(jnp.result_type(a, b), jnp.integer):
        return lax.div(*jnp.broadcast_arrays(a, b.astype(a.dtype)))
    return ops.div(a, b)


_UNARY: dict[str, Callable[[Array], Array]] = {
    "Abs": ops.abs,
    "Ceil": jnp.ceil,
    "Cos": jnp.cos,
    "Erf": lax.erf,
    "Floor": jnp.floor,
    "Log": ops.log,
    "Log1p": jnp.log1p,
    "LogicalNot": jnp.logical_not,
    "Neg": ops.neg,
    "OnesLike": jnp.ones_like,
    "Reciprocal": jnp.reciprocal,
    "Round": jnp.round,
    "Rsqrt": ops.rsqrt,
    "Sin": jnp.sin,
    "Sqrt": ops.sqrt,
    "Square": jnp.square,
    "ZerosLike": jnp.zeros_like,
}
type _Binary = dict[str, Callable[[Array, Array], Array]]
_FUSING: _Binary = {
    "AddFusion": ops.add,
    "SubFusion": ops.sub,
    "MulFusion": ops.mul,
    "DivFusion": _divide,
}
_BINARY: _Binary = {
    "FloorDiv": lambda a, b: jnp.floor(a / b) if jnp.issubdtype(a.dtype, jnp.floating) else a // b,
    "FloorMod": jnp.mod,
    "LogicalAnd": jnp.logical_and,
    "LogicalOr": jnp.logical_or,
    "Maximum": ops.maximum,
    "Minimum": ops.minimum,
    "RealDiv": _divide,
    "SquaredDifference": lambda a, b: jnp.square(a - b),
}
_COMPARISONS: _Binary = {
    "Equal": jnp.equal,
    "Greater": jnp.greater,
    "GreaterEqual": jnp.greater_equal,
    "Less": jnp.less,
    "LessEqual": jnp.less_equal,
    "NotEqual": jnp.not_equal,
}


def _unary(function: Callable[[Array], Array], x: Array) -> Array:
    # The ops of this package compute in floats, which would round a large integer.
    exact = function is ops.abs and jnp.issubdtype(x.dtype, jnp.integer)
    return (jnp.abs if exact else function)(x).astype(x.dtype)


def _binary(function: Any, a: Array, b: Array, *, activation: str | None = None) -> Array:
    return finish(function(a, b).astype(a.dtype), activation)


def _compare(function: Any, a: Array, b: Array) -> Array:
    return function(a, b)


for _name, _one in _UNARY.items():
    register(_name, like=[0])(partial(_unary, _one))
for _name, _two in (_FUSING | _BINARY).items():
    register(_name, kwargs=fused if _name in _FUSING else None)(partial(_binary, _two))
for _name, _two in _COMPARISONS.items():
    register(_name, dtype="bool")(partial(_compare, _two))

register("AbsGrad", like=[0])(lambda x, dy: ops.abs_grad(dy, x))
register("SqrtGrad", like=[0])(lambda y, dy: ops.sqrt_grad(dy, y))
register("RsqrtGrad", like=[0])(lambda y, dy: ops.rsqrt_grad(dy, y))
register("LogGrad", like=[0])(lambda dy, x: ops.log_grad(dy, x))
register("NegGrad", like=[0])(lambda dy, unused=None: ops.neg_grad(dy))
register("AddGrad", like=[1, 2])(lambda dy, a, b: ops.add_grad(dy, a, b))
register("SubGrad", like=[1, 2])(lambda dy, a, b: ops.sub_grad(dy, a, b))
register("MulGrad", like=[1, 2])(lambda dy, a, b: ops.mul_grad(dy, a, b))
register("DivGrad", like=[1, 2])(lambda dy, a, b: ops.div_grad(dy, a, b))
# Both gradients are always there, and XLA drops one that nothing reads.
_FLAGS = ("grad_x", "grad_y")
register("MaximumGrad", like=[0, 1], ignores=_FLAGS)(lambda a, b, dy: ops.maximum_grad(dy, a, b))
register("MinimumGrad", like=[0, 1], ignores=_FLAGS)(lambda a, b, dy: ops.minimum_grad(dy, a, b))


@register("PowFusion")
def _power(x: Array, exponent: Array, *, scale: float, shift: float) -> Array:
    exponent = exponent.reshape(()) if exponent.size == 1 else exponent
    return ops.power(x, exponent, scale=scale, shift=shift).astype(x.dtype)


@register("PowerGrad", like=[0])
def _power_grad(dy: Array, x: Array, *, power: float, scale: float, shift: float) -> Array:
    return ops.power_grad(dy, x, jnp.float32(power), scale=scale, shift=shift)[0]


def _exp_kwargs(attributes: Attributes) -> dict[str, Any]:
    base = attributes["base"]
    if not (base == -1 or base > 0):
        attributes.refuse("base", "must be positive, or -1 for e")
    logarithm = 1.0 if base == -1 else math.log(base)
    return {name: attributes[name] * logarithm for name in ("scale", "shift")}


@register("ExpFusion", kwargs=_exp_kwargs, like=[0])
def _exp(x: Array, *, scale: float, shift: float) -> Array:
    return jnp.exp(scale * wide(x) + shift).astype(x.dtype)


@register("Clip", kwargs=lambda a: {"low": a["min"], "high": a["max"]}, like=[0])
def _clip(
    x: Array, minimum: Array | None = None, maximum: Array | None = None, *, low: float, high: float
) -> Array:
    """Bounds given as inputs override the attributes."""
    return jnp.clip(
        x, low if minimum is None else minimum, high if maximum is None else maximum
    ).astype(x.dtype)


@register("AddN")
def _add_all(*terms: Array) -> Array:
    return reduce(jnp.add, map(wide, terms)).astype(terms[0].dtype)


_ELTWISE = {"PROD": ops.mul, "SUM": ops.add, "MAXIMUM": ops.maximum}


@register("Eltwise", kwargs=lambda a: {"combine": a.choice("mode", _ELTWISE)})
def _eltwise(*operands: Array, combine: Any) -> Array:
    return reduce(combine, operands)


@register("Select", dtype=1)
def _select(condition: Array, if_true: Array, if_false: Array) -> Array:
    return jnp.where(condition.reshape(()) if condition.size == 1 else condition, if_true, if_false)


@register("ScaleFusion", kwargs=lambda a: {"axis": a["axis"]} | fused(a), like=[0])
def _scale(
    x: Array, scale: Array, offset: Array | None = None, *, axis: int, activation: str | None
) -> Array:
    """The axes of `scale` line up with those of x from `axis` on."""
    trailing = len(x.shape[axis:]) - scale.ndim
    if not -x.ndim <= axis < x.ndim or trailing < 0:
        raise ArgumentError(f"a scale of {scale.shape} does not fit {x.shape} at axis={axis}")
    shape = scale.shape + (1,) * trailing
    y = x * scale.reshape(shape) + (0 if offset is None else offset.reshape(shape))
    return finish(y.astype(x.dtype), activation)
