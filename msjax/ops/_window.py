"""The geometry of a sliding window over NHWC arrays, shared by convolution and pooling.

A *tap* is one position in the window. Kernels visit taps with static slices, forwards and
backwards, because XLA fuses those into one vectorised loop and runs scatters serially.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from msjax.errors import ArgumentError

type Size = int | Sequence[int]
type Padding = str | int | Sequence[int] | Sequence[Sequence[int]]

# Above this many elements, a padded copy costs more than compiling the borders separately.
_MAX_PADDED_COPY = 1 << 20


class Axis(NamedTuple):
    """One spatial axis: tap `t` of output `o` reads input `o * stride + t * dilation - before`."""

    size: int
    kernel: int
    stride: int
    dilation: int
    before: int
    after: int
    out: int

    @property
    def extent(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def overhang(self) -> int:
        """How far the last window reaches past the input; negative if it stops short."""
        return (self.out - 1) * self.stride + self.extent - self.before - self.size

    @property
    def cells(self) -> int:
        """How many runs of `stride` positions cover the input."""
        return -(-self.size // self.stride)

    def positions(self) -> Any:
        """The input position that each tap reads, as `[out, kernel]`: traced if the size is."""
        arange: Any = jnp.arange if jax.export.is_symbolic_dim(self.size) else np.arange
        starts = arange(self.out) * self.stride - self.before
        return starts[:, None] + np.arange(self.kernel) * self.dilation

    def tap(self, index: int) -> slice:
        """What one tap reads of the padded input."""
        start = index * self.dilation
        return slice(start, start + (self.out - 1) * self.stride + 1, self.stride)

    def interior(self) -> range:
        """The outputs whose windows touch no padding."""
        stop = (self.size + self.before - self.extent) // self.stride + 1
        return range(max(-(-self.before // self.stride), 0), min(stop, self.out))

    def part(self, outputs: range) -> tuple[slice, Axis]:
        """The inputs that some of the outputs read, and the axis over just those."""
        start = outputs.start * self.stride - self.before
        stop = start + (len(outputs) - 1) * self.stride + self.extent
        low, high = (min(max(end, 0), self.size) for end in (start, stop))
        before = min(max(-start, 0), stop - start)
        return slice(low, high), self._replace(size=high - low, before=before, out=len(outputs))

    def shifts(self) -> dict[int, np.ndarray]:
        """For each shift, the tap by which output `cell - shift` reads each position of a cell.

        A position that this output does not read has -1.
        """
        table: dict[int, np.ndarray] = {}
        for tap in range(self.kernel):
            shift, phase = divmod(tap * self.dilation - self.before, self.stride)
            table.setdefault(shift, np.full(self.stride, -1))[phase] = tap
        return table


class Window(NamedTuple):
    rows: Axis
    columns: Axis

    @classmethod
    def over(
        cls,
        size: Sequence[int],
        kernel: Size,
        stride: Size,
        padding: Padding,
        dilation: Size = 1,
        ceil_mode: bool = False,
    ) -> Window:
        """Slide over an input of `size`; the rest is in any spelling that ops accept."""
        axes = zip(
            size,
            pair("window", kernel),
            pair("stride", stride),
            pair("dilation", dilation),
            pads(padding),
            strict=True,
        )
        return cls(*(_axis(*axis, ceil_mode) for axis in axes))

    @property
    def size(self) -> tuple[int, int]:
        return self.rows.size, self.columns.size

    @property
    def kernel(self) -> tuple[int, int]:
        return self.rows.kernel, self.columns.kernel

    @property
    def stride(self) -> tuple[int, int]:
        return self.rows.stride, self.columns.stride

    @property
    def dilation(self) -> tuple[int, int]:
        return self.rows.dilation, self.columns.dilation

    @property
    def out(self) -> tuple[int, int]:
        return self.rows.out, self.columns.out

    @property
    def edges(self) -> list[tuple[int, int]]:
        """The padding that makes the windows fit exactly."""
        return [(axis.before, axis.overhang) for axis in self]

    @property
    def padding(self) -> list[tuple[int, int]]:
        """The padding that the windows read."""
        return [(axis.before, jax.core.max_dim(axis.overhang, 0)) for axis in self]

    @property
    def tap_count(self) -> int:
        return self.rows.kernel * self.columns.kernel

    def reversed(self) -> Window:
        """For stride 1, the window that carries outputs back to inputs with a flipped filter."""
        return Window(
            *(
                axis._replace(size=axis.out, out=axis.size, before=axis.extent - 1 - axis.before)
                for axis in self
            )
        )

    def pad(self, x: Array, value: float = 0) -> Array:
        return pad_spatial(x, self.padding, value)

    def taps(self, x: Array, fill: float = 0) -> list[Array]:
        """What each tap reads of `x`, in row-major order, each shaped like the output."""
        padded = self.pad(x, fill)
        indices = itertools.product(*map(range, self.kernel))
        return [padded[:, self.rows.tap(i), self.columns.tap(j)] for i, j in indices]

    def map(self, function: Callable[[Window, Array], Any], x: Array) -> Any:
        """`function(self, x)`, whose results are shaped like the output.

        XLA either copies a whole array to pad it, or gives up vectorising. So a large input is
        cut into its interior, which needs no padding, and four thin borders.
        """
        height, width = self.out
        rows, columns = self.rows.interior(), self.columns.interior()
        if x.size <= _MAX_PADDED_COPY or not rows or not columns:
            return function(self, x)

        def region(down: range, across: range) -> Any:
            (top, first), (left, second) = self.rows.part(down), self.columns.part(across)
            return function(Window(first, second), x[:, top, left])

        edges = [(rows.start, height - rows.stop), (columns.start, width - columns.stop)]
        result = jax.tree.map(partial(pad_spatial, edges=edges), region(rows, columns))
        for down, across in (
            (range(rows.start), range(width)),
            (range(rows.stop, height), range(width)),
            (rows, range(columns.start)),
            (rows, range(columns.stop, width)),
        ):
            if down and across:
                place = partial(lax.dynamic_update_slice, start_indices=(0, down[0], across[0], 0))
                result = jax.tree.map(place, result, region(down, across))
        return result

    def spread(self, term: Callable[..., Array], *outputs: Array) -> Array:
        """Give each input position the sum of `term` over the taps that read it.

        `term(taps, *values)` gets flat tap numbers and the entries of `outputs` for the windows
        that they belong to, broadcastable to `[N, rows, stride, columns, stride, C]`.
        """
        rows, columns = self.rows.shifts(), self.columns.shifts()
        top, left = max(rows), max(columns)
        height, width = self.rows.cells, self.columns.cells
        edges = [
            (top, height - min(rows) - self.rows.out),
            (left, width - min(columns) - self.columns.out),
        ]
        padded = [pad_spatial(output, edges) for output in outputs]

        def shifted(down: int, right: int) -> Array:
            i, j = rows[down][:, None, None, None], columns[right][:, None]
            present = (i >= 0) & (j >= 0)
            at = np.s_[:, top - down :, None, left - right :, None]
            values = [output[at][:, :height, :, :width] for output in padded]
            value = term(np.where(present, i * self.columns.kernel + j, 0), *values)
            return value if present.all() else jnp.where(present, value, 0)

        return self.merge_cells(total(itertools.starmap(shifted, itertools.product(rows, columns))))

    def merge_cells(self, cells: Array) -> Array:
        """Turn `[N, rows, stride, columns, stride, C]` into the input's `[N, H, W, C]`."""
        batch, height, _, width, _, channels = cells.shape
        down, right = self.stride
        cells = jnp.broadcast_to(cells, (batch, height, down, width, right, channels))
        merged = cells.reshape(batch, height * down, width * right, channels)
        return merged[:, : self.rows.size, : self.columns.size]


