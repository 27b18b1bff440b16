"""A whole file, ready to be traced: its steps, its variables and its other constants."""

import copy
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from msjax.errors import ArgumentError, FormatError, UnsupportedError, located
from msjax.graph.link import link
from msjax.graph.steps import Step, in_order, needed_for, populate_nodes, upstream
from msjax.populate import Result
from msjax.populate.optimizer import OPTIMIZERS
from msjax.schema import MetaGraph, TensorSpec
from msjax.schema.file import MAX_TENSOR_ELEMENTS
from msjax.schema.primitive import suggestion
from msjax.schema.records import DTYPES, dtype_of

_MAX_STATIC_ELEMENTS = 1 << 20


class UnknownVariable(ArgumentError, KeyError):
    """No variable has that name."""

    __str__ = ArgumentError.__str__

    @classmethod
    def among(cls, known: Iterable[str], name: str) -> UnknownVariable:
        return cls(f"no variable is named {name!r}{suggestion(name, known)}")


class Graph:
    """A file's nodes, ready to run. Tensors go by index, and `variables` maps names to those."""

    def __init__(self, file: MetaGraph) -> None:
        self.file, self.tensors = file, file.tensors or ()
        self.inputs, self.outputs = file.inputs or (), file.outputs or ()
        steps = link(populate_nodes(file), self.tensors)
        made = {*step.results for step in steps}
        self.constants = {
            index
            for index, tensor in enumerate(self.tensors)
            if (tensor.data or 0 in tensor.shape) and index not in made
        }.difference(self.inputs)
        self.steps = in_order(steps, self.constants.union(self.inputs).__contains__)
        if not self.outputs or not made.union(self.inputs, self.constants).issuperset(self.outputs):
            raise FormatError("the graph has no output, or one that no node makes")
        dtypes = {index: DTYPES.get(tensor.data_type) for index, tensor in enumerate(self.tensors)}
        shaping = (
            tensor
            for step in steps
            for position, tensor in enumerate(step.inputs)
            if step.op.entry.is_static(position, dtypes.get(tensor))
        )
        self._static = upstream(self.steps, shaping, lambda step: step.kind != "Shape")
        self.variables = self._name_variables()
        self.names = {tensor: name for name, tensor in self.variables.items()}

    def with_steps(self, steps: Sequence[Step]) -> Graph:
        """The same tensors under other steps. New tensors and nodes have negative indices."""
        graph = copy.copy(self)
        graph.steps = list(steps)
        return graph

    def spec(self, tensor: int) -> TensorSpec:
        """What the file says of a tensor."""
        stored = self.tensors[tensor]
        shape = None if -2 in stored.shape else stored.shape
        return TensorSpec(shape, dtype_of(stored.data_type), name=stored.name, format=stored.format)

    def initial_variables(self) -> dict[str, np.ndarray]:
        """The variables as the file stores them, as read-only views."""
        return {name: self.tensors[tensor].array() for name, tensor in self.variables.items()}

    def bind(
        self, variables: Mapping[str, Any], inputs: Iterable[tuple[int, Any]]
    ) -> dict[int, Any]:
        """Values by tensor, for `run`."""
        return {self.variables[name]: value for name, value in variables.items()} | dict(inputs)

    def run(
        self,
        values: Mapping[int, Any],
        wanted: Sequence[int],
        *,
        writers: Sequence[Step] = (),
        training: bool | Callable[[Step], bool] = False,
        key: Array | None = None,
    ) -> tuple[list[Array], dict[str, Array]]:
        """Compute the `wanted` tensors from `values`, and what `writers` do to the variables.

        Every step reads the variables as they were. Only writers of the same variable see each
        other's results, so that no update is lost.
        """
        values, updated = dict(values), dict[int, Array]()
        writing = {step.node for step in writers}
        read = [*step.inputs for step in writers]
        running = writing.union(s.node for s in needed_for(self.steps, [*wanted, *read], values))
        steps = [step for step in self.steps if step.node in running]
        unread = Counter([*wanted, *(*step.inputs for step in steps)])
        for step in steps:
            inputs = [self._value(values, tensor) for tensor in step.inputs]
            unread.subtract(step.inputs)
            for tensor in step.inputs:
                if not unread[tensor]:  # outside `jit`, every activation would stay in memory
                    values.pop(tensor, None)
            targets = self._targets(step) if step.node in writing else {}
            for position, variable in targets.items():
                inputs[position] = updated.get(variable, inputs[position])
            with located(f"node {step.name!r}"), jax.named_scope(step.kind):
                result = self.run_step(
                    step, inputs, training(step) if callable(training) else training, key
                )
            for tensor, value in zip(step.outputs, result.outputs, strict=False):
                values.setdefault(tensor, value)
            for position, value in result.updates.items():
                if position in step.handed_on:
                    values[step.handed_on[position]] = value
                elif position in targets:
                    updated[targets[position]] = value.astype(inputs[position].dtype)
        outputs = [jnp.asarray(self._value(values, tensor)) for tensor in wanted]
        return outputs, {self.names[tensor]: value for tensor, value in updated.items()}

    def run_step(self, step: Step, inputs: list[Any], training: bool, key: Array | None) -> Result:
        """Run one step. A subclass may change how."""
        if key is not None and "key" in step.op.entry.parameters:
            key = jax.random.fold_in(key, step.node)
        run = partial(step.op.run, *inputs, training=training, key=key)
        if self._static.isdisjoint(step.outputs):
            result = run()
            _require_size(result, MAX_TENSOR_ELEMENTS)
            return result
        # It decides a shape, so it must be computed now.
        _require_size(jax.eval_shape(run), _MAX_STATIC_ELEMENTS)
        with jax.ensure_compile_time_eval():
            return run()

    def _value(self, values: Mapping[int, Any], tensor: int) -> Any:
        if tensor in values:
            return values[tensor]
        if tensor not in self.constants:
            name = self.tensors[tensor].name
            raise FormatError(f"tensor {name!r} has no value: its node has fewer outputs")
        stored = self.tensors[tensor]
        return stored.array() if stored.data else np.zeros(stored.shape, np.int32)

    def _targets(self, step: Step) -> dict[int, int]:
        """The variable behind each input that the step writes."""
        targets = {}
        for position in set(step.op.entry.writes).difference(step.handed_on):
            targets[position] = step.inputs[position]
            if targets[position] not in self.names:
                raise UnsupportedError(f"node {step.name!r} updates a tensor that is no variable")
        return targets

    def _name_variables(self) -> dict[str, int]:
        """Variables are what training may change, and the weights; the rest are literals."""
        used = {*step.inputs for step in self.steps}
        state = {*step.writes for step in self.steps}
        state |= {*step.inputs for step in self.steps if step.kind in OPTIMIZERS}
        variables: dict[str, int] = {}
        for index in sorted((self.constants & used) - self._static):
            tensor = self.tensors[index]
            if tensor.data and (index in state or tensor.is_weight):
                unique = tensor.name and tensor.name not in variables
                variables[f"{tensor.name}" if unique else f"{tensor.name or ''}#{index}"] = index
        return variables


def _require_size(result: Result, limit: int) -> None:
    for output in result.outputs:
        if output.size > limit:
            raise ArgumentError(f"an output of shape {output.shape} is over {limit:,} elements")
