"""Each kernel as msjax, stock JAX and PyTorch compute it, on the same inputs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import torch
from jax import lax

from benchmarks.frameworks import tensor
from msjax import ops


@dataclass
class Case:
    family: str
    label: str
    arguments: Callable  # a random generator to NumPy arrays
    ours: Callable
    stock: Callable
    torch: Callable  # those arrays to a function and its tensors


def normal(rng, *shape, scale=1.0):
    return rng.standard_normal(shape, np.float32) * np.float32(scale)


def conv(family, batch, size, inputs, outputs, kernel, stride=1, groups=1):
    pad = kernel // 2

    def in_torch(x, w):
        w = tensor(w.transpose(3, 0, 1, 2).copy())
        run = partial(torch.nn.functional.conv2d, stride=stride, padding=pad, groups=groups)
        return run, (tensor(x), w)

    grouping = f", {groups} groups" if 1 < groups < inputs else ""
    widening = f" to {outputs}" if outputs != inputs else ""
    return Case(
        family,
        f"{kernel}x{kernel}/{stride}, {batch}x{size}x{size}x{inputs}{widening}{grouping}",
        lambda rng: (
            normal(rng, batch, size, size, inputs),
            normal(rng, kernel, kernel, inputs // groups, outputs),
        ),
        partial(ops.conv2d, stride=stride, padding=pad, groups=groups),
        partial(
            lax.conv_general_dilated,
            window_strides=(stride, stride),
            padding=[(pad, pad)] * 2,
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
            feature_group_count=groups,
        ),
        in_torch,
    )


def depthwise(batch, size, channels, kernel, stride=1):
    return conv("depthwise", batch, size, channels, channels, kernel, stride, groups=channels)


def pool(family, kind, batch, size, channels, window, stride, pad=0):
    options = {"stride": stride, "padding": pad}
    divisor = {"count_include_pad": True} if kind == "avg" else {}

    def in_torch(x):
        run = getattr(torch.nn.functional, f"{kind}_pool2d")
        return partial(run, kernel_size=window, **options), (tensor(x),)

    return Case(
        family,
        f"{window}x{window}/{stride}, {batch}x{size}x{size}x{channels}",
        lambda rng: (normal(rng, batch, size, size, channels),),
        partial(getattr(ops, f"{kind}_pool2d"), window=window, **options, **divisor),
        partial(
            getattr(nn, f"{kind}_pool"),
            window_shape=(window, window),
            strides=(stride, stride),
            padding=[(pad, pad)] * 2,
        ),
        in_torch,
    )


def lstm(steps, batch, features, hidden):
    def stock(x, cell):
        # Flax traces the initializer, and the default one refuses bfloat16.
        options = {"param_dtype": x.dtype, "recurrent_kernel_init": nn.initializers.zeros}
        layer = nn.RNN(nn.OptimizedLSTMCell(hidden, **options), time_major=True)
        return layer.apply({"params": {"cell": cell}}, x)

    # Flax keeps one [in, hidden] matrix for each gate; msjax joins them, at its own cost.
    def arguments(rng):
        matrix = partial(normal, rng, scale=hidden**-0.5)
        cell = {f"i{gate}": {"kernel": matrix(features, hidden)} for gate in "ifgo"}
        cell |= {
            f"h{g}": {"kernel": matrix(hidden, hidden), "bias": matrix(hidden)} for g in "ifgo"
        }
        return normal(rng, steps, batch, features), cell

    def joined(cell):
        parts = ("i", "kernel"), ("h", "kernel"), ("h", "bias")
        return [jnp.concatenate([cell[s + g][part].T for g in "ifgo"]) for s, part in parts]

    def in_torch(x, cell):
        module = torch.nn.LSTM(features, hidden)
        values = [*joined(cell), np.zeros(4 * hidden, x.dtype)]
        for parameter, value in zip(module.parameters(), values, strict=True):
            parameter.data = tensor(np.asarray(value))
        module.flatten_parameters()
        return lambda x, *weights: module(x)[0], (tensor(x), *module.parameters())

    return Case(
        "lstm",
        f"T={steps}, B={batch}, I={features}, H={hidden}",
        arguments,
        lambda x, cell: ops.lstm(x, ops.LSTMWeights(*joined(cell)))[0],
        stock,
        in_torch,
    )


def batch_norm(batch, size, channels):
    layer = nn.BatchNorm(use_running_average=False)
    statistics = {"mean": np.zeros(channels, np.float32), "var": np.ones(channels, np.float32)}

    def stock(x, scale, bias):
        variables = {"params": {"scale": scale, "bias": bias}, "batch_stats": statistics}
        return layer.apply(variables, x, mutable="batch_stats")[0]

    def in_torch(x, scale, bias):
        run = partial(torch.nn.functional.batch_norm, training=True)
        tensors = tensor(x), tensor(scale), tensor(bias)
        return lambda x, scale, bias: run(x, None, None, scale, bias), tensors

    return Case(
        "batch norm",
        f"{batch}x{size}x{size}x{channels}",
        lambda rng: (
            normal(rng, batch, size, size, channels),
            normal(rng, channels),
            normal(rng, channels),
        ),
        lambda *arguments: ops.batch_norm(*arguments)[0],
        stock,
        in_torch,
    )


def layer_norm(rows, features):
    def in_torch(*arrays):
        run = torch.nn.functional.layer_norm
        return lambda x, *rest: run(x, (features,), *rest), list(map(tensor, arrays))

    return Case(
        "layer norm",
        f"{rows}x{features}",
        lambda rng: (normal(rng, rows, features), normal(rng, features), normal(rng, features)),
        lambda *arguments: ops.layer_norm(*arguments)[0],
        lambda x, scale, bias: nn.LayerNorm(1e-5).apply(
            {"params": {"scale": scale, "bias": bias}}, x
        ),
        in_torch,
    )


def random_case(rng):
    """A shape that nothing was tuned to, of up to about two GFLOP and 20 MB an array."""

    def draw(low, high):
        return round(np.exp(rng.uniform(np.log(low), np.log(high))))

    while True:
        batch, size, inputs, outputs = draw(1, 64), draw(5, 112), draw(3, 512), draw(4, 512)
        kernel, stride = int(rng.choice([1, 3, 3, 3, 5, 7])), int(rng.choice([1, 1, 2]))
        window, groups, pixels = draw(2, 4), draw(2, 16), batch * size**2
        products = pixels * kernel**2 * inputs * outputs / stride**2
        if 2e4 < pixels * max(inputs, outputs) < 5e6 and products < 1e9:
            break
    wide = (-(-count // groups) * groups for count in (inputs, outputs))
    dense = conv("dense", batch, size, inputs, outputs, kernel, stride)
    cases = [
        *[dense] * 4,
        conv("grouped", batch, size, *wide, kernel, stride, groups),
        depthwise(batch, size, inputs, max(kernel, 3), stride),
        pool("max pool", "max", batch, size, inputs, window, draw(1, window)),
        pool("average pool", "avg", batch, size, inputs, window, draw(1, window)),
        lstm(size, batch, inputs, outputs),
        batch_norm(batch, size, inputs),
        layer_norm(pixels, max(inputs, 8)),  # of fewer, the variance in Flax is inexact
    ]
    return cases[rng.integers(len(cases))]


# Each family starts with a tiny shape, and ends with one of about ten times the usual size.
CASES = [
    depthwise(2, 8, 16, 3),
    depthwise(16, 56, 96, 3),
    depthwise(16, 56, 96, 3, stride=2),
    depthwise(32, 7, 576, 3),
    depthwise(16, 48, 16, 3),
    depthwise(16, 14, 240, 5),
    depthwise(8, 38, 144, 5, stride=2),
    depthwise(32, 112, 32, 3),
    conv("grouped", 2, 8, 16, 16, 3, groups=2),
    conv("grouped", 16, 28, 64, 64, 3, groups=4),
    conv("grouped", 4, 28, 128, 128, 3, groups=32),
    conv("grouped", 16, 14, 256, 256, 3, groups=2),
    conv("grouped", 8, 28, 128, 128, 3, stride=2, groups=8),
    conv("grouped", 16, 28, 240, 240, 1, groups=3),
    conv("grouped", 32, 56, 64, 64, 3, groups=4),
    conv("1x1", 2, 8, 16, 32, 1),
    conv("1x1", 16, 28, 96, 192, 1),
    conv("1x1", 16, 56, 24, 144, 1),
    conv("1x1", 32, 7, 512, 512, 1),
    conv("1x1", 8, 14, 384, 64, 1),
    conv("1x1", 16, 28, 128, 256, 1, stride=2),
    conv("1x1", 32, 56, 64, 256, 1),
    conv("wide 3x3", 1, 7, 96, 96, 3),
    conv("wide 3x3", 16, 28, 96, 96, 3),
    conv("wide 3x3", 32, 8, 256, 256, 3),
    conv("wide 3x3", 16, 14, 192, 384, 3),
    conv("wide 3x3", 16, 7, 512, 512, 3),
    conv("wide 3x3", 16, 28, 128, 256, 3, stride=2),
    conv("wide 3x3", 24, 56, 128, 128, 3),
    conv("other dense", 2, 8, 8, 8, 3),
    conv("other dense", 32, 32, 64, 64, 3),
    conv("other dense", 32, 16, 32, 32, 3),
    conv("other dense", 32, 32, 16, 16, 3),
    conv("other dense", 32, 32, 16, 32, 3, stride=2),
    conv("other dense", 32, 32, 1, 6, 5),
    conv("other dense", 32, 14, 6, 16, 5),
    conv("other dense", 4, 224, 3, 64, 7, stride=2),
    conv("other dense", 32, 96, 16, 16, 3),
    pool("max pool", "max", 2, 8, 16, 2, 2),
    pool("max pool", "max", 32, 56, 64, 2, 2),
    pool("max pool", "max", 32, 28, 6, 2, 2),
    pool("max pool", "max", 16, 14, 256, 2, 2),
    pool("max pool", "max", 32, 56, 64, 3, 2, pad=1),
    pool("max pool", "max", 16, 27, 96, 3, 2),
    pool("max pool", "max", 16, 14, 192, 3, 1, pad=1),
    pool("max pool", "max", 32, 112, 64, 3, 2, pad=1),
    pool("average pool", "avg", 2, 8, 16, 2, 2),
    pool("average pool", "avg", 32, 56, 64, 2, 2),
    pool("average pool", "avg", 16, 17, 192, 3, 1, pad=1),
    pool("average pool", "avg", 32, 7, 512, 7, 7),
    pool("average pool", "avg", 32, 112, 64, 2, 2),
    lstm(5, 2, 8, 8),
    lstm(50, 8, 32, 32),
    lstm(100, 32, 128, 128),
    lstm(500, 1, 40, 128),
    lstm(35, 20, 200, 200),
    lstm(64, 64, 256, 512),
    batch_norm(2, 8, 16),
    batch_norm(32, 32, 16),
    batch_norm(16, 56, 96),
    batch_norm(32, 7, 512),
    batch_norm(32, 112, 64),
    layer_norm(16, 32),
    layer_norm(2048, 256),
    layer_norm(16384, 768),
]
