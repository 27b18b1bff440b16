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

STEPS = 60


def batch_for(model):
    return [np.ones(spec.shape, spec.dtype) / spec.shape[-1] for spec in model.inputs]


def first_step_seconds(path):
    start = time.perf_counter()
    model = msjax.load(path)
    model.train_step(*batch_for(model)).block_until_ready()
    return time.perf_counter() - start


def host_microseconds(path):
    """The calling thread's median time in `train_step`, and in a bare jitted step."""
    model = msjax.load(path)
    model.learning_rate, batch = 0, jax.device_put(batch_for(model))
    jitted = jax.jit(model.program.train_step, donate_argnums=0)

    def bare(*batch):
        model.state, loss = jitted(model.state, batch)
        return loss

    times = {model.train_step: [], bare: []}
    for step, seconds in list(times.items()) * STEPS:
        start = time.thread_time()
        loss = step(*batch)
        seconds.append(time.thread_time() - start)
        loss.block_until_ready()
    return [1e6 * np.median(seconds) for seconds in times.values()]


def measure(name, path):
    """Each start is a process of its own, and the second finds the first one's cache."""
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": cache}
        environment["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
        command = [sys.executable, "-m", __name__, path]
        cold, cached = (json.loads(subprocess.check_output(command, env=environment)) for _ in "12")
    host, bare = host_microseconds(path)
    return {"work": name, "cold_s": cold, "cached_s": cached, "host_us": host, "bare_us": bare}


if __name__ == "__main__":
    print(first_step_seconds(sys.argv[1]))
