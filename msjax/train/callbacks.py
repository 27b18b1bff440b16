"""What `fit` can do at the end of each epoch.

A callback is any `callback(model, logs)`. `logs` has the epoch's entries of the history, and the
result True stops training. What a callback adds to `logs` can be monitored, and joins the history.
Epochs count on across calls to `fit`, and across a save and a load.
If a callback has a method `start(model, validate)`, `fit` calls that before the first step.
`validate()` gives the validation entries for the weights as they are. A method `finish(model)`
is called after the last epoch.
"""

import math
import os
import re
import warnings
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from msjax.errors import ArgumentError, MsjaxError
from msjax.graph import Graph
from msjax.schema.file import read, require_writable
from msjax.train.best import Best, Mode, require_entry
lazy from msjax.train.model import Model

type Logs = dict[str, float]
type Callback = Callable[[Model, Logs], bool | None]

PATH_FIELD = re.compile(r"\{(epoch|(val_)?(loss|accuracy))(:[^{}]*)?\}")


def in_order(callbacks: Iterable[Callback]) -> list[Callback]:
    """The callbacks as they are to run."""
    if not isinstance(callbacks, Iterable):
        raise ArgumentError(f"callbacks must be a list, got {type(callbacks).__name__}")
    ordered = sorted(callbacks, key=_turn)
    for callback in ordered:
        if isinstance(callback, type) or not callable(callback):
            raise ArgumentError(f"a callback is a function or an instance, got {callback!r}")
    return ordered


def require_monitored(callbacks: Sequence[Callback], classifies: bool, validates: bool) -> None:
    """Refuse before the first epoch a `monitor` that the history will not have."""
    if not all(type(each) in (Checkpoint, EarlyStopping, StepDecay) for each in callbacks):
        return  # another callback may add it
    names = ["loss", *["accuracy"] * classifies]
    names += [f"val_{name}" for name in names if validates]
    for callback in callbacks:
        if monitor := getattr(callback, "monitor", None):
            require_entry(monitor, names)


def _turn(callback: Callback) -> int:
    """A score belongs to the epoch's own weights, which `EarlyStopping` may then replace."""
    if isinstance(callback, Checkpoint):
        return 1 if callback.monitor else 3
    return 2 if isinstance(callback, EarlyStopping) else 0


def _score(validate: Callable[[], Logs], monitor: str) -> float | None:
    """That of the weights as they are, if `monitor` can be measured without an epoch."""
    logs = validate() if monitor in ("val_loss", "val_accuracy") else {}
    return logs[monitor] if math.isfinite(logs.get(monitor, math.nan)) else None


