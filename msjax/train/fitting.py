"""Epochs: shuffling, the history, validation, callbacks and the progress bar."""

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from rich import progress as rich
from rich.console import Console

from msjax.errors import ArgumentError, DataError, DivergenceError, located
from msjax.train.batches import Batcher
from msjax.train.callbacks import Callback, StepDecay, in_order
from msjax.train.loop import Loop

if TYPE_CHECKING:
    from msjax.train.model import Model

History = dict[str, list[float]]


class Trainer(NamedTuple):
    """One way to train a model: by its own nodes, or by a loss and an optimizer from outside.

    `rate_from` names what decides the learning rate, if the file's own variable does not.
    """

    loop: Loop
    batcher: Batcher
    evaluate: Callable[[Any], dict[str, float]]
    classifies: bool
    rate_from: str | None


def fit(
    model: "Model",
    trainer: Trainer,
    data: Any,
    epochs: int,
    *,
    validation: Any = None,
    shuffle: bool = True,
    callbacks: Sequence[Callback] = (),
    progress: bool | None = None,
) -> History:
    if np.ndim(epochs):
        raise ArgumentError("epochs must be a whole number; pass arrays as one tuple, (x, labels)")
    if not isinstance(epochs, int | np.integer) or epochs < 0:
        raise ArgumentError(f"epochs must be a whole number, got {epochs!r}")
    if epochs > 1 and (isinstance(data, Iterator) or isinstance(validation, Iterator)):
        raise DataError("an iterator lasts for one epoch; pass an iterable that can start again")
    callbacks, batcher = in_order(callbacks), trainer.batcher
    if trainer.rate_from and any(isinstance(each, StepDecay) for each in callbacks):
        raise ArgumentError(f"StepDecay cannot act: the rate comes from {trainer.rate_from}")
    with located("validation"):
        if validation is not None and not batcher.is_stream(validation):
            for _ in batcher.chunks(validation):  # refuse it now, and not after an epoch
                pass

    def validate() -> dict[str, float]:
        measures = {} if validation is None else trainer.evaluate(validation)
        return {f"val_{name}": value for name, value in measures.items()}

    for callback in callbacks:
        if hasattr(callback, "start"):
            # An iterator lasts for one evaluation, which is the epoch's.
            callback.start(model, dict if isinstance(validation, Iterator) else validate)
    if trainer.rate_from:
        model.rate_is_chosen = False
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
                *(f"{n} {v:.4{'f' if abs(v) < 1e6 else 'e'}}" for n, v in logs.items()),
                sep="  ",
                soft_wrap=True,
            )
        results = [callback(model, logs) for callback in callbacks]
        if trainer.rate_from and model.rate_is_chosen:
            raise ArgumentError(f"a callback set the rate, which comes from {trainer.rate_from}")
        for name, value in logs.items():
            history.setdefault(name, []).append(value)
        if any(map(_is_true, results)):
            break
    for callback in callbacks:
        if hasattr(callback, "finish"):
            callback.finish(model)
    return history


def _is_true(result: Any) -> bool:
    """Only a boolean counts, since a lambda that logs may return anything."""
    return result is True or (getattr(result, "dtype", None) == np.bool_ and bool(result))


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
    loss = right = 0.0
    steps = samples = 0
    for done in trainer.loop.run(
        model.state, chunks, lambda a: model.placement.split(a, trainer.batcher.axes, 1)
    ):
        model.state = done.state
        loss, steps = loss + done.losses.sum(dtype=float), steps + len(done.losses)
        right, samples = right + done.accuracies.sum(dtype=float), samples + len(done.accuracies)
        if done.diverged:
            raise DivergenceError(
                "the loss or a weight is not finite at step "
                f"{steps + 1} of epoch {model.epoch + 1}; "
                "the model has the weights from before it. Check "
                "the data, or lower the learning rate"
            )
        bar.update(task, completed=samples, description=f"loss {loss / steps:.4f}")
    if not steps:
        raise DataError("there are no samples to train on")
    return {"loss": float(loss / steps)} | (
        {"accuracy": float(right / samples)} if trainer.classifies and not np.isnan(right) else {}
    )
