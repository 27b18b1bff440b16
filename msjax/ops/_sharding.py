"""Lets kernels that know nothing of meshes run under `shard_map` and explicit sharding."""

from collections.abc import Callable, Collection
from typing import Any

import jax
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec


def call_sharded(function: Callable[[Any], Any], arrays: Any, unbatched: Collection[int]) -> Any:
    """Return `function(arrays)`, leaving the placement of its intermediates to XLA.

    Outputs follow the sharding of the first array along the axes that they share with it,
    except those at the flat positions in `unbatched`, which are replicated.
    """
    types = [jax.typeof(leaf) for leaf in jax.tree.leaves(arrays)]
    mesh = next((t.sharding.mesh for t in types if not t.sharding.mesh.empty), None)
    if mesh is None:
        return function(arrays)

    varying = frozenset().union(*(t.manual_axis_type.varying for t in types))
    arrays = jax.tree.map(lambda leaf: _vary_over(leaf, varying), arrays)
    if not mesh.explicit_axes:
        return function(arrays)

    def automatic(out_sharding: Any) -> Any:
        with jax.sharding.use_abstract_mesh(mesh):
            run = jax.sharding.auto_axes(
                function, axes=mesh.explicit_axes, out_sharding=out_sharding
            )
            return run(arrays)

    shapes, tree = jax.tree.flatten(jax.eval_shape(lambda: automatic(PartitionSpec())))
    specs = [
        PartitionSpec() if position in unbatched else _inherited_spec(types[0], output.shape)
        for position, output in enumerate(shapes)
    ]
    return automatic(jax.tree.unflatten(tree, [NamedSharding(mesh, spec) for spec in specs]))


def _vary_over(array: Array, axes: frozenset[str]) -> Array:
    missing = axes - jax.typeof(array).manual_axis_type.varying
    return lax.pcast(array, tuple(sorted(missing)), to="varying") if missing else array


def _inherited_spec(source: Any, shape: tuple[int, ...]) -> PartitionSpec:
    axes = zip(source.sharding.spec, source.shape, shape, strict=False)
    return PartitionSpec(*(name if before == after else None for name, before, after in axes))
