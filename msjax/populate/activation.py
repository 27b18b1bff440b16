"""Activation and ActivationGrad."""

from typing import Any

from jax import Array

from msjax import ops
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
