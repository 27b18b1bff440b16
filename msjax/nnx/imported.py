"""A `.ms` file's forward part as an NNX module."""

import hashlib
import os
import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

from msjax import schema
from msjax.errors import ArgumentError, DataError
from msjax.graph import Graph, Program, export, precision
from msjax.graph.batch_axes import find_batch_axes
from msjax.graph.batch_size import with_batch_size
from msjax.graph.graph import UnknownVariable
from msjax.graph.roles import index_bounds, indexed_table, network_variables, node_outputs
from msjax.graph.steps import needed_for
from msjax.graph.values import cast, refuse_byte_images, require_within
from msjax.nnx._grouping import in_groups
from msjax.nnx._keys import Randomness, dropout_key
from msjax.ops._sharding import call_sharded
from msjax.schema.file import Source


def load(
    source: Source,
    *,
    outputs: str | Sequence[str] = (),
    batch_axis: int | None = None,
    compute_dtype: Any = None,
    rngs: nnx.Rngs | None = None,
) -> Imported:
    """The network in a training or an inference file, in eval mode.

    Args:
        outputs: Return the outputs of these nodes, named as in `msjax inspect --forward`, in
            place of the predictions. The layers after them are left out.
        batch_axis: The inputs' axis that holds the samples. By default the graph tells it.
        compute_dtype: "bfloat16" runs convolutions and matrix products in that dtype.
        rngs: For dropout; by default `nnx.Rngs(0)`.
    """
    if not isinstance(rngs, nnx.Rngs | None):
        raise ArgumentError(f"rngs must be an nnx.Rngs, got {rngs!r}")
    nodes = tuple(map(str, np.atleast_1d(outputs)))
    program = _Loaded(source, nodes, compute_dtype)
    return Imported(program, batch_axis, nnx.Rngs(0) if rngs is None else rngs)


class _Loaded(Program):
    """A program that is pickled, copied and compared as its file.

    It is static in the module's pytree, so two modules match only if their programs are equal.
    """

    def __init__(self, source: Source, nodes: tuple[str, ...] = (), dtype: Any = None) -> None:
        super().__init__(precision.computing_in(Graph(schema.read(source)), dtype))
        self._options = nodes, jnp.dtype(dtype or jnp.float32).name
        if nodes:
            ends = node_outputs(self.graph, self.roles, nodes)
            self.roles = self.roles._replace(predictions=ends)
        self.tables = {tensor: indexed_table(self.graph, tensor) for tensor in self.roles.data}
        # Not of the bytes that were read, which a pickled copy no longer has.
        self._identity = hashlib.sha256(schema.to_bytes(self.graph.file)).digest(), self._options

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Loaded) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Loaded, (schema.to_bytes(self.graph.file), *self._options)


class _Variables(nnx.Dict):
    """Prints shapes, as a layer does, where `nnx.Dict` prints every value."""

    __nnx_repr__ = nnx.Module.__nnx_repr__

    def __getitem__(self, name: str) -> Any:
        if name not in vars(self):
            raise UnknownVariable.among(self, name)
        return super().__getitem__(name)


