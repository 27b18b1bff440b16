"""Answers a call in Keras's style with msjax's own spelling, where Python would only refuse it."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, cast

import numpy as np

from msjax.errors import ArgumentError

_ADVICE = {
    "batch_size": "the file has its batch size built in; virtual_batch= joins several batches",
    "class_weight": "weight the classes in a loss of your own, for fine_tune",
    "learning_rate": "set model.learning_rate, or for fine_tune give it to the optimizer",
    "validation_data": "use validation=",
    "validation_split": "give the share as validation=",
    "verbose": "use progress=",
}
_ADVICE["lr"] = _ADVICE["learning_rate"]


def explaining_habits[**P, R](method: Callable[P, R]) -> Callable[P, R]:
    """For a method `(self, data, epochs, ...)`."""
    unknown = _ADVICE.keys() - inspect.signature(method).parameters.keys()

    @functools.wraps(method)
    def checked(*args: P.args, **kwargs: P.kwargs) -> R:
        if any(np.ndim(cast(Any, epochs)) for epochs in args[2:3]):
            raise ArgumentError("pass the arrays as one tuple, (x, labels)")
        for name in unknown.intersection(kwargs):
            raise ArgumentError(f"{method.__name__} has no {name}: {_ADVICE[name]}")
        return method(*args, **kwargs)

    return checked