def total(terms: Iterable[Array]) -> Array:
    return reduce(jnp.add, terms)


def pad_spatial(x: Array, edges: Sequence[tuple[int, int]], value: float = 0) -> Array:
    """Pad the two spatial axes; a negative amount crops."""
    if all(before == after == 0 for before, after in edges):
        return x
    config = [(0, 0, 0), *((before, after, 0) for before, after in edges), (0, 0, 0)]
    return lax.pad(x, np.array(value, x.dtype), config)


def pair(name: str, value: Any, lowest: int = 1) -> tuple[int, int]:
    """Read an int or `(h, w)`."""
    values = tuple(value) if isinstance(value, list | tuple) else (value, value)
    if len(values) != 2 or not all(isinstance(v, int | np.integer) and v >= lowest for v in values):
        raise ArgumentError(f"{name} must be one or two integers >= {lowest}, got {value!r}")
    return int(values[0]), int(values[1])


def pads(padding: Padding) -> list[tuple[int, int] | None]:
    """`(before, after)` for each axis, or None where it follows from "same"."""
    if isinstance(padding, str):
        if padding.lower() in ("same", "valid"):
            return [None if padding.lower() == "same" else (0, 0)] * 2
    elif not isinstance(padding, list | tuple):
        return [pair("padding", padding, lowest=0)] * 2
    elif len(padding) == 2:
        return [pair("padding", axis, lowest=0) for axis in padding]
    raise ArgumentError(
        "padding must be 'same', 'valid', an int, (h, w) or ((top, bottom), (left, right)); "
        f"got {padding!r}"
    )


def _axis(
    size: int, kernel: int, stride: int, dilation: int, edge: tuple[int, int] | None, ceil: bool
) -> Axis:
    extent = (kernel - 1) * dilation + 1
    if edge is None:
        needed = jax.core.max_dim((-(-size // stride) - 1) * stride + extent - size, 0)
        edge = needed // 2, needed - needed // 2
    room = size + sum(edge) - extent
    out = (-(-room // stride) if ceil else room // stride) + 1
    if ceil and (out - 1) * stride >= size + edge[0]:
        out -= 1  # that window would hold nothing but padding
    if out < 1 or size < 1:
        raise ArgumentError(f"a window of {extent} does not fit an axis of {size} padded by {edge}")
    return Axis(size, kernel, stride, dilation, *edge, out)
