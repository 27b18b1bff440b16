"""The best value so far of one entry in the history."""

import math
from collections.abc import Collection, Mapping
from typing import Literal

from msjax.errors import ArgumentError, DataError
from msjax.schema.primitive import suggestion

type Mode = Literal["min", "max"] | None


def require_entry(monitor: str, names: Collection[str]) -> None:
    if monitor not in names:
        hint = "; pass validation=" * (monitor.startswith("val_") and "val_loss" not in names)
        raise ArgumentError(f"cannot monitor {monitor!r}: the history has {', '.join(names)}{hint}")


class Best:
    """`value` is None until there is one."""

    def __init__(self, monitor: str, mode: Mode) -> None:
        if mode is None and monitor.endswith(("loss", "accuracy")):
            mode = "min" if monitor.endswith("loss") else "max"
        if mode not in ("min", "max"):
            raise ArgumentError(
                f"{monitor!r} is not loss, accuracy, val_loss or val_accuracy; for a metric of "
                'your own, say whether it is best at mode="min" or at mode="max"'
                + suggestion(monitor, ("loss", "accuracy", "val_loss", "val_accuracy"))
            )
        self.monitor, self._sign = monitor, 1 if mode == "min" else -1
        self.value: float | None = None

    def is_beaten(self, logs: Mapping[str, float]) -> bool:
        """Whether `logs` has a better value. The first one must be finite."""
        require_entry(self.monitor, logs)
        value = logs[self.monitor]
        if self.value is not None:
            return bool(self._sign * value < self._sign * self.value)
        if not math.isfinite(value):
            raise DataError(
                f"cannot monitor {self.monitor!r}, which is {value}: look for NaN in its data"
            )
        return True
