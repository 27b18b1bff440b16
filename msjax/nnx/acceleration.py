"""Moves an existing NNX model onto msjax's kernels."""

import warnings
from functools import partial
from typing import Any

from flax import nnx
from jax import lax

from msjax import ops
from msjax.errors import ArgumentError
from msjax.nnx._stock_transpose import ConvTranspose
from msjax.nnx.norm import BatchNorm, LayerNorm
from msjax.nnx.pool import avg_pool, max_pool

_IN_LINEN = "in Linen, pass conv_general_dilated=msjax.ops.conv_general_dilated to each Conv"

# By exact type, since a subclass may compute something else.
_SUBCLASSES: dict[type, type] = {
    nnx.BatchNorm: BatchNorm,
    nnx.LayerNorm: LayerNorm,
    nnx.ConvTranspose: ConvTranspose,
}


def accelerate[M: nnx.Module](model: M) -> M:
    """Put Flax's `Conv`, `ConvTranspose`, `BatchNorm` and `LayerNorm` on msjax's kernels.

    It changes the model in place and returns it. The state tree stays as it was. Your own
    subclasses of the last three are left alone. A pool is reached only if the model stores it, as
    a `partial`; where the model's code calls one, call `max_pool` or `avg_pool` instead.
    """
    if isinstance(model, type):
        raise ArgumentError(f"accelerate takes an instance, not the class {model.__name__}")
    if not isinstance(model, nnx.Module):
        raise ArgumentError(
            f"accelerate takes an nnx.Module, got {type(model).__name__}; {_IN_LINEN}, and for a "
            ".ms file use msjax.nnx.load"
        )
    modules = [module for _, module in nnx.iter_modules(model)]
    if any(isinstance(module, nnx.bridge.ToNNX) for module in modules):
        warnings.warn(f"accelerate cannot reach inside ToNNX; {_IN_LINEN}", stacklevel=2)
    for module in modules:
        _replace_pools(module)
        if isinstance(module, nnx.Conv) and module.conv_general_dilated is lax.conv_general_dilated:
            module.conv_general_dilated = ops.conv_general_dilated
        elif type(module) in _SUBCLASSES:
            layer: Any = module
            if hasattr(layer, "use_fast_variance"):
                layer.use_fast_variance = False
            object.__setattr__(layer, "__class__", _SUBCLASSES[type(layer)])
    return model


def _replace_pools(module: nnx.Module) -> None:
    for name, value in list(vars(module).items()):
        for stock, fast in (nnx.max_pool, max_pool), (nnx.avg_pool, avg_pool):
            if value is stock:
                setattr(module, name, fast)
            elif type(value) is partial and value.func is stock:
                setattr(module, name, partial(fast, *value.args, **value.keywords))
