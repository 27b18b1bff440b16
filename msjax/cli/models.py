"""`msjax train`, `eval`, `run` and `export`."""

import math
import os
import re
import signal
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
lazy import jax
lazy import numpy as np

from msjax.cli.data import Data, Pad, Samples, Scale, read
from msjax.cli.output import AsJson, complain, say, show_json
from msjax.errors import ArgumentError, DivergenceError, located
lazy from msjax.graph.roles import network_variables
lazy from msjax.schema.file import require_writable
lazy from msjax.train import Model, load
lazy from msjax.train.callbacks import PATH_FIELD, Checkpoint, EarlyStopping, StepDecay
lazy from msjax.train.metrics import shown

ModelPath = Annotated[Path, typer.Argument(help="A .ms file.")]
Output = Annotated[Path, typer.Option("--output", "-o", help="The file to write.")]
Force = Annotated[bool, typer.Option("--force", help="Replace the output file if it exists.")]

_STEEP_DECAY = 0.01
_STARTS_OVER = " and start over; to resume, give it as the model, with a new output"


def train(
    model: ModelPath,
    data: Data,
    output: Output,
    epochs: Annotated[int, typer.Option(min=1, help="How many more epochs to train.")] = 1,
    validation: Annotated[
        list[Path] | None,
        typer.Option(
            help="Data to evaluate after each epoch, once per file; or a share, such as 0.2."
        ),
    ] = None,
    best: Annotated[
        Path | None, typer.Option(help="Also keep the epoch of the least validation loss here.")
    ] = None,
    patience: Annotated[
        int | None,
        typer.Option(min=1, help="Stop after this many epochs with no less validation loss."),
    ] = None,
    learning_rate: Annotated[
        float | None, typer.Option("--learning-rate", "--lr", help="Replace the file's rate.")
    ] = None,
    decay: Annotated[
        float | None, typer.Option(help="Multiply the rate by this after each epoch.")
    ] = None,
    virtual_batch: Annotated[int, typer.Option(min=1, help="Batches per update.")] = 1,
    freeze: Annotated[
        list[str] | None,
        typer.Option(help="A pattern of variables not to train; repeatable."),
    ] = None,
    seed: Annotated[int | None, typer.Option(help="Decides shuffling and dropout.")] = None,
    scale: Scale = None,
    pad: Pad = 0,
    force: Force = False,
) -> None:
    """Train a training file, and save it after each epoch and on Ctrl-C. Train that to resume."""
    how = " with this training" if model.resolve() == output.resolve() else _STARTS_OVER
    _require_writable(output, force, *data, *(validation or ()), when=how)
    if (best or patience) and not validation:
        raise ArgumentError("--best and --patience go by the validation loss; give --validation")
    if best:
        _require_writable(best, force, *data, *(validation or ()), when=" once an epoch beats it")
        if best.resolve() == output.resolve():
            raise ArgumentError("--best needs another file than --output, which has the last epoch")
    loaded = _load(model, seed=seed)
    if field := PATH_FIELD.search(f"{output} {best}"):
        raise ArgumentError(f"only Python's `Checkpoint` fills in {field[0]}; give one file's name")
    loaded.program.loss_tensor()
    if learning_rate is not None:
        loaded.learning_rate = learning_rate
    if decay and decay < _STEEP_DECAY:
        say(f"--decay is no weight decay: it multiplies the rate by {decay:g}", stderr=True)
    if freeze:
        loaded.freeze(*freeze)
        weights, _ = network_variables(loaded.program.graph, loaded.program.roles)
        say(f"froze {len(loaded.program.frozen.intersection(weights))} of {len(weights)} weights")
    samples = read(data, loaded.inputs, "train", scale, pad)
    say(f"training on {samples}")
    for tensor, stored in zip(loaded.program.graph.inputs, samples.stored, strict=False):
        if tensor not in loaded.program.roles.data:
            say(f"learning to predict {stored.source}")
    held_out: Any = _share(validation or [])
    if held_out is not None:
        say("validating on a share of them, which is held out")
    elif validation:
        others = read(validation, loaded.inputs, "val", scale, pad)
        if len(held_out := others.arrays) < len(loaded.inputs):
            raise ArgumentError("too few validation arrays; give --validation once per file")
        say(f"validating on {others}")
        if str(others) == str(samples) and validation == data:
            say("these are the training arrays, so overfitting will not show", stderr=True)
    callbacks: list[Any] = [Checkpoint(output), *([] if decay is None else [StepDecay(decay)])]
    callbacks += [Checkpoint(best, "val_loss")] if best else []
    callbacks += [EarlyStopping(patience=patience)] if patience else []
    callbacks.append(start := _Start())
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # as a scheduler stops a job
    try:
        history = loaded.fit(
            samples.arrays,
            epochs,
            validation=held_out,
            virtual_batch=virtual_batch,
            callbacks=callbacks,
            progress=True,
        )
    except DivergenceError as error:
        complain(f"{error}. Nothing of this epoch was saved")
        raise typer.Exit(1) from None
    except KeyboardInterrupt:
        loaded.save(output)
        say(
            f"interrupted; saved the training so far to {output}; to resume, train that file for "
            "the remaining epochs, with every option but --learning-rate, since it holds its rate"
        )
        raise typer.Exit(130) from None
    if stopped := len(history["loss"]) < epochs:
        kept = f"the best weights and a rate of {loaded.learning_rate:.3g}"
        say(f"saved {output}, with {kept}, as patience ran out")
    else:
        say(f"saved {output}")
    losses = start.losses + history.get("val_loss", [])
    if not (stopped or best) and losses and min(losses) < 0.95 * losses[-1]:
        owner = "the starting weights" if min(losses) in start.losses else "an earlier epoch"
        say(f"{owner} had a val_loss of {min(losses):.4f}; --best FILE keeps the best")


