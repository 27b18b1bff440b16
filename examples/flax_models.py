"""Train a CNN and a padded bidirectional LSTM in NNX, on generated data."""

import numpy as np
from flax import nnx

import msjax.nnx
from msjax import ops, optim

rng = np.random.default_rng(0)


class CNN(nnx.Module):
    def __init__(self, rngs):
        self.layers = nnx.Sequential(
            nnx.Conv(1, 16, (3, 3), rngs=rngs),
            nnx.relu,
            nnx.Conv(16, 16, (3, 3), feature_group_count=16, rngs=rngs),
            msjax.nnx.BatchNorm(16, momentum=0.8, rngs=rngs),
            msjax.nnx.MaxPool((3, 3), ceil_mode=True),
        )
        self.head = nnx.Linear(16, 2, rngs=rngs)

    def __call__(self, images):
        return self.head(self.layers(images).mean((1, 2)))


def bars():
    """Is the bright bar a row or a column?"""
    images, labels = rng.normal(0, 0.2, (32, 10, 10, 1)), rng.integers(2, size=32)
    images[labels == 0, 4] += 1
    images[labels == 1, :, 4] += 1
    return (images,), labels


class Reader(nnx.Module):
    def __init__(self, rngs):
        self.lstm = msjax.nnx.LSTM(1, 16, bidirectional=True, rngs=rngs)
        self.head = nnx.Linear(16, 2, rngs=rngs)

    def __call__(self, sequences, lengths):
        _, (h, _) = self.lstm(sequences, lengths=lengths)
        return self.head(h.sum(0))


def sums():
    """Is the sum of the real steps positive? The padding is NaN, and does no harm."""
    sequences, lengths = rng.normal(size=(32, 12, 1)), rng.integers(1, 13, size=32)
    sequences[np.arange(12) >= lengths[:, None]] = np.nan
    return (sequences, lengths), np.int32(np.nansum(sequences, (1, 2)) > 0)


@nnx.jit
def train_step(model, optimizer, inputs, labels):
    gradients = nnx.grad(lambda m: ops.sparse_softmax_cross_entropy(m(*inputs), labels).mean())(
        model
    )
    optimizer.update(model, gradients)


for model, draw in (msjax.nnx.accelerate(CNN(nnx.Rngs(0))), bars), (Reader(nnx.Rngs(0)), sums):
    optimizer = nnx.Optimizer(model, optim.adam(0.01), wrt=nnx.Param)
    for _ in range(200):
        train_step(model, optimizer, *draw())
    model.eval()
    accuracy = np.mean([model(*x).argmax(1) == labels for x, labels in (draw() for _ in range(8))])
    print(f"{type(model).__name__}: {accuracy:.0%}")
