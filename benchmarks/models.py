"""Time a training step of .ms files through each interface, beside a bare jitted loop.

python benchmarks/models.py MODEL.ms ...
"""

import sys
import time
from pathlib import Path

import jax
import numpy as np
from timing import race

import msjax

STEPS = 32


def measure(path):
    start = time.perf_counter()
    model, rng = msjax.load(path), np.random.default_rng(0)
    (size, *image), target = (spec.shape for spec in model.inputs)
    x = rng.standard_normal((STEPS * size, *image), np.float32)
    labels = np.eye(target[1], dtype=np.float32)[rng.integers(target[1], size=len(x))]
    batches = list(zip(np.split(x, STEPS), np.split(labels, STEPS), strict=True))
    model.train_step(*batches[0]).block_until_ready()
    cold = time.perf_counter() - start
    model.learning_rate = 1e-4
    step, bare = (
        jax.jit(model.program.train_step, donate_argnums=0),
        {"state": model.program.init()},
    )
    bare["state"].variables.update(model.program.with_learning_rate(bare["state"].variables, 1e-4))

    def bare_loop():
        for batch in batches:
            bare["state"], loss = step(bare["state"], batch)
        loss.block_until_ready()

    contenders = {
        "bare": bare_loop,
        "train_step": lambda: jax.block_until_ready(
            [model.train_step(*batch) for batch in batches]
        ),
        "fit": lambda: model.fit((x, labels), progress=False),
        "predict": lambda: [model.predict(batch[0]) for batch in batches],
    }
    for warm_up in contenders.values():
        warm_up()
    times = " | ".join(f"{total / STEPS:.2f}" for total in race(contenders).values())
    print(f"| {Path(path).parent.name} | {times} | {cold:.1f} s |", flush=True)


if __name__ == "__main__":
    print("| model | bare loop | `train_step` | `fit` | `predict` | load and first step |")
    print("| --- |" + " ---: |" * 5)
    for path in sys.argv[1:]:
        measure(path)