class _Start:
    """A callback that notes the validation loss which a training starts from."""

    def __init__(self) -> None:
        self.losses: list[float] = []

    def start(self, model: Model, validate: Callable[[], dict[str, float]]) -> None:
        if "val_loss" in (scores := validate()):
            self.losses.append(scores["val_loss"])

    def __call__(self, model: Model, logs: Any) -> None:
        pass


def _share(validation: list[Path]) -> float | None:
    """The number that was given in place of a file, if one was."""
    if len(validation) != 1 or validation[0].exists():
        return None
    match = re.fullmatch(r"(\d*\.?\d+)(%?)", str(validation[0]))
    return match and float(match[1]) / (100 if match[2] else 1)


def evaluate(
    model: ModelPath, data: Data, scale: Scale = None, pad: Pad = 0, as_json: AsJson = False
) -> None:
    """Print the loss and the accuracy. Of a folder of MNIST-format files, the test part is used."""
    loaded = _load(model)
    samples = read(data, loaded.inputs, "test", scale, pad)
    with located(str(samples)):
        measures = loaded.evaluate(samples.arrays)
    say(f"evaluated on {samples}", stderr=True)
    show_json(measures) if as_json else say(shown(measures))
    if not math.isfinite(measures.get("loss", 0)):
        complain("the loss is not finite: look for NaN or huge values in the data")
        raise typer.Exit(1)


def run(
    model: ModelPath,
    data: Data,
    output: Output,
    scale: Scale = None,
    pad: Pad = 0,
    force: Force = False,
) -> None:
    """Write the predictions to a .npy file, or to a .npz file as out0, out1 and so on."""
    if output.suffix not in (".npy", ".npz"):
        raise ArgumentError(f"{output}: the output must be a .npy or a .npz file")
    _require_writable(output, force, model, *data)
    loaded = _load(model)
    if len(loaded.predictions) > 1 and output.suffix == ".npy":
        raise ArgumentError(f"{output}: {len(loaded.predictions)} predictions need a .npz file")
    specs = [loaded.program.graph.spec(tensor) for tensor in loaded.program.roles.data]
    samples = Samples(*(part[: len(specs)] for part in read(data, specs, "test", scale, pad)))
    with located(str(samples)):
        result = loaded.predict(*samples.arrays)
    arrays = result if isinstance(result, tuple) else (result,)
    if output.suffix == ".npy":
        np.save(output, result)
    else:
        np.savez(output, **{f"out{index}": array for index, array in enumerate(arrays)})
    say(f"saved {', '.join(str(list(array.shape)) for array in arrays)} to {output}")
    say(f"predicted from {samples}", stderr=True)
    if any(np.isnan(array).any() for array in arrays):
        say("some predictions are NaN: look for NaN or huge values in the data", stderr=True)


def export(
    model: ModelPath,
    output: Output,
    batch_size: Annotated[
        int | None, typer.Option(min=1, help="By default that of the file.")
    ] = None,
    force: Force = False,
) -> None:
    """Write the inference file, for MindSpore Lite to run."""
    _require_writable(output, force, model)
    _load(model).save(output, inference=True, batch_size=batch_size)
    say(f"saved {output}")


def _require_writable(output: Path, force: bool, *sources: Path, when: str = "") -> None:
    """Refuse now, and not after the work is done."""
    require_writable(output)
    if not output.exists():
        return
    if any(source.exists() and output.samefile(source) for source in sources):
        raise ArgumentError(f"{output}: the output would replace a file that it is made from")
    if not force:
        raise ArgumentError(f"{output} exists; pass --force to replace it{when}")


def _load(path: Path, **options: Any) -> Model:
    if not os.environ.get("JAX_COMPILATION_CACHE_DIR"):
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "msjax")
        jax.config.update("jax_compilation_cache_dir", str(cache))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
    warnings.showwarning = lambda message, *_, **__: say(message, stderr=True)
    return load(path, **options)
