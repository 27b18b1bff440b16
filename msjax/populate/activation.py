"""Activations, softmax and dropout, with their gradients."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from msjax import ops
from msjax.errors import ArgumentError
from msjax.populate._common import wide
from msjax.populate.registry import Attributes, register

KINDS = {
    "RELU": "relu",
    "RELU6": "relu6",
    "LEAKY_RELU": "leaky_relu",
    "ELU": "elu",
    "SIGMOID": "sigmoid",
    "TANH": "tanh",
    "HSIGMOID": "hard_sigmoid",
    "HSWISH": "hard_swish",
    "HARD_TANH": "hard_tanh",
    "SWISH": "swish",
    "SOFTPLUS": "softplus",
    "GELU": "gelu",
}
_OUTPUT_FIRST = ("sigmoid", "tanh")
# Converters fill these in for kinds that have no use for them, such as 0 and 6 for RELU6.
_PARAMETERS = ("alpha", "min_val", "max_val", "approximate")


def _forward_kwargs(attributes: Attributes) -> dict[str, Any]:
    kind = attributes.choice("activation_type", KINDS)
    if kind == "hard_tanh":
        low = attributes["min_val"]
        return {"kind": kind, "low": low, "high": attributes.number("max_val", low)}
    parameter = {"leaky_relu": ["alpha"], "elu": ["alpha"], "gelu": ["approximate"]}.get(kind, [])
    return {"kind": kind} | {name: attributes[name] for name in parameter}


@register("Activation", kwargs=_forward_kwargs, ignores=_PARAMETERS, like=[0])
def _activation(x: Array, *, kind: str, **options: Any) -> Array:
    return getattr(ops, kind)(x, **options)


def _gradient_kwargs(attributes: Attributes) -> dict[str, Any]:
    kind = attributes.choice("activation_type", KINDS)
    # The converter stores ELU's alpha as 0 whatever it is.
    if kind == "leaky_relu" or (kind == "elu" and attributes["alpha"]):
        return {"kind": kind, "alpha": attributes["alpha"]}
    return {"kind": kind}


@register("ActivationGrad", kwargs=_gradient_kwargs, ignores=_PARAMETERS, like=[0])
def _activation_grad(
    first: Array, second: Array, unused: Array | None = None, *, kind: str, **options: Any
) -> Array:
    dy, value = (second, first) if kind in _OUTPUT_FIRST else (first, second)
    return getattr(ops, f"{kind}_grad")(dy, value, **options)


register("Elu", like=[0])(lambda x, *, alpha: ops.elu(x, alpha=alpha))
register("LeakyRelu", like=[0])(
    lambda x, *, negative_slope: ops.leaky_relu(x, alpha=negative_slope)
)


@register("PReLUFusion", like=[0])
def _prelu(x: Array, slopes: Array, *, channel_shared: bool) -> Array:
    slopes = slopes.ravel()[0] if channel_shared else slopes.ravel()
    return jnp.where(x > 0, x, x * slopes).astype(x.dtype)


def _softmax_kwargs(attributes: Attributes) -> dict[str, Any]:
    return {"axis": attributes.numbers("axis", [1], lowest=-8, highest=7)[0]}


@register("Softmax", kwargs=_softmax_kwargs, like=[0])
def _softmax(x: Array, *, axis: int) -> Array:
    return jax.nn.softmax(wide(x), axis).astype(x.dtype)


@register("LogSoftmax", like=[0])
def _log_softmax(x: Array, *, axis: int) -> Array:
    return jax.nn.log_softmax(wide(x), axis).astype(x.dtype)


def _dropout_kwargs(attributes: Attributes) -> dict[str, Any]:
    return {"keep_prob": attributes.number("keep_prob", 0, 1)}


@register("Dropout", kwargs=_dropout_kwargs, like=[0, 0])
def _dropout(x: Array, *, keep_prob: float, training: bool, key: Array | None) -> tuple[Array, ...]:
    if not training or keep_prob == 1:
        return x, jnp.ones_like(x)
    if key is None:
        raise ArgumentError(
            "under a JAX transformation it needs key=, or its mask would never change"
        )
    return ops.dropout(x, key, keep_prob=keep_prob)


@register("DropoutGrad", kwargs=_dropout_kwargs, like=[0])
def _dropout_grad(dy: Array, mask: Array, *, keep_prob: float, training: bool) -> Array:
    return ops.dropout_grad(dy, mask, keep_prob=keep_prob) if training else dy
