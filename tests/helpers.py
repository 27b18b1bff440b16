"""What several test modules share."""

import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from msjax import schema
from msjax.schema import MetaGraph, Node, Primitive, SubGraph, Tensor
from msjax.schema.records import code_of

ROOT = Path(__file__).parent.parent
MODELS = ROOT / "tests" / "data" / "models"
MODEL_NAMES = sorted(path.name for path in MODELS.iterdir())


def outside(variable, *parts):
    """A path that an environment variable gives. Without it the test is skipped."""
    if variable not in os.environ:
        pytest.skip(f"{variable} is not set")
    return Path(os.environ[variable], *parts)


def model_path(name):
    return MODELS / name / "model.ms"


def about(folder):
    return json.loads((folder / "about.json").read_text())


def golden(name):
    with np.load(MODELS / name / "golden.npz") as file:
        return dict(file)


def golden_batches(name):
    arrays = golden(name)
    return [(arrays[f"step{step}/in0"], arrays[f"step{step}/in1"]) for step in range(3)]


def normal(rng, *shape):
    return rng.standard_normal(shape).astype(np.float32)


def assert_close(got, want, tolerance=1e-5):
    """Pytrees of the same shapes, equal within `tolerance * (1 + abs(want))`."""
    got, want = (jax.tree.leaves(tree) for tree in (got, want))
    for a, b in zip(got, want, strict=True):
        a, b = (np.asarray(array, np.float64) for array in (a, b))
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance, strict=True)


def value_and_gradients(function, arguments, cotangent):
    def run(arguments, cotangent):
        value, pull = jax.vjp(function, *arguments)
        return value, pull(cotangent)

    return jax.jit(run)(arguments, cotangent)


def torch_value_and_gradients(torch, function, arguments, rng):
    """PyTorch's result in float64, and the random cotangent that its gradients are for."""
    tensors = jax.tree.map(
        lambda a: torch.tensor(a, dtype=torch.float64, requires_grad=True), arguments
    )
    value = function(*tensors)
    cotangent = jax.tree.map(lambda output: normal(rng, *output.shape), value)
    seeds = [torch.tensor(leaf, dtype=torch.float64) for leaf in jax.tree.leaves(cotangent)]
    gradients = torch.autograd.grad(jax.tree.leaves(value), jax.tree.leaves(tensors), seeds)
    return jax.tree.map(lambda tensor: tensor.detach().numpy(), (value, gradients)), cotangent


def python(*arguments, **options):
    """Run a fresh interpreter, with warnings as errors."""
    command = [sys.executable, "-W", "error", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


class Builder:
    """Writes small graphs. Each method returns the index of the tensor that it adds."""

    def __init__(self):
        self.tensors, self.nodes, self.inputs = [], [], []

    def _add(self, tensor):
        self.tensors.append(tensor._replace(name=tensor.name or f"data-{len(self.tensors)}"))
        return len(self.tensors) - 1

    def input(self, name, shape, dtype="float32"):
        tensor = Tensor(name=name, dims=shape, data_type=code_of(dtype), format="NHWC")
        self.inputs.append(self._add(tensor))
        return self.inputs[-1]

    def constant(self, value, name=None):
        value = np.asarray(value)
        value = value.astype(
            {"float64": "float32", "int64": "int32"}.get(value.dtype.name, value.dtype)
        )
        return self._add(Tensor(name=name, format="NHWC").with_array(value))

    def node(self, kind, *inputs, outputs=1, name=None, **attributes):
        made = tuple(
            self._add(Tensor(2, code_of("float32"), format="NHWC")) for _ in range(outputs)
        )
        name = name or f"{kind}-{len(self.nodes)}"
        self.nodes.append(Node(name, 0, Primitive(kind, **attributes), inputs, made))
        return made[0] if outputs == 1 else made

    def file(self, *outputs):
        inputs, nodes, tensors = map(tuple, (self.inputs, self.nodes, self.tensors))
        whole = SubGraph(
            "main", inputs, outputs, tuple(range(len(nodes))), tuple(range(len(tensors)))
        )
        return MetaGraph(
            None, "MindSpore Lite 2.0.0", 3, inputs, outputs, 0, nodes, tensors, (whole,)
        )

    def bytes(self, *outputs):
        return schema.to_bytes(self.file(*outputs))


def run_in_lite(folder, jobs, threads=3):
    """Run `{name: (bytes of a file, inputs)}` in MindSpore Lite. A job that fails gives None."""
    interpreter = outside("MSJAX_LITE_PYTHON")
    for index, (content, inputs) in enumerate(jobs.values()):
        (folder / f"{index}.ms").write_bytes(content)
        np.savez(folder / f"{index}.in.npz", *inputs)
    subprocess.run(
        [interpreter, ROOT / "tests" / "lite_runner.py", folder, str(threads)],
        check=True,
        timeout=300,
    )

    def outputs(path):
        if not path.exists():
            return None
        with np.load(path) as file:
            return list(file.values())

    return {name: outputs(folder / f"{index}.out.npz") for index, name in enumerate(jobs)}
