"""Import an inference file into NNX, train it under a new head, and write it back."""

import tempfile
from pathlib import Path

import numpy as np
import optax
from flax import nnx

import msjax.nnx

LENET = Path(__file__).parent.parent / "tests/data/models/lenet_momentum/infer.ms"

rng = np.random.default_rng(0)
images, labels = rng.normal(0, 0.3, (60, 28, 20, 1)), rng.integers(3, size=60)
images[np.arange(60), 6 + 7 * labels] += 1

backbone = msjax.nnx.load(LENET)
model = nnx.Sequential(backbone, nnx.Linear(10, 3, rngs=nnx.Rngs(0)))
model.train()
optimizer = nnx.Optimizer(model, optax.adam(0.003), wrt=nnx.Param)


@nnx.jit
def train_step(model, optimizer):
    def loss(model):
        return msjax.ops.sparse_softmax_cross_entropy(model(images), labels).mean()

    optimizer.update(model, nnx.grad(loss)(model))


for _ in range(60):
    train_step(model, optimizer)

with tempfile.TemporaryDirectory() as folder:
    backbone.save(Path(folder, "tuned.ms"))
    features = msjax.load(Path(folder, "tuned.ms")).predict(images)
print(f"accuracy: {np.mean(model.layers[1](features).argmax(1) == labels):.0%}")
