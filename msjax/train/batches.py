"""Cuts arrays of any length, or a stream of batches of any size, into the graph's batches."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from msjax.errors import DataError
from msjax.graph.batch_axes import Axis
from msjax.ops._blocks import MAX_WORKSPACE_BYTES
from msjax.train.inputs import Input, arrange

_CHUNK_BATCHES = 32


class Chunk(NamedTuple):
    """Several batches, stacked, of which the first `samples` samples are new.

    The rest repeat earlier samples, so that every chunk has the same shape.
    """

    arrays: list[np.ndarray]
    samples: int


class Share(tuple[np.ndarray, ...]):
    """Some samples of each array, with the `numbers` that they have in the whole."""

    numbers: np.ndarray


def is_stream(data: Any, inputs: int) -> bool:
    """Whether `data` is an iterable of batches, and not the whole arrays for that many inputs."""
    if isinstance(data, Mapping) or hasattr(data, "shape"):
        return False
    if callable(data):
        return True
    if isinstance(data, str | bytes) or not isinstance(data, Iterable):
        raise DataError(
            "data must be arrays or an iterable of batches, such as a DataLoader; "
            f"got {type(data).__name__}"
        )
    if isinstance(data, tuple) and data and not isinstance(data[0], tuple | Mapping):
        return False
    if not isinstance(data, list) or not data or not hasattr(data[0], "shape"):
        return True
    return inputs == 1 and len(data) > 1


def started(stream: Any) -> Iterator[Any]:
    """One pass over an iterable of batches, or over what a generator function yields."""
    return iter(stream if isinstance(stream, Iterable) else stream())


class Batcher:
    def __init__(self, inputs: Sequence[Input], axes: Sequence[Axis], size: int) -> None:
        self.inputs, self.axes, self.size = inputs, axes, size

    @property
    def target(self) -> int:
        """The position of the input that holds the targets."""
        return next((i for i, each in enumerate(self.inputs) if each.is_target), -1)

    def with_target(self, target: Input, axis: Axis) -> Batcher:
        return Batcher([*self.inputs, target], [*self.axes, axis], self.size)

    def is_stream(self, data: Any) -> bool:
        return is_stream(data, len(self.inputs))

    def samples(self, data: Any) -> list[np.ndarray]:
        """Views of the arrays as `[sample, row, ...]`. Nothing is copied."""
        values = arrange(self.inputs, data if isinstance(data, tuple | list) else [data], {})
        views = [_by_sample(*each) for each in zip(values, self.inputs, self.axes, strict=True)]
        if len({len(view) for view in views}) > 1:
            counts = (
                f"{len(v)} in {i.spec.name!r}" for v, i in zip(views, self.inputs, strict=True)
            )
            raise DataError(f"the inputs differ in their number of samples: {', '.join(counts)}")
        return views

    def held_out(self, data: Any, share: float) -> tuple[Share, Share]:
        """Copies of most samples, and of that share of them, drawn by their number alone."""
        if not 0 < share < 1:
            raise DataError(f"a share of the samples lies between 0 and 1, got {share}")
        if self.is_stream(data):
            raise DataError("a share can be held out of arrays, but not of an iterable of batches")
        views = self.samples(data)
        count = len(views[0])
        if not 0 < (held := round(share * count)) < count:
            raise DataError(f"{count} samples are too few to hold out a share of {share}")
        is_held = np.random.default_rng(0).permutation(count) < held

        def part(mask: np.ndarray) -> Share:
            rows = (view[mask].reshape(-1, *view.shape[2:]) for view in views)
            pairs = zip(rows, self.axes, strict=True)
            result = Share(np.moveaxis(array, 0, axis.position) for array, axis in pairs)
            result.numbers = np.flatnonzero(mask)
            return result

        return part(~is_held), part(is_held)

    def chunks(
        self, data: Any, rng: np.random.Generator | None = None, group: int = 1
    ) -> Iterator[Chunk]:
        """Chunks of a multiple of `group` batches. `rng` shuffles arrays, but not a stream."""
        batch_bytes = sum(math.prod(i.shape) * i.spec.dtype.itemsize for i in self.inputs)
        most = max(min(MAX_WORKSPACE_BYTES // max(batch_bytes, 1), _CHUNK_BATCHES) // group, 1)
        step = self.size * group
        if self.is_stream(data):
            yield from self._stream_chunks(started(data), most * step)
            return
        views = self.samples(data)
        count = len(views[0])
        order = np.arange(count) if rng is None else rng.permutation(count)
        length = min(most, -(-count // step)) * step
        for start in range(0, count, max(length, 1)):
            picked = order[np.arange(start, start + length) % count]
            yield self.chunk([view[picked] for view in views], min(length, count - start))

    def chunk(self, views: Sequence[np.ndarray], samples: int) -> Chunk:
        """Stack `[sample, row, ...]` arrays, of a multiple of the batch size, into batches."""
        arrays = []
        for view, each, axis in zip(views, self.inputs, self.axes, strict=True):
            batches = view.reshape(len(view) // self.size, self.size * axis.rows, *view.shape[2:])
            arrays.append(each.converted(np.moveaxis(batches, 1, 1 + axis.position), 1))
        return Chunk(arrays, samples)

    def _stream_chunks(self, batches: Iterable[Any], length: int) -> Iterator[Chunk]:
        held: list[list[np.ndarray]] = []
        count, first = 0, None
        for batch in itertools.chain(batches, [None]):
            if batch is not None:
                # The source may reuse its buffers.
                held.append([view.copy() for view in self.samples(batch)])
                count += len(held[-1][0])
            if count >= length or (batch is None and count):
                views = [np.concatenate(parts) for parts in zip(*held, strict=True)]
                while count >= length:
                    head, views = [v[:length] for v in views], [v[length:] for v in views]
                    first, count = first or head, count - length
                    yield self.chunk(head, length)
                held = [views]
                if batch is None and count:
                    pool = [
                        np.concatenate(pair) for pair in zip(views, first or views, strict=True)
                    ]
                    yield self.chunk([np.resize(p, (length, *p.shape[1:])) for p in pool], count)


def _by_sample(value: Any, each: Input, axis: Axis) -> np.ndarray:
    array, at = each.array(value), axis.position

    def others(shape: tuple[int, ...]) -> tuple[int, ...]:
        return len(shape), *shape[:at], *shape[at + 1 :]

    if others(array.shape) not in map(others, each.forms()) or array.shape[at] % axis.rows:
        raise each.mismatch(array.shape, (*each.shape[:at], -1, *each.shape[at + 1 :]), at)
    rows = np.moveaxis(array, at, 0)
    return rows.reshape(len(rows) // axis.rows, axis.rows, *rows.shape[1:])
