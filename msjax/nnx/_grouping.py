"""Runs a file's graph, which has one batch size, on any number of samples."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from msjax.errors import DataError
from msjax.graph.batch_axes import Axis, BatchAxes, joined
from msjax.schema import TensorSpec

type Result = tuple[list[Array], dict[str, Array]]


def in_groups(
    forward: Callable[[Sequence[Any], Array | None], Result],
    data: Sequence[Array],
    key: Array | None,
    specs: Sequence[TensorSpec],
    axes: BatchAxes | None,
    whole: bool,
) -> Result:
    """The predictions and the mean statistics of `forward(batch, key)` over all batches.

    A short last batch repeats the first samples, unless only `whole` batches will do.
    """
    if all(spec.admits(x.shape) for spec, x in zip(specs, data, strict=True)):
        return forward(data, key)
    samples = sum(data[0].shape[axes.data[0].position :][:1]) if axes else 0
    shapes = [spec.shape or () for spec in specs]
    if axes is None or any(
        x.shape != (*shape[: a.position], samples * a.rows, *shape[a.position + 1 :])
        for x, shape, a in zip(data, shapes, axes.data, strict=True)
    ):
        wanted: list[list[Any]] = list(map(list, shapes))
        for sizes, axis in zip(wanted, axes.data if axes else (), strict=False):
            sizes[axis.position] = "N"
        shown = ", ".join(f"[{', '.join(map(str, shape))}]" for shape in wanted)
        raise DataError(f"expected {shown}, got {', '.join(str(list(x.shape)) for x in data)}")
    is_even, groups = samples % axes.size == 0, (samples - 1) // axes.size + 1
    if whole and not is_even:
        raise DataError(
            f"batch norm trains on a multiple of {axes.size} samples, got {samples}; "
            "call eval(), or keep its statistics by use_running_average=True"
        )

    def grouped(x: Array, axis: Axis) -> Array:
        at, size = axis.position, axes.size * axis.rows
        if not is_even:
            x = x.take(jnp.arange(groups * size) % x.shape[at], at)
        return jnp.moveaxis(x.reshape(*x.shape[:at], groups, size, *x.shape[at + 1 :]), at, 0)

    def real(y: Array, axis: Axis) -> Array:
        return lax.dynamic_slice_in_dim(joined(y, axis), 0, samples * axis.rows, axis.position)

    keys = None if key is None else jax.random.split(key, groups)
    outputs, statistics = jax.vmap(forward)(list(map(grouped, data, axes.data, strict=True)), keys)
    means = {name: values.mean(0) for name, values in statistics.items() if groups != 0}
    return list(map(real, outputs, axes.predictions, strict=True)), means
