"""A training step with momentum: through `Model` and Flax, beside stock Flax and PyTorch."""

import itertools

import jax
import numpy as np
import optax
import torch
from flax import nnx

import msjax.nnx
from benchmarks import frameworks, networks, torch_networks
from benchmarks.race import Contender, race, require_agreement, timed
from msjax.train.stepping import Stepper

RATE, MOMENTUM, BATCHES = 1e-3, 0.9, 32
INPUT_SHAPES = {
    "lenet5": (32, 32, 32, 1),
    "resnet20": (32, 32, 32, 3),
    "mobilenetv2_035": (16, 96, 96, 3),
    "language_model": (35, 20),
}


def draw_batches(shape):
    rng = np.random.default_rng(0)
    if len(shape) == 2:
        return rng.integers(networks.WORDS, size=(2, BATCHES, *shape), dtype=np.int32)
    labels = rng.integers(networks.CLASSES, size=(BATCHES, shape[0]), dtype=np.int32)
    return rng.standard_normal((BATCHES, *shape), np.float32), labels


def in_flax(network, inputs, labels):
    optimizer = nnx.Optimizer(network, optax.sgd(RATE, MOMENTUM), wrt=nnx.Param)
    graph, state = nnx.split((network, optimizer))
    leaves, tree = jax.tree.flatten(jax.tree.map(lambda leaf: leaf.copy(), state))

    def step(leaves, x, labels):
        network, optimizer = nnx.merge(graph, tree.unflatten(leaves))
        loss, gradients = nnx.value_and_grad(
            lambda m: optax.softmax_cross_entropy_with_integer_labels(m(x), labels).mean()
        )(network)
        optimizer.update(network, gradients)
        return jax.tree.leaves(nnx.state((network, optimizer))), loss

    program, *figures = frameworks.compile_jax(step, leaves, inputs[0], labels[0], donate_argnums=0)
    batches = itertools.cycle(zip(inputs, labels, strict=True))

    def run():
        leaves[:], loss = program(leaves, *next(batches))
        return loss.item()

    return Contender(run, *figures)


def in_torch(network, inputs, labels, compiled):
    """The contender, and its first two losses."""
    module = torch_networks.twin(network)
    optimizer = torch.optim.SGD(module.parameters(), RATE, MOMENTUM, fused=True)
    pairs = zip(inputs, labels.astype(np.int64), strict=True)
    batches = itertools.cycle([tuple(map(frameworks.tensor, pair)) for pair in pairs])

    def loss_of(x, labels):
        return torch.nn.functional.cross_entropy(module(x).flatten(0, -2), labels.ravel())

    torch.compiler.reset()
    loss_of = torch.compile(loss_of) if compiled else loss_of

    def run():
        optimizer.zero_grad()
        loss = loss_of(*next(batches))
        loss.backward()
        optimizer.step()
        return loss.item()

    losses, seconds = timed(lambda: [run(), run()])
    return frameworks.in_torch(run, seconds if compiled else None), losses


def in_model(path, network, inputs, labels):
    """`train_step` and `fit`, on one model."""
    model, rows = msjax.load(path), np.eye(networks.CLASSES, dtype=np.float32)[labels]
    networks.copy_weights(network, model)
    model.learning_rate = RATE
    stepper = Stepper(model.program, model.placement)
    program, seconds = timed(lambda: stepper.compile(model.state, [inputs[0], rows[0]]))
    memory = program.memory_analysis()
    recycled = memory.output_size_in_bytes - sum(v.nbytes for v in model.variables.values())
    figures = seconds, memory.temp_size_in_bytes + recycled
    batches = itertools.cycle(zip(inputs, rows, strict=True))
    data = np.concatenate(inputs), np.concatenate(rows)
    return (
        Contender(lambda: model.train_step(*next(batches)).item(), *figures),
        Contender(lambda: model.fit(data, progress=False), calls=BATCHES),
    )


def measure(name, path):
    """`path` is the workload's `.ms` file, or None."""
    build, data = getattr(networks, name), draw_batches(INPUT_SHAPES[name])
    network, contenders = build(msjax.nnx, nnx.Rngs(0)), {}
    if path:
        contenders["train_step"], fit = in_model(path, network, *data)
    contenders["msjax.nnx"] = in_flax(network, *data)
    contenders["stock"] = in_flax(build(networks.STOCK, nnx.Rngs(0)), *data)
    losses = {label: [each.run(), each.run()] for label, each in contenders.items()}
    for label, compiled in ("PyTorch", False), ("torch.compile", True):
        contenders[label], losses[label] = in_torch(network, *data, compiled)
    require_agreement(losses, 10 * frameworks.TOLERANCES["float32"])
    if path:
        fit.compile_seconds = timed(fit.run)[1] - timed(fit.run)[1]
        contenders["fit"] = fit
    return {"family": "training", "work": name, "contenders": race(contenders, seconds=0.5)}
