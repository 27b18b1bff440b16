"""Matches what the user passes to a model's inputs: by position or name, in shape and dtype."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from msjax.errors import DataError
from msjax.graph.values import cast, require_within
from msjax.schema import TensorSpec


class Input(NamedTuple):
    """`classes` is set for a target that holds labels, as indices or as one-hot rows.

    `bounds` is set where the graph makes no sense of values outside them. `advice` goes with the
    error for wrong labels.
    """

    spec: TensorSpec
    classes: int | None = None
    bounds: tuple[float, float] | None = None
    advice: str = ""
    is_target: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.spec.shape or ()

    @property
    def holds_indices(self) -> bool:
        return self.classes is not None and self.spec.dtype.kind in "iu"

    def forms(self) -> list[tuple[int, ...]]:
        """The shapes that one batch may have: the file's, then those of other label forms."""
        if self.classes is None:
            return [self.shape]
        column = len(self.shape) > 1 and self.shape[-1] == 1
        indices = self.shape if self.holds_indices and not column else self.shape[:-1]
        return [self.shape, indices, (*indices, 1), (*indices, self.classes)]

    def array(self, value: Any) -> np.ndarray:
        try:
            array = np.asarray(value)
            # A data frame with columns of several dtypes gives its numbers as objects.
            return np.asarray(array.tolist()) if array.dtype == object else array
        except ValueError as error:
            raise DataError(
                f"input {self.spec.name!r} takes samples of one shape, as in {list(self.shape)}; "
                "pad or cut them to that"
            ) from error

    def batch(self, value: Any) -> Any:
        """One batch, in the file's shape and dtype."""
        if not isinstance(value, jax.Array):
            value = self.array(value)
        if value.shape == self.shape and value.dtype == self.spec.dtype and not self.holds_indices:
            return self._bounded(value)
        if self.classes is None and self.spec.admits(value.shape):
            return self._bounded(cast(self.spec.name, np.asarray(value), self.spec.dtype))
        if tuple(value.shape) not in self.forms():
            raise self.mismatch(tuple(value.shape), self.shape)
        return self.converted(np.asarray(value), 0)

    def converted(self, array: np.ndarray, leading: int) -> np.ndarray:
        """A batch in one of its `forms`, after `leading` other axes, in the file's form."""
        name, shape = self.spec.name, (*array.shape[:leading], *self.shape)
        if self.classes is None or (array.shape == shape and not self.holds_indices):
            return self._bounded(cast(name, array, self.spec.dtype, leading))
        if array.size > np.prod(shape):
            if not (np.isin(array, (0, 1)).all() and (array.sum(-1) == 1).all()):
                raise DataError(
                    f"input {name!r} takes class indices, or rows that are one-hot{self.advice}"
                )
            array = array.argmax(-1)
        if array.dtype.kind == "f" and not self.holds_indices and (array != array.round()).any():
            raise DataError(
                f"input {name!r} takes {self.classes} numbers for each sample, or a whole number "
                "that is its class"
            )
        labels = cast(name, array, np.dtype("int32"))
        if labels.size and not 0 <= labels.min() <= labels.max() < self.classes:
            bad = labels.min() if labels.min() < 0 else labels.max()
            advice = self.advice
            if not (advice or self.holds_indices) and bad > self.classes:
                advice = f"; any other target has {self.classes} numbers for each sample"
            raise DataError(
                f"input {name!r} has the label {bad}; the classes are 0 to {self.classes - 1}"
                + advice
            )
        if not self.holds_indices:
            labels = labels.reshape(-1, 1) == np.arange(self.classes)
        return labels.reshape(shape).astype(self.spec.dtype, copy=False)

    def _bounded(self, array: Any) -> Any:
        require_within(self.spec.name, array, self.bounds)
        return array

    def mismatch(self, got: Sequence[int], want: Sequence[int], axis: int = 0) -> DataError:
        """`want` has -1 for a batch axis of any length."""
        got = list(got)

        def fits(shape: Sequence[int]) -> bool:
            pairs = enumerate(zip(shape, want, strict=False))
            return len(shape) == len(want) and all(a == b or i == axis for i, (a, b) in pairs)

        fix = self.advice
        if fits(got):
            fix = "; a training graph has its batch size built in, and `fit` batches any number"
        elif len(got) == 4 and fits([got[0], *got[2:], got[1]]):
            fix = "; it is channels-first, so transpose it with (0, 2, 3, 1)"
        elif fits((*got, 1)):
            fix = "; add the channel axis with x[..., None]"
        elif fits([1, *got]):
            fix = "; add the batch axis with x[None], or pass all samples as one array"
        elif (
            axis and len(got) == len(want) and fits([*got[1 : axis + 1], got[0], *got[axis + 1 :]])
        ):
            fix = f"; its samples lie along axis {axis}, so pass np.moveaxis(x, 0, {axis})"
        elif len(want) == len(got) == 4 and got[3] != want[3] == got[1]:
            fix = "; it looks channels-first, so transpose it with (0, 2, 3, 1)"
        elif len(want) == 4 and len(got) in (3, 4) and (have := [*got, 1][3]) != want[3]:
            fix = f"; the model's images have {want[3]} channels, and these have {have}"
            fix += (self.advice or f"; repeat grey ones {want[3]} times") * (have == 1)
        elif len(want) == 4 and len(got) in (3, 4) and all(np.less(got[1:3], want[1:3])):
            fix = f"; pad (--pad) or resize the images to {'x'.join(map(str, want[1:3]))}"
        shown = ", ".join("N" if size < 0 else str(size) for size in want)
        return DataError(f"input {self.spec.name!r} takes shape [{shown}], got {list(got)}{fix}")


def arrange(
    inputs: Sequence[Input], positional: Sequence[Any], named: Mapping[str, Any]
) -> list[Any]:
    """One value for each input, in the file's order."""
    if len(positional) == len(inputs) and not named and not isinstance(positional[0], Mapping):
        return list(positional)
    if len(positional) == 1 and isinstance(first := positional[0], Mapping):
        positional, named = [], {**first, **named}
    names = [str(each.spec.name) for each in inputs]
    if len(positional) > len(names) or set(names[len(positional) :]) != set(named):
        got = ", ".join([f"{len(positional)} by position"] * bool(positional) + [*map(repr, named)])
        got += " (to predict, leave out the targets)" * (len(positional) == len(names) + 1)
        if len(positional) == 1 and len(inputs) == 2 and inputs[0].shape == inputs[1].shape:
            got += " (an autoencoder takes its inputs twice)" * inputs[1].is_target
        wanted = (f"{each.spec.name!r}{' (the targets)' * each.is_target}" for each in inputs)
        raise DataError(f"expected the inputs {', '.join(wanted)}; got {got or 'none'}")
    return [*positional, *(named[name] for name in names[len(positional) :])]
