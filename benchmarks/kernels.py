"""Each kernel's forward plus all gradients, beside stock JAX and PyTorch."""

import jax
import numpy as np
import torch

from benchmarks import frameworks
from benchmarks.kernel_cases import normal
from benchmarks.race import Contender, race, require_agreement, timed

SCAN_STEPS = 2
TINY_ELEMENTS = 10_000  # below this, a time is mostly the cost of a call


def in_jax(function, arguments, dy, mode):
    def step(arguments, dy):
        y, pull = jax.vjp(function, *arguments)
        return y, pull(dy)

    def scan(*operands):
        return jax.lax.map(lambda pair: step(*pair), operands)

    operands = arguments, dy
    if mode == "scan":
        operands = jax.tree.map(lambda a: np.stack([a] * SCAN_STEPS), operands)
    operands = jax.device_put(operands)
    if mode == "eager":
        program, seconds, peak = step, timed(lambda: step(*operands))[1], None
    else:
        program, seconds, peak = frameworks.compile_jax(scan if mode == "scan" else step, *operands)
    calls = SCAN_STEPS if mode == "scan" else 1
    return Contender(lambda: jax.block_until_ready(program(*operands)), seconds, peak, calls)


def in_torch(case, arguments, dy):
    function, tensors = case.torch(*arguments)
    tensors, cotangent = [tensor.requires_grad_() for tensor in tensors], frameworks.tensor(dy)

    def run():
        y = function(*tensors)
        return y, torch.autograd.grad(y, tensors, cotangent)[0]

    return frameworks.in_torch(run)


def measure(case, dtype, mode):
    rng = np.random.default_rng(0)
    wide = case.arguments(rng)
    arguments, dy = jax.tree.map(
        lambda array: array.astype(dtype),
        (wide, normal(rng, *jax.eval_shape(case.stock, *wide).shape)),
    )
    contenders = {
        "msjax": in_jax(case.ours, arguments, dy, mode),
        "stock": in_jax(case.stock, arguments, dy, mode),
    }
    results = {name: contender.run() for name, contender in contenders.items()}
    if mode == "scan":
        results = jax.tree.map(lambda array: array[0], results)
    contenders["PyTorch"] = in_torch(case, arguments, dy)
    results["PyTorch"] = list(map(frameworks.array, contenders["PyTorch"].run()))
    require_agreement(results, frameworks.TOLERANCES[dtype])
    del results
    row = {"family": case.family, "work": case.label, "tiny": wide[0].size < TINY_ELEMENTS}
    return row | {"contenders": race(contenders)}
