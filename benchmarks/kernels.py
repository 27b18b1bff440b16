"""Time each kernel's forward plus all gradients, beside stock JAX and PyTorch.

python benchmarks/kernels.py [FAMILY ...] [--scan]
"""

import argparse
import importlib.util

import jax
import numpy as np
from timing import race
from workloads import WORKLOADS, normal

SCAN_STEPS = 2


def compiled_step(function, arguments, dy, scan):
    def step(arguments, dy):
        y, pull = jax.vjp(function, *arguments)
        return y, pull(dy)

    if scan:
        operands = jax.tree.map(lambda a: np.stack([a] * SCAN_STEPS), (arguments, dy))
        run = jax.jit(lambda *operands: jax.lax.map(lambda pair: step(*pair), operands))
    else:
        operands, run = (arguments, dy), jax.jit(step)
    operands = jax.device_put(operands)
    program = run.lower(*operands).compile()
    return lambda: jax.block_until_ready(program(*operands)), program.memory_analysis()


def torch_step(workload, arguments, dy):
    import torch

    function, tensors = workload.torch(torch, *arguments)
    tensors = [tensor.requires_grad_() for tensor in tensors]
    cotangent = torch.tensor(dy)
    cotangent = cotangent.permute(0, 3, 1, 2) if dy.ndim == 4 else cotangent

    def run():
        y = function(*tensors)
        return y.detach(), torch.autograd.grad(y, tensors, cotangent)[0]

    return run


def require_agreement(got, want):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-4 * np.abs(b).max())


def measure(workload, scan):
    rng = np.random.default_rng(0)
    arguments = workload.arguments(rng)
    dy = normal(rng, *jax.eval_shape(workload.stock, *arguments).shape)
    ours, memory = compiled_step(workload.ours, arguments, dy, scan)
    stock, stock_memory = compiled_step(workload.stock, arguments, dy, scan)
    y, gradients = ours()
    require_agreement((y, gradients), stock())
    contenders = {"msjax": ours, "stock": stock}
    if not scan and importlib.util.find_spec("torch"):
        contenders["torch"] = torch_step(workload, arguments, dy)
        theirs = [t.permute(0, 2, 3, 1) if t.ndim == 4 else t for t in contenders["torch"]()]
        require_agreement((y, gradients[0]), [t.numpy() for t in theirs])
    del y, gradients
    operands = memory.argument_size_in_bytes + memory.output_size_in_bytes
    limit = max(4 * operands, stock_memory.temp_size_in_bytes)
    return race(contenders), memory.temp_size_in_bytes / limit


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", help="run only families that contain one of these")
    parser.add_argument("--scan", action="store_true", help="time two steps inside lax.scan")
    options = parser.parse_args()
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}; times in ms\n")
    print("| family | shape | msjax | stock | PyTorch | vs stock | vs PyTorch | memory / limit |")
    print("| --- | --- |" + " ---: |" * 6)
    for workload in WORKLOADS:
        if options.families and not any(name in workload.family for name in options.families):
            continue
        times, memory = measure(workload, options.scan)
        ours, stock, torch = (times.get(name, np.nan) for name in ("msjax", "stock", "torch"))
        print(
            f"| {workload.family} | {workload.label} | {ours:.2f} | {stock:.2f} | {torch:.2f} "
            f"| {stock / ours:.1f}x | {torch / ours:.2f}x | {memory:.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
