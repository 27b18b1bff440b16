"""Time Flax models and layers on msjax's kernels: python benchmarks/flax_step.py"""

import jax
import numpy as np
import optax
from flax import nnx
from timing import race

import msjax.nnx
from msjax import ops

# Expansion, channels at width 0.35, repeats and stride.
STAGES = (
    (1, 8, 1, 1),
    (6, 8, 2, 2),
    (6, 16, 3, 2),
    (6, 24, 4, 2),
    (6, 32, 3, 1),
    (6, 56, 3, 2),
    (6, 112, 1, 1),
)


def unit(inputs, outputs, size, rngs, stride=1, groups=1):
    conv = nnx.Conv(
        inputs, outputs, (size, size), stride, feature_group_count=groups, use_bias=False, rngs=rngs
    )
    return [conv, nnx.BatchNorm(outputs, rngs=rngs), jax.nn.relu6]


class InvertedResidual(nnx.Module):
    def __init__(self, inputs, outputs, expansion, stride, rngs):
        wide = inputs * expansion
        layers = unit(inputs, wide, 1, rngs) if expansion > 1 else []
        layers += unit(wide, wide, 3, rngs, stride, groups=wide) + unit(wide, outputs, 1, rngs)[:2]
        self.layers, self.skips = nnx.Sequential(*layers), stride == 1 and inputs == outputs

    def __call__(self, x):
        return x + self.layers(x) if self.skips else self.layers(x)


def mobilenet_v2(rngs):
    layers, inputs = unit(3, 16, 3, rngs, stride=2), 16
    for expansion, outputs, repeats, stride in STAGES:
        for index in range(repeats):
            layers.append(
                InvertedResidual(inputs, outputs, expansion, 1 if index else stride, rngs)
            )
            inputs = outputs
    layers += unit(inputs, 1280, 1, rngs)
    return nnx.Sequential(*layers, lambda x: x.mean((1, 2)), nnx.Linear(1280, 10, rngs=rngs))


def stepper(model, x, labels):
    graph, state = nnx.split((model, nnx.Optimizer(model, optax.sgd(1e-3, 0.9), wrt=nnx.Param)))
    leaves, tree = jax.tree.flatten(state)

    @jax.jit
    def step(leaves, x):
        model, optimizer = nnx.merge(graph, tree.unflatten(leaves))
        loss, gradients = nnx.value_and_grad(
            lambda m: ops.sparse_softmax_cross_entropy(m(x), labels).mean()
        )(model)
        optimizer.update(model, gradients)
        return jax.tree.leaves(nnx.state((model, optimizer))), loss

    def run():
        leaves[:], loss = step(leaves, x)
        return loss.item()

    return run


def gradient(function, *arguments):
    run = jax.jit(jax.grad(lambda *arguments: (function(*arguments) ** 2).sum()))
    run(*arguments)
    return lambda: jax.block_until_ready(run(*arguments))


def main():
    rng = np.random.default_rng(0)
    x, labels = rng.standard_normal((16, 96, 96, 3), np.float32), rng.integers(10, size=16)
    models = {
        "stock": mobilenet_v2(nnx.Rngs(0)),
        "msjax": msjax.nnx.accelerate(mobilenet_v2(nnx.Rngs(0))),
    }
    steps = {name: stepper(model, x, labels) for name, model in models.items()}
    print(
        "first losses:",
        {name: [round(step(), 4) for _ in range(2)] for name, step in steps.items()},
    )
    print("MobileNetV2 step, ms:", race(steps))

    images, sequences = (
        jax.numpy.asarray(rng.standard_normal(s, np.float32))
        for s in ((16, 28, 28, 96), (100, 32, 128))
    )
    conv = msjax.nnx.Conv(96, 96, (3, 3), feature_group_count=96, use_bias=False, rngs=nnx.Rngs(0))
    bare = gradient(
        lambda w, x: ops.conv2d(x, w, padding="same", groups=96), conv.kernel[...], images
    )
    print("depthwise, ms:", race({"layer": gradient(lambda m, x: m(x), conv, images), "op": bare}))
    lstm = msjax.nnx.LSTM(128, 128, time_major=True, rngs=nnx.Rngs(0))
    bare = gradient(
        lambda w, x: ops.lstm(x, w)[0],
        jax.device_put(ops.LSTMWeights(*lstm.to_torch().values())),
        sequences,
    )
    print("LSTM, ms:", race({"layer": gradient(lambda m, x: m(x)[0], lstm, sequences), "op": bare}))


if __name__ == "__main__":
    main()