@dataclass
class Checkpoint:
    """Save to `path` after each epoch, or with `monitor` after each best one so far.

    It runs after `StepDecay` and your callbacks, so the file has the next epoch's rate. `mode` is
    as for `EarlyStopping`. "{epoch}" or "{epoch:03}" in `path` gives each epoch a file of its own.
    Losses and accuracies are filled in too, as in "{val_loss:.3f}".

    With "val_loss" or "val_accuracy", an epoch must also beat a file of this network that is
    already there, and the weights that the training starts from. Each `fit` scores them on
    its own validation data. Any other best score lasts as long as the model is the same. A warning
    says if no epoch beat the earlier weights.
    """

    path: str | os.PathLike[str]
    monitor: str | None = None
    mode: Mode = None

    def __post_init__(self) -> None:
        self._best = Best(self.monitor, self.mode) if self.monitor else None
        self._inherited: float | None = None  # an earlier run's score, until an epoch beats it
        self._file = os.fspath(self.path)  # where the best weights are
        self._model: weakref.ref[Model] | None = None

    def start(self, model: Model, validate: Callable[[], Logs]) -> None:
        """Refuse a path that cannot be written, and find the score to beat."""
        require_writable(self._path_for(model.epoch, {}))
        if self._best is None:
            return
        if self._model is None or self._model() is not model:
            self._best.value, self._file = None, os.fspath(self.path)
        known, monitor = self._best.value, self._best.monitor
        saved = self._saved_score(model, validate, monitor)
        own = _score(validate, monitor)
        if saved is None and own is None:
            self._inherited = known
        else:
            self._best.value = saved
            if own is not None:
                self(model, validate())
            # The score that it knew shows the same data, as in a loop of short fits.
            self._inherited = None if self._best.value == known else self._best.value
        self._model = weakref.ref(model)

    def finish(self, model: Model) -> None:
        """Warn once if the file still holds an earlier run's weights."""
        score, self._inherited = self._inherited, None
        if score is not None:
            warnings.warn(
                f"kept the earlier weights in {self._file}: "
                f"no epoch beat their {self.monitor} of {score:.4g}",
                stacklevel=6,
            )

    def _path_for(self, epoch: int, logs: Logs) -> str:
        def filled(field: re.Match[str]) -> str:
            return field[0].format_map({field[1]: math.nan, **logs, "epoch": epoch})

        return PATH_FIELD.sub(filled, os.fspath(self.path))

    def _saved_score(
        self, model: Model, validate: Callable[[], Logs], monitor: str
    ) -> float | None:
        """The validation score of the file's weights, if there is one to beat."""
        state = model.state
        try:
            saved = Graph(read(self._file)).initial_variables()
            if set(saved) != set(model.variables):
                return None
            model.variables.update(saved)
        except FileNotFoundError, MsjaxError:
            return None
        try:
            return _score(validate, monitor)
        finally:
            model.state = state

    def __call__(self, model: Model, logs: Logs) -> None:
        if self._best is None or self._best.is_beaten(logs):
            self._file = self._path_for(model.epoch, logs)
            model.save(self._file)
            if self._best:
                self._best.value, self._inherited = logs[self._best.monitor], None


@dataclass
class EarlyStopping:
    """Stop when `monitor` has not improved for `patience` epochs.

    With `restore`, the model then goes back to the best epoch's variables. A `fit` that runs out
    of epochs first keeps its last ones. The starting weights compete for "val_loss" and
    "val_accuracy", with the rate that this training started at. The counts of steps and epochs
    never go back.

    `mode` is "min" or "max", whichever is better; only a name
    that ends in "loss" or "accuracy" can do without it.
    """

    monitor: str = "val_loss"
    patience: int = 3
    restore: bool = True
    mode: Mode = None

    def __post_init__(self) -> None:
        self._best, self._waited = Best(self.monitor, self.mode), 0
        self._variables: dict[str, np.ndarray] = {}
        self._start_leads = False

    def start(self, model: Model, validate: Callable[[], Logs]) -> None:
        """Forget any earlier `fit`, whose weights must not replace this one's."""
        self.__post_init__()
        if _score(validate, self.monitor) is not None:
            self(model, validate())
            self._start_leads = True

    def __call__(self, model: Model, logs: Logs) -> bool:
        if self._best.is_beaten(logs):
            self._best.value, self._waited, self._start_leads = logs[self.monitor], 0, False
            self._variables = dict(model.variables) if self.restore else {}
            return False
        self._waited += 1
        if self._waited >= self.patience:
            model.variables.update(self._variables)
            if self._variables and self._start_leads:
                warnings.warn(
                    f"no epoch beat the starting {self.monitor} of {self._best.value:.4g}, "
                    "so the model went back to the weights that it started with",
                    stacklevel=2,
                )
        return self._waited >= self.patience


@dataclass
class StepDecay:
    """Multiply the learning rate by `factor` after every `epochs` epochs.

    The default of one epoch is the multiplicative schedule.
    """

    factor: float
    epochs: int = 1

    def __post_init__(self) -> None:
        if not (0 < self.factor < math.inf and self.epochs >= 1):
            raise ArgumentError(
                f"need a factor above 0 (1 is no decay) and at least one epoch, got {self}"
            )

    def start(self, model: Model, validate: Callable[[], Logs]) -> None:
        """Refuse before the first epoch, and not at the first decay."""
        if model.rate_from:
            raise ArgumentError(f"StepDecay cannot act: the rate comes from {model.rate_from}")

    def __call__(self, model: Model, logs: Logs) -> None:
        if model.epoch % self.epochs == 0:
            model.learning_rate *= self.factor
