"""Epochs: shuffling, the history, validation, callbacks and the progress bar."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import cache
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from rich import progress as rich
from rich.console import Console

from msjax.errors import ArgumentError, DataError, DivergenceError, located
from msjax.train import data_faults, metrics
from msjax.train.batches import Batcher
from msjax.train.callbacks import Callback, Logs, in_order, require_monitored
from msjax.train.interrupts import deferred_interrupts, kept_interrupts, raise_lost_interrupt
from msjax.train.loop import Loop
from msjax.train.sample_order import SampleOrder
lazy from msjax.train.model import Model

type History = dict[str, list[float]]

_GROWTH, _EXPLOSION = 100, 1e6  # of the loss, for a warning and for an error
_UNBOUNDED = "it has no lower bound; check its sign, and that it is loss(predictions, targets)"
_SORTED = (
    "the batches come sorted by their targets, so the model learns only the last ones, whatever "
    "the scores say: shuffle the samples, by shuffle=True here or in a loader"
)
_STALLED = "the rate was 0 for a whole epoch: a schedule counts steps, and `StepDecay` epochs"


class Trainer(NamedTuple):
    """One way to train a model: by its own nodes, or by a loss and an optimizer from outside."""

    loop: Loop
    batcher: Batcher
    evaluate: Callable[[Any], dict[str, float]]
    classifies: bool
    has_rate: bool = False  # whether `Model.learning_rate` is the one that it uses
    loss_kind: metrics.LossKind = "classes"


@kept_interrupts()
def fit(
    model: Model,
    trainer: Trainer,
    data: Any,
    epochs: int,
    validation: Any,
    shuffle: bool,
    callbacks: Sequence[Callback],
    progress: bool | None,
) -> History:
    if not isinstance(epochs, int | np.integer) or epochs < 0:
        raise ArgumentError(f"epochs must be a whole number, got {epochs!r}")
    if epochs > 1 and (isinstance(data, Iterator) or isinstance(validation, Iterator)):
        raise DataError("an iterator lasts for one epoch; pass a list, or the generator function")
    callbacks, batcher = in_order(callbacks), trainer.batcher
    require_monitored(callbacks, trainer.classifies, validation is not None)
    if is_share := isinstance(validation, Real):
        data, validation = batcher.held_out(data, float(validation))
    with nullcontext() if is_share else located("validation"):
        if validation is not None and not batcher.is_stream(validation):
            _require_usable(trainer, validation)
    if validation is not None and (cause := data_faults.only_unscaled(batcher, validation, data)):
        warnings.warn(f"in the validation data alone, {cause}", stacklevel=5)

    def validate() -> Logs:
        measures = {} if validation is None else trainer.evaluate(validation)
        return {f"val_{name}": value for name, value in measures.items()}

    # An iterator lasts for one evaluation, which is the epoch's.
    _start(model, callbacks, dict if isinstance(validation, Iterator) else validate)
    total = None if batcher.is_stream(data) else len(batcher.samples(data)[0])
    console = Console(stderr=True)
    shown = console.is_terminal or console.is_jupyter if progress is None else progress
    history: History = {}
    first_step, start = model.step, 0.0
    stalls = 0  # how many epochs in a row a schedule has ended at a rate of 0
    for _ in range(epochs):
        columns = (
            rich.TextColumn(f"epoch {model.epoch + 1}"),
            rich.BarColumn(),
            rich.TimeRemainingColumn(),
            rich.TextColumn("{task.description}"),
        )
        with rich.Progress(
            *columns,
            console=console,
            transient=True,
            disable=not (shown and (console.is_terminal or console.is_jupyter)),
        ) as bar:
            logs, first = _epoch(model, trainer, data, shuffle, bar, bar.add_task("", total=total))
        start = start if history else first
        is_huge = not history and logs["loss"] > data_faults.HUGE_LOSS
        if is_huge and (cause := data_faults.unscaled(batcher, data)):
            warnings.warn(f"the loss is {logs['loss']:.3g}, and {cause}", stacklevel=5)
        is_scheduled = trainer.has_rate and model.rate_from is not None
        stalls = (
            stalls + 1 if is_scheduled and model.program.is_stalled(model.state.variables) else 0
        )
        if stalls == 2:
            warnings.warn(_STALLED, stacklevel=5)
        logs |= validate()
        with deferred_interrupts():  # an epoch that counts has had its decay and its checkpoints
            model.epoch += 1
            if shown:
                console.print(
                    f"epoch {model.epoch}",
                    metrics.shown(logs),
                    *([f"learning rate {model.learning_rate:.3g}"] if trainer.has_rate else []),
                    sep="  ",
                    soft_wrap=True,
                )
            results = _call_all(callbacks, model, logs)
        for name, value in logs.items():
            history.setdefault(name, []).append(value)
        if any(map(_is_true, results)):
            break
    for callback in callbacks:
        if hasattr(callback, "finish"):
            callback.finish(model)
    if history and (last := history["loss"][-1]) > _GROWTH * max(abs(start), 1):
        cause = data_faults.cause_of_divergence(batcher, data)
        warnings.warn(f"the loss grew from {start:.3g} to {last:.3g}: {cause}", stacklevel=5)
    if scores := [history[name][-1] for name in ("accuracy", "val_accuracy") if name in history]:
        samples = (model.step - first_step) * batcher.size * trainer.loop.group
        if advice := data_faults.guessing(batcher, data, samples, max(scores), trainer.loss_kind):
            warnings.warn(advice, stacklevel=5)
    return history


def _require_usable(trainer: Trainer, validation: Any) -> None:
    """Refuse bad arrays now, not after an epoch. A mask may be infinite, so the loss decides."""
    for _ in trainer.batcher.chunks(validation):
        pass
    cause = data_faults.not_finite(trainer.batcher, validation)
    if cause and not math.isfinite(trainer.evaluate(validation)["loss"]):
        raise DataError(f"the loss is not finite: {cause}")


def _call_all(callbacks: Sequence[Callback], model: Model, logs: Logs) -> list[Any]:
    """A score that cannot be monitored must not keep a later `Checkpoint` from saving the epoch."""
    results, errors = [], []
    for callback in callbacks:
        try:
            results.append(callback(model, logs))
        except DataError as error:
            errors.append(error)
    if errors:
        raise errors[0]
    return results


def _start(model: Model, callbacks: Sequence[Callback], validate: Callable[[], Logs]) -> None:
    """However many callbacks ask, the starting weights are scored once."""
    first, remembered = model.state, cache(validate)

    def score() -> Logs:
        return dict(remembered()) if model.state is first else validate()

    for callback in callbacks:
        if hasattr(callback, "start"):
            callback.start(model, score)


def _is_true(result: Any) -> bool:
    """Only a boolean counts, since a lambda that logs may return anything."""
    return result is True or (getattr(result, "dtype", None) == np.bool_ and bool(result))


def _epoch(
    model: Model,
    trainer: Trainer,
    data: Any,
    shuffle: bool,
    bar: rich.Progress,
    task: rich.TaskID,
) -> tuple[Logs, float]:
    """The epoch's scores, and the loss of its first step."""
    rng = np.random.default_rng([model.seed, model.epoch]) if shuffle else None
    chunks = trainer.batcher.chunks(data, rng, trainer.loop.group)
    order = SampleOrder(trainer.batcher)
    if not shuffle or trainer.batcher.is_stream(data):
        chunks = order.watching(chunks)
    loss = right = first = 0.0
    steps = samples = 0
    for done in trainer.loop.run(
        model.state, chunks, lambda a: model.placement.split(a, trainer.batcher.axes, 1)
    ):
        model.state = done.state
        first = first if steps else done.losses[:1].sum(dtype=float)
        loss, steps = loss + done.losses.sum(dtype=float), steps + len(done.losses)
        right, samples = right + done.accuracies.sum(dtype=float), samples + len(done.accuracies)
        raise_lost_interrupt()
        if done.diverged:
            error = DivergenceError(
                f"the loss or a weight is not finite at step {steps + 1} of epoch "
                f"{model.epoch + 1}: {data_faults.cause_of_divergence(trainer.batcher, data)}"
            )
            error.add_note("The model has the weights from before that step.")
            raise error
        bar.update(task, completed=samples, description=f"loss {loss / steps:.4f}")
    if not steps:
        raise DataError("there are no samples to train on")
    if order.is_sorted:
        warnings.warn(_SORTED, stacklevel=6)
    if abs(loss / steps) > _EXPLOSION * max(abs(first), 1):  # before a checkpoint keeps the weights
        cause = _UNBOUNDED if loss < 0 else data_faults.cause_of_divergence(trainer.batcher, data)
        raise DivergenceError(
            f"the loss grew from {first:.3g} to a mean of {loss / steps:.3g} in epoch "
            f"{model.epoch + 1}: {cause}"
        )
    logs = {"loss": float(loss / steps)}
    if trainer.classifies and not np.isnan(right):
        logs["accuracy"] = float(right / samples)
    return logs, float(first)
