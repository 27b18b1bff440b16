"""The PyTorch twin of an NNX network, with the same weights."""

import jax
import numpy as np
import torch
from flax import nnx
from torch import nn

import msjax.nnx
from benchmarks import networks
from benchmarks.frameworks import DEVICE


class Residual(nn.Module):
    def __init__(self, layers, shortcut):
        super().__init__()
        self.layers, self.shortcut = layers, shortcut

    def forward(self, x):
        return self.layers(x) + self.shortcut(x)


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


FUNCTIONS = {
    jax.nn.relu: nn.ReLU(inplace=True),
    jax.nn.relu6: nn.ReLU6(inplace=True),
    networks.flatten: nn.Flatten(),
    networks.average: Function(lambda x: x.mean((2, 3))),
    networks.outputs: Function(lambda pair: pair[0]),
}


def twin(network):
    """`network` is made of msjax's layers."""
    return _convert(network).to(DEVICE, memory_format=torch.channels_last)


def _convert(layer):
    match layer:
        case nnx.Sequential():
            return nn.Sequential(*map(_convert, layer.layers))
        case networks.Residual():
            return Residual(_convert(layer.layers), _convert(layer.shortcut))
        case nnx.Conv():
            return _conv(layer)
        case nnx.BatchNorm():
            return nn.BatchNorm2d(layer.num_features)
        case nnx.Linear():
            module = nn.Linear(layer.in_features, layer.out_features)
            return _load(module, {"weight": layer.kernel[...].T, "bias": layer.bias[...]})
        case nnx.Embed():
            return _load(nn.Embedding(*layer.embedding.shape), {"weight": layer.embedding[...]})
        case msjax.nnx.LSTM():
            return _load(nn.LSTM(networks.WIDTH, networks.WIDTH), layer.to_torch())
        case msjax.nnx.MaxPool():
            return nn.MaxPool2d(layer.window_shape)
    return FUNCTIONS[layer]


def _conv(layer):
    size, stride, same = layer.kernel_size[0], layer.strides, layer.padding == "SAME"
    module = nn.Conv2d(
        layer.in_features,
        layer.out_features,
        size,
        stride,
        padding=size // 2 if same and stride == 1 else 0,
        groups=layer.feature_group_count,
        bias=layer.use_bias,
    )
    bias = {"bias": layer.bias[...]} if layer.use_bias else {}
    _load(module, {"weight": layer.kernel[...].transpose(3, 2, 0, 1)} | bias)
    # At stride 2, "same" pads an even size at its end alone, which Conv2d cannot.
    uneven = same and stride > 1 and size > 1
    return nn.Sequential(nn.ZeroPad2d((0, 1, 0, 1)), module) if uneven else module


def _load(module, arrays):
    module.load_state_dict({name: torch.tensor(np.array(a)) for name, a in arrays.items()})
    return module
