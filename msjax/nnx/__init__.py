"""Flax NNX layers on msjax's kernels, and `.ms` files as NNX modules."""

try:
    from flax.nnx import Dropout
except ImportError as error:
    raise ImportError(
        'msjax.nnx needs Flax: install the extra `flax`, as in `pip install ".[flax]"`'
    ) from error

from msjax.nnx.acceleration import accelerate
from msjax.nnx.conv import Conv, ConvTranspose
from msjax.nnx.imported import Imported, load
from msjax.nnx.norm import BatchNorm, LayerNorm
from msjax.nnx.pool import AvgPool, MaxPool, avg_pool, max_pool
from msjax.nnx.recurrent import LSTM

__all__ = [
    "LSTM",
    "AvgPool",
    "BatchNorm",
    "Conv",
    "ConvTranspose",
    "Dropout",
    "Imported",
    "LayerNorm",
    "MaxPool",
    "accelerate",
    "avg_pool",
    "load",
    "max_pool",
]
