"""Each kernel as msjax, stock JAX and PyTorch compute it, on the same inputs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import lax

from msjax import ops


@dataclass
class Workload:
    family: str
    label: str
    arguments: Callable  # a random generator to NumPy arrays
    ours: Callable
    stock: Callable
    torch: Callable  # the torch module and those arrays to a function and its tensors


def normal(rng, *shape, scale=1.0):
    return rng.standard_normal(shape, np.float32) * np.float32(scale)


def channels_last(torch, array):
    return torch.tensor(array).permute(0, 3, 1, 2)


def conv(family, batch, size, inputs, outputs, kernel, stride=1, groups=1):
    pad = kernel // 2

    def in_torch(torch, x, w):
        w = torch.tensor(w).permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last)
        run = partial(torch.nn.functional.conv2d, stride=stride, padding=pad, groups=groups)
        return run, (channels_last(torch, x), w)

    grouping = f", {groups} groups" if 1 < groups < inputs else ""
    widening = f" to {outputs}" if outputs != inputs else ""
    return Workload(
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

    def in_torch(torch, x):
        run = getattr(torch.nn.functional, f"{kind}_pool2d")
        return partial(run, kernel_size=window, **options), (channels_last(torch, x),)

    return Workload(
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
    layer = nn.RNN(nn.OptimizedLSTMCell(hidden), time_major=True)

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

    def in_torch(torch, x, cell):
        module = torch.nn.LSTM(features, hidden)
        values = [*joined(cell), np.zeros(4 * hidden, np.float32)]
        for parameter, value in zip(module.parameters(), values, strict=True):
            parameter.data = torch.tensor(np.asarray(value))
        return lambda x, *weights: module(x)[0], (torch.tensor(x), *module.parameters())

    return Workload(
        "lstm",
        f"T={steps}, B={batch}, I={features}, H={hidden}",
        arguments,
        lambda x, cell: ops.lstm(x, ops.LSTMWeights(*joined(cell)))[0],
        lambda x, cell: layer.apply({"params": {"cell": cell}}, x),
        in_torch,
    )


def batch_norm(batch, size, channels):
    layer = nn.BatchNorm(use_running_average=False)
    statistics = {"mean": np.zeros(channels, np.float32), "var": np.ones(channels, np.float32)}

    def stock(x, scale, bias):
        variables = {"params": {"scale": scale, "bias": bias}, "batch_stats": statistics}
        return layer.apply(variables, x, mutable="batch_stats")[0]

    def in_torch(torch, x, scale, bias):
        run = partial(torch.nn.functional.batch_norm, training=True)
        tensors = channels_last(torch, x), torch.tensor(scale), torch.tensor(bias)
        return lambda x, scale, bias: run(x, None, None, scale, bias), tensors

    return Workload(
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


WORKLOADS = [
    depthwise(16, 56, 96, 3),
    depthwise(16, 56, 96, 3, stride=2),
    depthwise(32, 7, 576, 3),
    depthwise(16, 48, 16, 3),
    depthwise(16, 14, 240, 5),
    depthwise(8, 38, 144, 5, stride=2),
    conv("grouped", 16, 28, 64, 64, 3, groups=4),
    conv("grouped", 4, 28, 128, 128, 3, groups=32),
    conv("grouped", 16, 14, 256, 256, 3, groups=2),
    conv("grouped", 8, 28, 128, 128, 3, stride=2, groups=8),
    conv("grouped", 16, 28, 240, 240, 1, groups=3),
    conv("1x1", 16, 28, 96, 192, 1),
    conv("1x1", 16, 56, 24, 144, 1),
    conv("1x1", 32, 7, 512, 512, 1),
    conv("1x1", 8, 14, 384, 64, 1),
    conv("1x1", 16, 28, 128, 256, 1, stride=2),
    conv("wide 3x3", 16, 28, 96, 96, 3),
    conv("wide 3x3", 8, 56, 128, 128, 3),
    conv("wide 3x3", 32, 8, 256, 256, 3),
    conv("wide 3x3", 16, 14, 192, 384, 3),
    conv("wide 3x3", 16, 7, 512, 512, 3),
    conv("wide 3x3", 16, 28, 128, 256, 3, stride=2),
    conv("other dense", 32, 32, 64, 64, 3),
    conv("other dense", 32, 16, 32, 32, 3),
    conv("other dense", 32, 32, 16, 16, 3),
    conv("other dense", 32, 32, 16, 32, 3, stride=2),
    conv("other dense", 32, 32, 1, 6, 5),
    conv("other dense", 32, 14, 6, 16, 5),
    conv("other dense", 4, 224, 3, 64, 7, stride=2),
    pool("max pool 2x2", "max", 32, 56, 64, 2, 2),
    pool("max pool 2x2", "max", 32, 28, 6, 2, 2),
    pool("max pool 2x2", "max", 16, 14, 256, 2, 2),
    pool("max pool 3x3", "max", 32, 56, 64, 3, 2, pad=1),
    pool("max pool 3x3", "max", 16, 27, 96, 3, 2),
    pool("max pool 3x3", "max", 16, 14, 192, 3, 1, pad=1),
    pool("average pool", "avg", 32, 56, 64, 2, 2),
    pool("average pool", "avg", 16, 17, 192, 3, 1, pad=1),
    pool("average pool", "avg", 32, 7, 512, 7, 7),
    lstm(50, 8, 32, 32),
    lstm(100, 32, 128, 128),
    lstm(64, 64, 256, 512),
    lstm(500, 1, 40, 128),
    lstm(35, 20, 200, 200),
    batch_norm(32, 32, 16),
    batch_norm(16, 56, 96),
    batch_norm(32, 7, 512),
]
