"""What a model takes and gives, sample by sample: its inputs, batch axes and kind of labels."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from msjax.errors import ArgumentError, DataError
from msjax.graph import Program
from msjax.graph.batch_axes import Axis, BatchAxes, find_batch_axes
from msjax.graph.roles import input_bounds
from msjax.schema import TensorSpec
from msjax.train.batches import Batcher
from msjax.train.inputs import Input
from msjax.train.metrics import Accuracy, LossKind, channels_last

_CLASS_STEPS = {
    "SparseSoftmaxCrossEntropyWithLogits",
    "NLLLoss",
    "SoftmaxCrossEntropyWithLogits",
    "Softmax",
    "LogSoftmax",
}
_THRESHOLDS = {"SigmoidCrossEntropyWithLogits": 0.0, "BinaryCrossEntropy": 0.5}


class Feed:
    """Everything here is worked out on first use, since it takes a trace or a compilation."""

    def __init__(
        self,
        program: Program,
        predict: Callable[..., Any],
        batch_axis: int | Mapping[str, int] | None,
    ) -> None:
        self._program, self._predict, self._graph = program, predict, program.graph
        self._roles = program.roles
        specs = {tensor: self._graph.spec(tensor) for tensor in self._graph.inputs}
        if not isinstance(batch_axis, Mapping):
            batch_axis = (
                {}
                if batch_axis is None
                else {str(specs[t].name): batch_axis for t in self._roles.data}
            )
        by_name = {spec.name: tensor for tensor, spec in specs.items()}
        for name, axis in batch_axis.items():
            if name not in by_name or not 0 <= axis < len(specs[by_name[name]].shape or ()):
                raise ArgumentError(
                    f"batch_axis: the inputs {list(by_name)} have no axis {axis} in {name!r}"
                )
        self._given = {by_name[name]: axis for name, axis in batch_axis.items()}
        self._specs = specs

    @cached_property
    def predictions(self) -> tuple[TensorSpec, ...]:
        return self._program.prediction_specs(self._graph.initial_variables())

    @cached_property
    def inputs(self) -> list[Input]:
        """All inputs, in the file's order."""
        return [self._input(tensor) for tensor in self._specs]

    @cached_property
    def data(self) -> list[Input]:
        return [self._input(tensor) for tensor in self._roles.data]

    @cached_property
    def batch_axes(self) -> BatchAxes | None:
        """None where the graph mixes its samples, or has inputs of no fixed size."""
        specs = [each.spec for each in self.data]
        given = [self._given.get(tensor) for tensor in self._roles.data]
        return find_batch_axes(self._predict, self._graph.initial_variables(), specs, given)

    @cached_property
    def data_batcher(self) -> Batcher:
        return Batcher(self.data, self.required_axes.data, self.required_axes.size)

    def class_batcher(self, advice: str, channels_first: bool = False) -> Batcher:
        """For the data and then class labels, which the graph has no input for."""
        shape, axis = self.predictions[0].shape or (), self.required_axes.predictions[0]
        shape = channels_last(shape) if channels_first else shape
        if axis.position == len(shape) - 1 or shape[-1] < 2:
            raise DataError(
                f"predictions of shape {list(shape)} have no axis of classes, "
                "and an inference file has no loss to score them by"
            )
        labels = Input(TensorSpec(shape[:-1], "int32", name="labels"), shape[-1], advice=advice)
        return self.data_batcher.with_target(labels, axis)

    def has_pixel_classes(self, labels: Any) -> bool:
        """Whether `labels` are NHW or one-hot NHWC, for predictions that are NCHW."""
        shape, given = self.predictions[0].shape or (), np.shape(labels)[1:]
        return shape[1:3] != given[:2] == channels_last(shape)[1:3] and len(shape) == 4

    @cached_property
    def batcher(self) -> Batcher:
        found = self.required_axes
        axes = dict(zip(self._roles.data, found.data, strict=True))
        for tensor in self._roles.targets:
            shape = self._specs[tensor].shape or ()
            if tensor in self._given:
                axes[tensor] = Axis(self._given[tensor], shape[self._given[tensor]] // found.size)
            else:
                axes[tensor] = found.of_target(shape, self.predictions[0].shape or ())
        return Batcher(self.inputs, [axes[tensor] for tensor in self._specs], found.size)

    @property
    def loss_kind(self) -> LossKind:
        if self.threshold is not None:
            return "binary"
        kinds = (step.kind for step in self._roles.loss_steps)
        return "regression" if _CLASS_STEPS.isdisjoint(kinds) else "classes"

    @cached_property
    def threshold(self) -> float | None:
        """Under a binary loss, the prediction above which it is a yes."""
        kinds = (step.kind for step in self._roles.loss_steps)
        return next((_THRESHOLDS[kind] for kind in kinds if kind in _THRESHOLDS), None)

    @cached_property
    def accuracy(self) -> Callable[[Sequence[Any], Sequence[Any]], Any] | None:
        """From the predictions and the batch to each sample's accuracy, if the graph classifies."""
        if len(self._roles.targets) != 1 or len(self.predictions) != 1:
            return None
        position = self._graph.inputs.index(self._roles.targets[0])
        target, shape = self.inputs[position], self.predictions[0].shape or (1,)
        channels_first = shape != target.shape == channels_last(shape)
        shape = target.shape if channels_first else shape
        labelled = target.classes == shape[-1] and np.prod(target.forms()[1]) == np.prod(shape[:-1])
        axis = self.required_axes.predictions[0]
        if self.threshold is not None and target.shape == shape:
            measure = Accuracy(axis, self.threshold)
        elif labelled:
            measure = Accuracy(axis, only_one_hot=self.loss_kind == "regression")
        else:
            return None
        measure = measure._replace(channels_first=channels_first)
        return lambda predictions, batch: measure(predictions[0], batch[position])

    def prepare(self) -> Feed:
        """Work everything out now, so that it does not happen inside a trace."""
        _ = self.batcher, self.accuracy
        return self

    @property
    def required_axes(self) -> BatchAxes:
        if self.batch_axes is None:
            shapes = ", ".join(f"{each.spec.name!r} {list(each.shape)}" for each in self.data)
            raise DataError(
                f"no axis of the inputs keeps the samples apart, "
                f"so the model takes only its own shapes: {shapes}"
            )
        return self.batch_axes

    def _input(self, tensor: int) -> Input:
        spec = self._specs[tensor]
        is_target = tensor in self._roles.targets
        is_mask = is_target and len(spec.shape or ()) == 4
        advice = "; for a class in each pixel, pass np.eye(classes)[mask]" * is_mask
        return Input(
            spec, self._classes(tensor), input_bounds(self._graph, tensor), advice, is_target
        )

    def _classes(self, tensor: int) -> int | None:
        """How many classes a target has, if it holds labels."""
        spec, kinds = self._specs[tensor], {step.kind for step in self._roles.loss_steps}
        if tensor not in self._roles.targets or not spec.shape:
            return None
        shape = self.predictions[0].shape or ()
        if spec.dtype.kind == "f":
            # Rows under another loss may be one-hot too, as in Lite's own examples.
            rows = spec.shape == shape and len(shape) == 2 and shape[1] > 1
            return (
                spec.shape[-1] if len(spec.shape) > 1 and (rows or kinds & _CLASS_STEPS) else None
            )
        fits = len(shape) > 1 and np.prod(shape[:-1]) == np.prod(spec.shape)
        return shape[-1] if fits and kinds & _CLASS_STEPS else None
