"""One training step for each call, with its activations in buffers that outlive the call.

XLA allocates a program's temporary memory anew on every call, and on a CPU a large block comes as
fresh pages, whose faults can cost a third of the step. So there a step returns the activations
that its backward pass needed, and the next step takes over their buffers.
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from msjax.graph import Program, State
from msjax.train.placement import Placement

# The C library recycles the memory of smaller steps, and smaller buffers are not worth passing.
_MIN_TOTAL_BYTES, _MIN_BYTES = 8 << 20, 128 << 10


class Stepper:
    """Calls `program.train_step`, which takes over the buffers of the state."""

    def __init__(self, program: Program, placement: Placement) -> None:
        self._placement, self._traced = placement, jax.jit(program.train_step_with_activations)
        self._step = placement.jit(self._recycling, donate_argnums=(0, 2), keep_unused=True)
        self._buffers: dict[Any, list[Array]] = {}  # for the last batch's shapes alone

    def __call__(self, state: State, batch: Sequence[Any]) -> tuple[State, Array]:
        shapes = tuple(array.shape for array in batch)
        buffers = self._buffers.pop(shapes, None)
        if buffers is None:
            buffers = self._allocate(state, batch)
        state, loss, buffers = self._step(state, batch, buffers)
        self._buffers = {shapes: buffers}
        return state, loss

    def compile(self, state: State, batch: Sequence[Any]) -> jax.stages.Compiled:
        """The program that a call runs, to look into."""
        return self._step.lower(state, batch, self._allocate(state, batch)).compile()

    def _allocate(self, state: State, batch: Sequence[Any]) -> list[Array]:
        kept = self._worth_keeping(self._traced.eval_shape(state, batch)[2])
        return jax.device_put([np.zeros(a.shape, a.dtype) for a in kept], may_alias=False)

    def _recycling(self, state: State, batch: Sequence[Array], buffers: list[Array]) -> Any:
        state, loss, activations = self._traced(state, batch)
        return state, loss, self._worth_keeping(activations)

    def _worth_keeping(self, activations: Sequence[Any]) -> list[Any]:
        if jax.default_backend() != "cpu" or self._placement.mesh is not None:
            return []
        large = [array for array in activations if _bytes(array) >= _MIN_BYTES]
        return large if sum(map(_bytes, large)) >= _MIN_TOTAL_BYTES else []


def _bytes(array: Any) -> int:
    return array.size * array.dtype.itemsize
