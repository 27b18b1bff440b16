"""What a user waits for besides the arithmetic: the first step, and the host's share of each."""

import json
import os
import subprocess
import sys
import tempfile
import time

import jax
import numpy as np

import msjax

STEPS = 200


def batch_for(model):
    return [np.ones(spec.shape, spec.dtype) / spec.shape[-1] for spec in model.inputs]


def first_step_seconds(path):
    start = time.perf_counter()
    model = msjax.load(path)
    model.train_step(*batch_for(model)).block_until_ready()
    return time.perf_counter() - start


def host_microseconds(path):
    """The median time that `train_step` takes to return, with the device idle."""
    model, times = msjax.load(path), []
    model.learning_rate, batch = 0, jax.device_put(batch_for(model))
    for _ in range(STEPS):
        start = time.perf_counter()
        loss = model.train_step(*batch)
        times.append(time.perf_counter() - start)
        loss.block_until_ready()
    return 1e6 * np.median(times)


def measure(name, path):
    """Each start is a process of its own, and the second finds the first one's cache."""
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": cache}
        environment["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
        command = [sys.executable, "-m", __name__, path]
        cold, cached = (json.loads(subprocess.check_output(command, env=environment)) for _ in "12")
    return {"work": name, "cold_s": cold, "cached_s": cached, "host_us": host_microseconds(path)}


if __name__ == "__main__":
    print(first_step_seconds(sys.argv[1]))
