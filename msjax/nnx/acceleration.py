"""Moves an existing NNX model onto msjax's kernels."""

from typing import TypeVar

from flax import nnx
from jax import lax

from msjax import ops
from msjax.nnx.norm import BatchNorm, LayerNorm

M = TypeVar("M", bound=nnx.Module)

# By exact type, since a subclass may compute something else.
_SUBCLASSES: dict[type, type] = {nnx.BatchNorm: BatchNorm, nnx.LayerNorm: LayerNorm}


def accelerate(model: M) -> M:
    """Put `model`'s `nnx.Conv`, `nnx.BatchNorm` and `nnx.LayerNorm` layers on msjax's kernels.

    It changes the model in place and returns it. The state tree stays as it was.
    """
    for _, module in nnx.iter_modules(model):
        if isinstance(module, nnx.Conv) and module.conv_general_dilated is lax.conv_general_dilated:
            module.conv_general_dilated = ops.conv_general_dilated
        elif type(module) in _SUBCLASSES:
            object.__setattr__(module, "__class__", _SUBCLASSES[type(module)])
    return model
