"""Train a .ms file on generated images, resume it, and export it for MindSpore Lite."""

import tempfile
from pathlib import Path

import numpy as np

import msjax
from msjax.train import Checkpoint, StepDecay

LENET = Path(__file__).parent.parent / "tests/data/models/lenet_momentum/model.ms"


def bars(count, rng):
    """Noisy 28x20 images, whose class is the row of a bright bar."""
    labels = rng.integers(10, size=count)
    images = rng.normal(0, 0.3, (count, 28, 20, 1))
    images[np.arange(count), 4 + 2 * labels] += 1
    return images, labels


rng = np.random.default_rng(0)
train, test = bars(1000, rng), bars(200, rng)

with tempfile.TemporaryDirectory() as folder:
    checkpoint, deployed = Path(folder, "trained.ms"), Path(folder, "deploy.ms")

    model = msjax.load(LENET)
    model.learning_rate = 0.005
    model.fit(train, epochs=2, callbacks=[StepDecay(0.5), Checkpoint(checkpoint)], progress=True)

    model = msjax.load(checkpoint)
    model.fit(train, epochs=1, validation=test, progress=True)
    model.save(deployed, inference=True)

    print(f"accuracy of the export: {msjax.load(deployed).evaluate(test)['accuracy']:.0%}")
