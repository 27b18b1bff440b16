"""Notices samples that come sorted by their targets, as from an unshuffled loader.

The model then learns each class in turn and forgets the last, while its accuracy looks good.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from msjax.train.batches import Batcher, Chunk

_FEWEST_SAMPLES, _MOST_COLUMNS = 100, 1024
_SORTED = 0.2  # von Neumann's ratio, which is 1 for a random order


class SampleOrder:
    """Compares the distance between neighbouring targets with that between any two."""

    def __init__(self, batcher: Batcher) -> None:
        self._position, self._axis = batcher.target, batcher.axes[batcher.target].position
        self._size, self._count = batcher.size, 0
        self._sum, self._squares, self._steps = np.zeros(1), 0.0, 0.0

    def watching(self, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
        for chunk in chunks:
            batches = np.moveaxis(chunk.arrays[self._position], 1 + self._axis, 1)
            rows = batches.reshape(len(batches) * self._size, -1)[: chunk.samples, :_MOST_COLUMNS]
            self._add(np.nan_to_num(rows.astype(float), posinf=0, neginf=0))
            yield chunk

    def _add(self, rows: np.ndarray) -> None:
        self._count, self._sum = self._count + len(rows), self._sum + rows.sum(0)
        self._squares += np.square(rows).sum()
        self._steps += np.square(np.diff(rows, axis=0)).sum()

    @property
    def is_sorted(self) -> bool:
        if self._count < _FEWEST_SAMPLES:
            return False
        spread = self._squares - np.square(self._sum).sum() / self._count
        return bool(spread > 1e-9 * self._squares and self._steps < 2 * _SORTED * spread)
