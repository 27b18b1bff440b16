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
import warnings
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

import numpy as np

from msjax.errors import ArgumentError, DataError, MsjaxError
from msjax.graph import Graph
from msjax.schema.file import read, require_writable

if TYPE_CHECKING:
    from msjax.train.model import Model

Logs = dict[str, float]
Mode = Literal["min", "max"] | None
Callback = Callable[["Model", Logs], bool | None]


def in_order(callbacks: Iterable[Callback]) -> list[Callback]:
    """The callbacks as they are to run."""
    if not isinstance(callbacks, Iterable):
        raise ArgumentError(f"callbacks must be a list, got {type(callbacks).__name__}")
    ordered = sorted(callbacks, key=_turn)
    for callback in ordered:
        if isinstance(callback, type) or not callable(callback):
            raise ArgumentError(f"a callback is a function or an instance, got {callback!r}")
    return ordered


def _turn(callback: Callback) -> int:
    """A score belongs to the epoch's own weights, which `EarlyStopping` may then replace."""
    if isinstance(callback, Checkpoint):
        return 1 if callback.monitor else 3
    return 2 if isinstance(callback, EarlyStopping) else 0


def _sign(monitor: str, mode: Mode) -> int:
    """1 if lower is better, and -1 if higher is."""
    if mode is None and monitor.endswith(("loss", "accuracy")):
        return 1 if monitor.endswith("loss") else -1
    if mode not in ("min", "max"):
        raise ArgumentError(f'say whether {monitor!r} is best at mode="min" or at mode="max"')
    return 1 if mode == "min" else -1


def _score(logs: Logs, monitor: str, mode: Mode, best: float = 0) -> float:
    """The monitored value, signed so that lower is better. The first one must be finite."""
    if monitor not in logs:
        raise ArgumentError(f"cannot monitor {monitor!r}: the history has {', '.join(logs)}")
    if best == math.inf and not math.isfinite(logs[monitor]):
        raise DataError(
            f"cannot monitor {monitor!r}, which is {logs[monitor]}: look for NaN in its data"
        )
    return _sign(monitor, mode) * logs[monitor]


@dataclass
class Checkpoint:
    """Save to `path` after each epoch, or with `monitor` after each best one so far.

    It runs after `StepDecay` and your callbacks, so the file has the next epoch's rate. The best
    score lasts from one `fit` to the next, as long as the model is the same. `mode` is as for
    `EarlyStopping`.

    With "val_loss" or "val_accuracy", a file of this network that is already there is scored too,
    and an epoch must beat it; a warning says if none does. Otherwise the first epoch replaces it.
    """

    path: str | os.PathLike[str]
    monitor: str | None = None
    mode: Mode = None
    _best: float = field(default=math.inf, init=False)
    _is_inherited: bool = field(default=False, init=False, repr=False)
    _model: "weakref.ref[Model] | None" = field(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        if self.monitor:
            _sign(self.monitor, self.mode)

    def start(self, model: "Model", validate: Callable[[], Logs]) -> None:
        """Refuse a path that cannot be written, and forget another model's best score."""
        require_writable(self.path)
        if self._model is None or self._model() is not model:
            self._best = self._saved_score(model, validate)
            self._is_inherited = self._best < math.inf
        self._model = weakref.ref(model)

    def finish(self, model: "Model") -> None:
        """Warn once if the file still holds an earlier run's weights."""
        if self._is_inherited:
            self._is_inherited = False
            warnings.warn(
                f"kept the earlier {self.path}: no epoch beat its {self.monitor} of "
                f"{abs(self._best):.4g}",
                stacklevel=4,
            )

    def _saved_score(self, model: "Model", validate: Callable[[], Logs]) -> float:
        """The validation score of the file's weights, or infinity if there is none to beat."""
        if not self.monitor:
            return math.inf
        state = model.state
        try:
            saved = Graph(read(self.path)).initial_variables()
            if set(saved) != set(model.variables):
                return math.inf
            model.variables.update(saved)
        except (FileNotFoundError, MsjaxError):
            return math.inf
        try:
            logs = validate()
        finally:
            model.state = state
        known = self.monitor in logs and not math.isnan(logs[self.monitor])
        return _score(logs, self.monitor, self.mode) if known else math.inf

    def __call__(self, model: "Model", logs: Logs) -> None:
        score = _score(logs, self.monitor, self.mode, self._best) if self.monitor else math.inf
        if not self.monitor or score < self._best:
            model.save(self.path)
            self._best, self._is_inherited = score, False


@dataclass
class EarlyStopping:
    """Stop when `monitor` has not improved for `patience` epochs.

    With `restore`, the model then goes back to the best epoch's variables. A `fit` that runs out
    of epochs first keeps its last ones. `mode` is "min" or "max", whichever is better; only a name
    that ends in "loss" or "accuracy" can do without it.
    """

    monitor: str = "val_loss"
    patience: int = 3
    restore: bool = True
    mode: Mode = None
    _best: float = field(default=math.inf, init=False)
    _waited: int = field(default=0, init=False)
    _variables: dict[str, np.ndarray] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        _sign(self.monitor, self.mode)

    def start(self, model: "Model", validate: Callable[[], Logs]) -> None:
        """Forget any earlier `fit`, whose weights must not replace this one's."""
        self._best, self._waited, self._variables = math.inf, 0, {}

    def __call__(self, model: "Model", logs: Logs) -> bool:
        if (score := _score(logs, self.monitor, self.mode, self._best)) < self._best:
            self._best, self._waited = score, 0
            self._variables = dict(model.variables) if self.restore else {}
            return False
        self._waited += 1
        if self._waited >= self.patience:
            model.variables.update(self._variables)
        return self._waited >= self.patience


@dataclass
class StepDecay:
    """Multiply the learning rate by `factor` after every `epochs` epochs.

    The default of one epoch is the multiplicative schedule.
    """

    factor: float
    epochs: int = 1

    def __post_init__(self) -> None:
        if not (0 <= self.factor < math.inf and self.epochs >= 1):
            raise ArgumentError(f"need a factor of 0 or more and at least one epoch, got {self}")

    def __call__(self, model: "Model", logs: Logs) -> None:
        if model.epoch % self.epochs == 0:
            model.learning_rate *= self.factor
