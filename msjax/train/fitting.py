"""Epochs: shuffling, the history, validation, callbacks and the progress bar."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from rich import progress as rich
from rich.console import Console

from msjax.errors import ArgumentError, DataError, DivergenceError, located
from msjax.train import metrics
from msjax.train.batches import Batcher
from msjax.train.callbacks import Callback, Logs, in_order, require_monitored
from msjax.train.interrupts import kept_interrupts, raise_lost_interrupt
from msjax.train.loop import Loop

if TYPE_CHECKING:
    from msjax.train.model import Model

History = dict[str, list[float]]

_EXPLOSION = 1e6


class Trainer(NamedTuple):
    """One way to train a model: by its own nodes, or by a loss and an optimizer from outside."""

    loop: Loop
    batcher: Batcher
    evaluate: Callable[[Any], dict[str, float]]
    classifies: bool
    has_rate: bool = False  # whether `Model.learning_rate` is the one that it uses


@kept_interrupts()
def fit(
    model: "Model",
    trainer: Trainer,
    data: Any,
    epochs: int,
    validation: Any,
    shuffle: bool,
    callbacks: Sequence[Callback],
    progress: bool | None,
) -> History:
    if np.ndim(epochs):
        raise ArgumentError("epochs must be a whole number; pass arrays as one tuple, (x, labels)")
    if not isinstance(epochs, int | np.integer) or epochs < 0:
        raise ArgumentError(f"epochs must be a whole number, got {epochs!r}")
    if epochs > 1 and (isinstance(data, Iterator) or isinstance(validation, Iterator)):
        raise DataError("an iterator lasts for one epoch; pass a list, or the generator function")
    callbacks, batcher = in_order(callbacks), trainer.batcher
    require_monitored(callbacks, trainer.classifies, validation is not None)
    with located("validation"):
        if validation is not None and not batcher.is_stream(validation):
            for _ in batcher.chunks(validation):  # refuse it now, and not after an epoch
                pass

    def validate() -> Logs:
        measures = {} if validation is None else trainer.evaluate(validation)
        return {f"val_{name}": value for name, value in measures.items()}

    # An iterator lasts for one evaluation, which is the epoch's.
    _start(model, callbacks, dict if isinstance(validation, Iterator) else validate)
    total = None if batcher.is_stream(data) else len(batcher.samples(data)[0])
    console = Console(stderr=True)
    shown = console.is_terminal or console.is_jupyter if progress is None else progress
    history: History = {}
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
            logs = _epoch(model, trainer, data, shuffle, bar, bar.add_task("", total=total))
        model.epoch += 1
        logs |= validate()
        if shown:
            console.print(
                f"epoch {model.epoch}",
                metrics.shown(logs),
                *([f"learning rate {model.learning_rate:.3g}"] if trainer.has_rate else []),
                sep="  ",
                soft_wrap=True,
            )
        results = [callback(model, logs) for callback in callbacks]
        for name, value in logs.items():
            history.setdefault(name, []).append(value)
        if any(map(_is_true, results)):
            break
    for callback in callbacks:
        if hasattr(callback, "finish"):
            callback.finish(model)
    return history


def _start(model: "Model", callbacks: Sequence[Callback], validate: Callable[[], Logs]) -> None:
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


def _cause_of_divergence(batcher: Batcher, data: Any) -> str:
    if batcher.is_stream(data):
        return "look for NaN in the data, or lower the learning rate"
    for each, view in zip(batcher.inputs, batcher.samples(data), strict=True):
        others = tuple(range(1, view.ndim))
        if (bad := np.flatnonzero(~np.isfinite([view.min(others), view.max(others)]).all(0))).size:
            return (
                f"input {each.spec.name!r} has NaN or infinity in {bad.size:,} of its samples, "
                f"first in sample {bad[0]}"
            )
    return "the data are finite, so lower the learning rate or scale the data down"


def _epoch(
    model: "Model",
    trainer: Trainer,
    data: Any,
    shuffle: bool,
    bar: rich.Progress,
    task: rich.TaskID,
) -> dict[str, float]:
    rng = np.random.default_rng([model.seed, model.epoch]) if shuffle else None
    chunks = trainer.batcher.chunks(data, rng, trainer.loop.group)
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
                f"{model.epoch + 1}: {_cause_of_divergence(trainer.batcher, data)}"
            )
            error.add_note("The model has the weights from before that step.")
            raise error
        bar.update(task, completed=samples, description=f"loss {loss / steps:.4f}")
    if not steps:
        raise DataError("there are no samples to train on")
    if loss / steps > _EXPLOSION * max(abs(first), 1):  # before a checkpoint keeps these weights
        raise DivergenceError(
            f"the loss grew from {first:.3g} to a mean of {loss / steps:.3g} in epoch "
            f"{model.epoch + 1}: {_cause_of_divergence(trainer.batcher, data)}"
        )
    return {"loss": float(loss / steps)} | (
        {"accuracy": float(right / samples)} if trainer.classifies and not np.isnan(right) else {}
    )
