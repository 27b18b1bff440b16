"""Score msjax's checker beside JAX's and PyTorch's, all at their defaults.

python -m benchmarks.checkers
"""

import time
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.test_util import check_grads

import msjax
from benchmarks.planted import convolve, kernels
from msjax import ops

MAX_JACOBIAN = 5e7  # gradcheck builds two of these, an evaluation for each row


def by_msjax(kernel):
    return msjax.check_gradient(kernel.forward, kernel.args, backward=kernel.backward).ok


def by_jax(kernel):
    function = jax.custom_vjp(lambda *args: kernel.forward(*args))
    function.defvjp(
        lambda *args: (function(*args), args), lambda args, dy: kernel.backward(dy, *args)
    )
    try:
        check_grads(function, kernel.args, order=1, modes=["rev"])  # a custom_vjp has no other mode
    except AssertionError:
        return False
    return True


def by_torch(kernel, dtype=None):
    outputs, tree = jax.tree.flatten(kernel.forward(*kernel.args))
    if sum(a.size for a in kernel.args) * sum(o.size for o in outputs) > MAX_JACOBIAN:
        return None

    def to_jax(tensors):
        return [jnp.from_dlpack(tensor.detach().contiguous().clone()) for tensor in tensors]

    class Function(torch.autograd.Function):
        @staticmethod
        def forward(context, *tensors):
            context.args = to_jax(tensors)
            return tuple(
                torch.from_dlpack(y).clone() for y in jax.tree.leaves(kernel.forward(*context.args))
            )

        @staticmethod
        def backward(context, *cotangents):
            gradients = kernel.backward(tree.unflatten(to_jax(cotangents)), *context.args)
            return tuple(torch.from_dlpack(gradient).clone() for gradient in gradients)

    tensors = [torch.from_dlpack(a).clone().to(dtype).requires_grad_() for a in kernel.args]
    with jax.enable_x64(dtype is not None):
        return torch.autograd.gradcheck(Function.apply, tensors, raise_exception=False)


CHECKERS = {
    "`msjax.check_gradient`": by_msjax,
    "`jax.test_util.check_grads`": by_jax,
    "`torch.autograd.gradcheck`": by_torch,
    "the same, on inputs cast to float64": lambda kernel: by_torch(kernel, torch.float64),
}


def timed(function, *args, **options):
    jax.clear_caches()
    start = time.perf_counter()
    assert function(*args, **options)
    return time.perf_counter() - start


def main():
    warnings.simplefilter("ignore")  # gradcheck warns of every input that is not float64
    zoo = list(kernels())
    bugs = sum(kernel.bug is not None for kernel in zoo)
    print(
        f"| checker | bugs caught / {bugs} | false alarms / {len(zoo) - bugs} | too large | time |"
    )
    print("| --- |" + " ---: |" * 4)
    for name, checker in CHECKERS.items():
        jax.clear_caches()
        start = time.perf_counter()
        verdicts = [(kernel.bug is not None, checker(kernel)) for kernel in zoo]
        counts = (
            verdicts.count((True, False)),
            verdicts.count((False, False)),
            sum(v is None for _, v in verdicts),
        )
        print(
            f"| {name} | {' | '.join(map(str, counts))} | {time.perf_counter() - start:.0f} s |",
            flush=True,
        )

    rng = np.random.default_rng(0)
    x = rng.standard_normal(1_000_000, np.float32)
    seconds = timed(
        msjax.check_gradient, jnp.tanh, (x,), backward=lambda dy, x: (dy / np.cosh(x) ** 2,)
    )
    print(f"\nA million elements: {seconds:.2f} s")
    x, w = (
        rng.standard_normal((2, 25, 25, 8), np.float32),
        rng.standard_normal((3, 3, 8, 8), np.float32),
    )
    ours = timed(
        msjax.check_gradient, convolve, (x, w), candidate=lambda x, w: ops.conv2d(x, w, padding=1)
    )
    tensors = [
        torch.tensor(a, dtype=torch.float64, requires_grad=True)
        for a in (x.transpose(0, 3, 1, 2), w.T)
    ]
    theirs = timed(torch.autograd.gradcheck, lambda x, w: torch.conv2d(x, w, padding=1), tensors)
    print(f"A convolution of 10,000 inputs: {ours:.2f} s, against {theirs:.1f} s for gradcheck")


if __name__ == "__main__":
    main()
