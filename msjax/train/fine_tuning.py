"""Trains a file's forward part with a loss and an Optax optimizer, by `jax.grad`."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from msjax.errors import ArgumentError, DataError
from msjax.graph import Program, State
from msjax.graph.batch_axes import Axis, joined
from msjax.graph.roles import network_variables
from msjax.schema import TensorSpec
from msjax.train import evaluation
from msjax.train.batches import Batcher, is_stream, started
from msjax.train.broadcasts import Loss, check_broadcasts
from msjax.train.feed import Feed
from msjax.train.fitting import Trainer
from msjax.train.inputs import Input
from msjax.train.loop import Loop
from msjax.train.metrics import Accuracy, channels_last
from msjax.train.placement import Placement


def labelled_batcher(feed: Feed, data: Any) -> Batcher:
    """A batcher for the data inputs and one target, whose kind the first batch shows."""
    batcher, axis = feed.data_batcher, feed.required_axes.predictions[0]
    first = next(started(data), ()) if is_stream(data, len(batcher.inputs) + 1) else data
    if not isinstance(first, tuple | list) or len(first) != len(batcher.inputs) + 1:
        raise DataError(
            f"expected the model's {len(batcher.inputs)} inputs and then the targets, as a tuple"
        )
    target, shape = np.asarray(first[-1]), feed.predictions[0].shape or ()
    is_whole = target.dtype.kind in "iu"
    sizes = enumerate(zip(target.shape, shape, strict=False))
    fits = target.ndim == len(shape) - 1 and all(
        a == b for i, (a, b) in sizes if i != axis.position
    )
    if is_whole and fits and shape[-1] > 1:
        return feed.class_batcher("; pass targets that are no classes as floats")
    axis = axis if target.ndim > axis.position else Axis(0)
    rows = axis.rows * batcher.size
    batch = [rows if i == axis.position else n for i, n in enumerate(target.shape)]
    spec = TensorSpec(batch, "int32" if is_whole else "float32", name="targets")
    return batcher.with_target(Input(spec), axis)


def _accuracy(batcher: Batcher, predicted: tuple[int, ...]) -> Accuracy | None:
    """For targets that are classes, or that may turn out to be one-hot rows."""
    target, axis = batcher.inputs[-1], batcher.axes[-1]
    if target.holds_indices:
        return Accuracy(axis)
    if len(predicted) == 4 and predicted[1] > 1 and target.spec.dtype.kind == "i":
        is_per_pixel = target.shape == channels_last(predicted)[:-1]
        return Accuracy(axis, channels_first=True) if is_per_pixel else None
    has_classes = axis.position < len(predicted) - 1 and predicted[-1] > 1
    return Accuracy(axis, only_one_hot=True) if has_classes and target.shape == predicted else None


class FineTuning:
    """The file's batch size is often 1, so a step maps it over `group` batches at once."""

    def __init__(
        self, program: Program, feed: Feed, loss: Loss, optimizer: optax.GradientTransformation
    ) -> None:
        if not callable(loss):
            raise ArgumentError("loss must be a function of the predictions and the targets")
        if not hasattr(optimizer, "update"):
            raise ArgumentError("optimizer must be an Optax transformation, as optax.adam(1e-3) is")
        self.program, self.loss = program, loss
        self.optimizer = optax.with_extra_args_support(optimizer)
        self._axes, self._prediction = feed.required_axes.predictions, feed.predictions[0]
        weights, _ = network_variables(program.graph, program.roles)
        self._weights = [name for name in weights if name not in program.frozen]
        if not self._weights:
            raise ArgumentError("there is no weight left to train")

    def init(self, state: State) -> Any:
        return self.optimizer.init({name: state.variables[name] for name in self._weights})

    def warn_if_idle(self, before: State, after: State) -> None:
        """An optimizer whose schedule has ended changes nothing, and only the weights show it."""
        stepped = not np.array_equal(before.random, after.random)
        if stepped and all(
            np.array_equal(before.variables[name], after.variables[name]) for name in self._weights
        ):
            warnings.warn(
                "no weight changed: the loss has no gradient, or the optimizer's schedule has "
                "ended and it needs a new one",
                stacklevel=4,
            )

    def _mean_loss(self, predictions: Any, targets: Array) -> Array:
        try:
            return jnp.mean(self.loss(predictions, targets))
        except Exception as error:
            # PyTorch has no error class for JAX's arrays, but names what it got.
            if isinstance(error, jax.errors.JAXTypeError) or "must be Tensor" in str(error):
                raise ArgumentError(
                    "the loss must be JAX code, as Optax's losses are: use jax.numpy in place of "
                    "NumPy or PyTorch, and jnp.where for an `if`"
                ) from error
            error.add_note(
                "The loss, which must be JAX code, got predictions of shape "
                f"{jax.tree.map(jnp.shape, predictions)} and targets of shape {targets.shape}. "
                "Neither is transposed or made one-hot for it."
            )
            raise

    def trainer(
        self, batcher: Batcher, group: int, placement: Placement, current: Callable[[], State]
    ) -> Trainer:
        accuracy = _accuracy(batcher, self._prediction.shape or ())
        if list(self._axes) == [batcher.axes[-1]] == [Axis(0)]:
            targets = batcher.inputs[-1].spec
            check_broadcasts(self.loss, self._prediction, targets, batcher.size * group)

        def measure(outputs: Sequence[Array], targets: Array) -> dict[str, Array]:
            loss = self._mean_loss(outputs[0] if len(outputs) == 1 else tuple(outputs), targets)
            return {"loss": loss} | (
                {"accuracy": accuracy(outputs[0], targets)} if accuracy else {}
            )

        def step(state: State, batches: Sequence[Array]) -> tuple[State, Array, Array]:
            def mean_loss(weights: dict[str, Array]) -> tuple[Array, Any]:
                outputs, statistics = jax.vmap(self.program.forward, (None, 0, 0))(
                    state.variables | weights, batches[:-1], jax.random.split(state.key(), group)
                )
                outputs = list(map(joined, outputs, self._axes, strict=True))
                measures = measure(outputs, joined(batches[-1], batcher.axes[-1]))
                return measures["loss"], (measures, statistics)

            weights = {name: state.variables[name] for name in self._weights}
            gradients, (measures, statistics) = jax.grad(mean_loss, has_aux=True)(weights)
            changes, optimizer = self.optimizer.update(
                gradients, state.optimizer, weights, value=measures["loss"]
            )
            statistics = {
                n: v.mean(0) for n, v in statistics.items() if n not in self.program.frozen
            }
            state = state.advanced(statistics | optax.apply_updates(weights, changes))
            right = measures.get("accuracy", jnp.zeros(group * batcher.size))
            return state._replace(optimizer=optimizer), measures["loss"], right

        run = placement.jit(
            lambda variables, batch: measure(self.program.predict(variables, batch[:-1]), batch[-1])
        )
        return Trainer(
            Loop(step, batcher.size, group, placement),
            batcher,
            lambda data: evaluation.evaluate(
                lambda batch: run(current().variables, batch), batcher, data
            ),
            accuracy is not None,
        )
