"""Pooling primitives."""

from functools import partial
from typing import Any

from jax import Array

from msjax import ops
from msjax.errors import ArgumentError
from msjax.populate._common import edges, finish, fused
from msjax.populate.registry import Attributes, register

MAX_PAD = 50


def _gradient(attributes: Attributes) -> dict[str, Any]:
    modes = {"PAD": "valid", "VALID": "valid", "SAME": "same"}
    return {
        "window": attributes.numbers("kernel_size", [2], lowest=1),
        "stride": attributes.numbers("strides", [2], lowest=1),
        "padding": attributes.choice("pad_mode", modes),
    }


def _forward(attributes: Attributes) -> dict[str, Any]:
    pads = attributes.numbers("pad", (0, 4), lowest=0, highest=MAX_PAD)
    ceil_mode = attributes.choice("round_mode", {"FLOOR": False, "CEIL": True})
    if attributes["global"]:
        attributes.unread -= {"kernel_size", "strides", "pad_mode"}
        return {"window": None, "stride": None, "padding": "valid", "ceil_mode": False} | fused(
            attributes
        )
    kwargs = _gradient(attributes) | fused(attributes)
    if kwargs["padding"] == "same":
        return kwargs | {"ceil_mode": False}
    return kwargs | {"padding": edges(pads) if any(pads) else "valid", "ceil_mode": ceil_mode}


def _pool(pool: Any, x: Array, *, activation: str | None, **options: Any) -> Array:
    y = pool(x, **options)
    if options["ceil_mode"]:
        pads = edges(()) if options["padding"] == "valid" else options["padding"]
        axes = zip(x.shape[1:3], pads, options["window"], options["stride"], strict=True)
        windows = tuple(
            -((kernel - size - sum(pad)) // step) + 1 for size, pad, kernel, step in axes
        )
        if windows != y.shape[1:3]:
            raise ArgumentError(f"round_mode='CEIL' leaves a window outside an input of {x.shape}")
    return finish(y, activation)


register("MaxPoolFusion", kwargs=_forward, ignores=["format"])(partial(_pool, ops.max_pool2d))
register("AvgPoolFusion", kwargs=_forward, ignores=["format"])(partial(_pool, ops.avg_pool2d))


@register("MaxPoolGrad", kwargs=_gradient, ignores=["format"], like=[0])
def _max_grad(x: Array, y: Array, dy: Array, **options: Any) -> Array:
    return ops.max_pool2d_grad(dy, x, **options)


@register("AvgPoolGrad", kwargs=_gradient, ignores=["format"], like=[0])
def _avg_grad(x: Array, y: Array, dy: Array, **options: Any) -> Array:
    return ops.avg_pool2d_grad(dy, x.shape, **options)