class Imported(nnx.Module):
    """A file's network. Call it on the file's data inputs, with any number of samples.

    `variables` has the weights as `nnx.Param` and the statistics as `nnx.BatchStat`, by the
    file's names and in its layouts. The graph runs at its own batch size, mapped over the
    samples, so in train mode batch norm takes its statistics over that many at a time.
    As in Flax's layers, `deterministic` is dropout's mode and `use_running_average` batch norm's.
    """

    def __init__(self, program: _Loaded, batch_axis: int | None, rngs: nnx.Rngs) -> None:
        graph, initial = program.graph, program.graph.initial_variables()
        weights, statistics = network_variables(graph, program.roles)
        kinds: dict[str, Any] = dict.fromkeys(weights, nnx.Param) | dict.fromkeys(
            statistics, nnx.BatchStat
        )
        self.variables = _Variables(
            {name: kind(jnp.array(initial[name])) for name, kind in kinds.items()}
        )
        steps = needed_for(graph.steps, program.roles.predictions)
        is_random = any(step.kind == "Dropout" or step.op.kwargs.get("dropout") for step in steps)
        self.rngs = nnx.data(rngs["dropout"].fork() if is_random else None)
        self.program = program
        self.deterministic = self.use_running_average = True
        self.learns_statistics = any(step.op.kwargs.get("batch_statistics") for step in steps)
        specs = self.inputs
        with jax.core.eval_context():  # it needs real numbers, also under `nnx.eval_shape`
            axes = find_batch_axes(
                jax.jit(program.predict), initial, specs, [batch_axis] * len(specs)
            )
        self.axes = axes

    @property
    def inputs(self) -> tuple[schema.TensorSpec, ...]:
        """The data inputs, with their names, and their shapes at the file's batch size."""
        return tuple(map(self.program.graph.spec, self.program.roles.data))

    @property
    def predictions(self) -> tuple[schema.TensorSpec, ...]:
        """What a call returns, with the shapes at the file's batch size."""
        return self.program.prediction_specs(self._values())

    def set_view(
        self, deterministic: bool | None = None, use_running_average: bool | None = None
    ) -> None:
        """For `nnx.view`."""
        if deterministic is not None:
            self.deterministic = deterministic
        if use_running_average is not None:
            self.use_running_average = use_running_average

    def __call__(
        self,
        *inputs: Array,
        deterministic: bool | None = None,
        use_running_average: bool | None = None,
        rngs: Randomness | None = None,
    ) -> Any:
        """The predictions, or a tuple of several. A mode or `rngs` holds for this call alone."""
        if deterministic is None:
            deterministic = self.deterministic
        if use_running_average is None:
            use_running_average = self.use_running_average
        specs = self.inputs
        if len(inputs) != len(specs):
            raise DataError(
                f"expected the inputs {[spec.name for spec in specs]}, got {len(inputs)}"
            )
        variables = self._values()
        pairs = zip(inputs, self.program.roles.data, strict=True)
        data = [self._converted(variables, x, tensor) for x, tensor in pairs]
        key = None
        if not deterministic:
            key = jax.random.key(0) if self.rngs is None else dropout_key(rngs, self.rngs)
        learns = self.learns_statistics and not use_running_average

        def run(arrays: Any) -> Any:
            data, variables, key = arrays
            forward = partial(self.program.forward, variables, use_running_average=not learns)
            return in_groups(forward, data, key, specs, self.axes, whole=learns)

        count = len(self.program.roles.predictions)
        unbatched = range(count, count + len(variables))
        try:
            outputs, statistics = call_sharded(run, (data, variables, key), unbatched)
        except ArgumentError as error:
            if changed := self._resized(variables):
                raise ArgumentError(
                    f"the layers no longer fit: {changed}. Resize a layer's bias and the next "
                    "layer with it; the inputs' shapes are fixed. A file's filters are "
                    "[out, height, width, in], and its dense weights usually [out, in]"
                ) from error
            raise
        for name, value in statistics.items():
            self.variables[name][...] = lax.stop_gradient(value)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _resized(self, variables: dict[str, Array]) -> str:
        stored = self.program.graph.initial_variables()
        return ", ".join(
            f"{name!r} has shape {value.shape} in place of {stored[name].shape}"
            for name, value in variables.items()
            if value.shape != stored[name].shape
        )

    def _values(self) -> dict[str, Array]:
        # `nnx.tabulate` cannot trace `items()`, and it adds a number under a key of its own.
        names = [name for name in self.variables if not isinstance(self.variables[name], int)]
        known = self.program.graph.variables
        for name in names:
            if name not in known:
                raise UnknownVariable.among(known, name)
            if not isinstance(self.variables[name], nnx.Variable):
                raise ArgumentError(
                    f"{name!r} was replaced by a bare array, which would not train; "
                    f"use variables[{name!r}].set_value(array)"
                )
        return {name: jnp.asarray(self.variables[name].get_value()) for name in names}

    def _converted(self, variables: dict[str, Array], x: Any, tensor: int) -> Array:
        graph = self.program.graph
        spec = graph.spec(tensor)
        x = x if isinstance(x, np.ndarray) else jnp.asarray(x)
        if spec.dtype.kind == "f":
            if x.ndim == 4 and x.dtype.kind in "iu":
                refuse_byte_images(spec.name, x)
        elif not isinstance(x, jax.core.Tracer):
            x = cast(spec.name, np.asarray(x), spec.dtype)
            if (table := self.program.tables[tensor]) is not None:
                rows = variables.get(graph.names.get(table, ""), graph.tensors[table])
                require_within(spec.name, x, index_bounds(rows))
        elif jnp.issubdtype(x.dtype, jnp.floating):  # a fraction would be cut off unseen
            raise DataError(f"input {spec.name!r} takes {spec.dtype}, got {x.dtype}; use astype")
        return jnp.asarray(x).astype(jax.dtypes.canonicalize_dtype(spec.dtype))

    def save(
        self,
        path: str | os.PathLike[str],
        *,
        inference: bool = False,
        batch_size: int | None = None,
    ) -> None:
        """Write the file with the current variables, whole or for inference at any `batch_size`."""
        graph = self.program.graph
        values = graph.initial_variables() | jax.device_get(self._values())
        if broken := [name for name in self._values() if np.isnan(values[name]).any()]:
            warnings.warn(f"saving NaN, first in {broken[0]!r}", stacklevel=2)
        if inference:
            file = export.inference_file(self.program, values)
        else:
            file = export.training_file(graph, values)
        if batch_size is not None:
            file = with_batch_size(file, self.axes, batch_size)
        schema.write(file, path)
