"""`predict` on an inference file, beside the MindSpore Lite runtime in its own Python."""

import json
import subprocess
import tempfile
from pathlib import Path

import numpy as np

import msjax
from benchmarks import frameworks
from benchmarks.race import Contender, race, require_agreement

CALLS = 50  # for each request, so that the pipe does not count


def measure(name, path, lite_python):
    model = msjax.load(path)
    x = np.random.default_rng(0).standard_normal(model.inputs[0].shape, np.float32)
    _, *figures = frameworks.compile_jax(model.program.predict, model.state.variables, [x])
    with tempfile.NamedTemporaryFile(suffix=".npy") as data:
        np.save(data.name, x)
        command = [lite_python, Path(__file__).with_name("lite_worker.py"), path, data.name]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([*command, str(CALLS)], **pipes) as worker:

            def in_lite():
                print(file=worker.stdin, flush=True)
                return np.array(json.loads(worker.stdout.readline()))

            contenders = {
                "predict": Contender(lambda: model.predict(x), *figures),
                "Lite": Contender(in_lite, calls=CALLS),
            }
            results = {label: each.run() for label, each in contenders.items()}
            require_agreement(results, frameworks.TOLERANCES["float32"])
            return {"family": "inference", "work": name, "contenders": race(contenders)}
