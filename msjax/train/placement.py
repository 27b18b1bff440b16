"""Where a model's arrays live: on one device, or data-parallel across a mesh."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from msjax.errors import ArgumentError
from msjax.graph.batch_axes import Axis


class Placement:
    """With a mesh, every device has all variables and a share of each batch.

    In a multi-process run, every process passes the same whole batches.
    """

    def __init__(self, mesh: Mesh | None) -> None:
        # A mesh made anew has Auto axes, which leave the graph's intermediates to XLA.
        self.mesh = mesh and Mesh(mesh.devices, mesh.axis_names)

    def replicate(self, tree: Any) -> Any:
        if self.mesh is None:
            return jax.device_put(tree)
        return jax.tree.map(lambda array: self._put(np.array(array), PartitionSpec()), tree)

    def split(self, arrays: Sequence[Any], axes: Sequence[Axis], leading: int = 0) -> list[Any]:
        """Share out each array along its batch axis, which follows `leading` other axes."""
        if self.mesh is None:
            return list(arrays)
        placed = []
        for array, axis in zip(arrays, axes, strict=True):
            size = array.shape[leading + axis.position] // axis.rows
            if size % self.mesh.size:
                raise ArgumentError(
                    f"a batch of {size} cannot be shared by {self.mesh.size} devices"
                )
            spec = PartitionSpec(*[None] * (leading + axis.position), self.mesh.axis_names)
            placed.append(self._put(np.asarray(array), spec))
        return placed

    def jit(self, function: Callable[..., Any], **options: Any) -> jax.stages.Wrapped:
        """Compile `function` so that every process can read its results."""
        if self.mesh is not None:
            options["out_shardings"] = NamedSharding(self.mesh, PartitionSpec())
        return jax.jit(function, **options)

    def _put(self, array: np.ndarray, spec: PartitionSpec) -> jax.Array:
        assert self.mesh is not None
        sharding = NamedSharding(self.mesh, spec)
        return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)
