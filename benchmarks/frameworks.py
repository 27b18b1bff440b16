"""Turns a JAX or a PyTorch function into a contender, on the CPU or on a GPU."""

import jax
import numpy as np
import torch

from benchmarks.race import Contender, timed

DEVICE = "cpu" if jax.default_backend() == "cpu" else "cuda"
torch.backends.cudnn.benchmark = True
torch.set_float32_matmul_precision("highest" if DEVICE == "cpu" else "high")  # as JAX does
# TF32 keeps ten bits, and bfloat16 seven.
TOLERANCES = {"float32": 1e-4 if DEVICE == "cpu" else 5e-3, "bfloat16": 1e-1}


def compile_jax(function, *arguments, **options):
    """The compiled program, the seconds that it took, and its peak bytes."""
    program, seconds = timed(lambda: jax.jit(function, **options).lower(*arguments).compile())
    return program, seconds, peak_bytes(program)


def peak_bytes(program):
    memory = program.memory_analysis()
    return memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes


def tensor(array):
    """A tensor with the array's dtype. Images become NCHW views of channels-last memory."""
    result = torch.tensor(np.asarray(array, np.float32 if array.dtype.kind == "V" else None))
    result = result.to(DEVICE, getattr(torch, array.dtype.name))
    return result.permute(0, 3, 1, 2) if result.ndim == 4 else result


def array(tensor):
    tensor = tensor.detach().float().cpu()
    return (tensor.permute(0, 2, 3, 1) if tensor.ndim == 4 else tensor).numpy()


def in_torch(function, compile_seconds=None):
    def run():
        result = function()
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        return result

    return Contender(run, compile_seconds, _torch_peak_bytes(run))


def _torch_peak_bytes(run):
    if DEVICE == "cuda":  # there the profiler would slow every later launch
        run()  # cuDNN's search for an algorithm takes memory of its own
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        run()
        return torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        run()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return int(np.cumsum([0, *changes]).max())
