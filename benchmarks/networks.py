"""The four training workloads in NNX, from Flax's own layers or from msjax's."""

from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import msjax.nnx
from msjax.graph.steps import needed_for

CLASSES, WORDS, WIDTH = 10, 2000, 200
# Expansion, channels at width 0.35, repeats and stride.
MOBILE_STAGES = (
    (1, 8, 1, 1),
    (6, 8, 2, 2),
    (6, 16, 3, 2),
    (6, 24, 4, 2),
    (6, 32, 3, 1),
    (6, 56, 3, 2),
    (6, 112, 1, 1),
)


class Residual(nnx.Module):
    def __init__(self, layers, shortcut=()):
        self.layers, self.shortcut = nnx.Sequential(*layers), nnx.Sequential(*shortcut)

    def __call__(self, x):
        return self.layers(x) + (self.shortcut(x) if len(self.shortcut.layers) else x)


class StockLSTM(nnx.Module):
    """Flax's fastest cell, with the weights of a `msjax.nnx.LSTM`."""

    def __init__(self, *sizes, time_major, rngs):
        weights = msjax.nnx.LSTM(*sizes, rngs=rngs).to_torch()
        self.rnn = nnx.RNN(nnx.OptimizedLSTMCell(*sizes, rngs=nnx.Rngs(0)), time_major=time_major)
        cell = self.rnn.cell
        cell.dense_i.kernel[...] = jnp.asarray(weights["weight_ih_l0"].T)
        cell.dense_h.kernel[...] = jnp.asarray(weights["weight_hh_l0"].T)
        cell.dense_h.bias[...] = jnp.asarray(weights["bias_ih_l0"] + weights["bias_hh_l0"])

    def __call__(self, x):
        return self.rnn(x, return_carry=True)[::-1]


STOCK = SimpleNamespace(
    Conv=nnx.Conv,
    BatchNorm=nnx.BatchNorm,
    MaxPool=lambda window: partial(nnx.max_pool, window_shape=window, strides=window),
    LSTM=StockLSTM,
)


def flatten(x):
    """In the order of channels-first memory, as the files have it."""
    return x.transpose(0, 3, 1, 2).reshape(len(x), -1)


def average(x):
    return x.mean((1, 2))


def outputs(y, state):
    return y


def lenet5(nn, rngs):
    layers = []
    for sizes in (1, 6), (6, 16):
        conv = nn.Conv(*sizes, (5, 5), padding="VALID", use_bias=False, rngs=rngs)
        layers += [conv, jax.nn.relu, nn.MaxPool((2, 2))]
    layers.append(flatten)
    for sizes in (400, 120), (120, 84):
        layers += [nnx.Linear(*sizes, rngs=rngs), jax.nn.relu]
    return nnx.Sequential(*layers, nnx.Linear(84, CLASSES, rngs=rngs))


def _normed(nn, rngs, inputs, outputs, size, stride=1, groups=1, use_bias=False):
    options = {"feature_group_count": groups, "use_bias": use_bias, "rngs": rngs}
    conv = nn.Conv(inputs, outputs, (size, size), stride, **options)
    return [conv, nn.BatchNorm(outputs, momentum=0.9, rngs=rngs)]


def resnet20(nn, rngs):
    normed, inputs = partial(_normed, nn, rngs), 16
    layers = [*normed(3, 16, 3, use_bias=True), jax.nn.relu]
    for outputs in np.repeat([16, 32, 64], 3).tolist():
        stride = outputs // inputs
        branch = [*normed(inputs, outputs, 3, stride), jax.nn.relu, *normed(outputs, outputs, 3)]
        shortcut = normed(inputs, outputs, 1, stride) if stride > 1 else ()
        layers += [Residual(branch, shortcut), jax.nn.relu]
        inputs = outputs
    return nnx.Sequential(*layers, average, nnx.Linear(64, CLASSES, rngs=rngs))


def mobilenetv2_035(nn, rngs):
    normed, inputs = partial(_normed, nn, rngs), 16
    layers = [*normed(3, 16, 3, 2, use_bias=True), jax.nn.relu6]
    for expansion, outputs, repeats, stride in MOBILE_STAGES:
        for index in range(repeats):
            wide = inputs * expansion
            block = [*normed(inputs, wide, 1), jax.nn.relu6] if expansion > 1 else []
            block += [*normed(wide, wide, 3, 1 if index else stride, wide), jax.nn.relu6]
            block += normed(wide, outputs, 1)
            layers += [Residual(block)] if index else block
            inputs = outputs
    layers += [*normed(inputs, 1280, 1), jax.nn.relu6]
    return nnx.Sequential(*layers, average, nnx.Linear(1280, CLASSES, rngs=rngs))


def language_model(nn, rngs):
    layers = [nnx.Embed(WORDS, WIDTH, rngs=rngs)]
    for _ in range(2):
        layers += [nn.LSTM(WIDTH, WIDTH, time_major=True, rngs=rngs), outputs]
    return nnx.Sequential(*layers, nnx.Linear(WIDTH, WORDS, rngs=rngs))


def copy_weights(network, model):
    """Give a `msjax.Model` of the same architecture the network's parameters, in order of use."""
    graph = model.program.graph
    names = [
        graph.names[tensor]
        for step in needed_for(graph.steps, model.program.roles.predictions)
        for tensor in step.inputs[1:3]
        if tensor in graph.names
    ]
    model.variables.update(dict(zip(names, _in_file_layout(network), strict=True)))


def _in_file_layout(layer):
    match layer:
        case nnx.Sequential():
            return [*_in_file_layout(each) for each in layer.layers]
        case Residual():
            return _in_file_layout(layer.layers) + _in_file_layout(layer.shortcut)
        case nnx.Conv() | nnx.Linear():
            return [np.moveaxis(layer.kernel[...], -1, 0)] + (
                [layer.bias[...]] if layer.use_bias else []
            )
        case nnx.BatchNorm():
            return [layer.scale[...], layer.bias[...]]
    return []
