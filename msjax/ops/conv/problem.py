"""The validated sizes of one convolution, which its three passes share."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from jax import lax

from msjax.errors import ArgumentError
from msjax.ops._arguments import require_rank
from msjax.ops._blocks import MAX_WORKSPACE_BYTES
from msjax.ops._window import Padding, Size, Window


class Problem(NamedTuple):
    """`inputs` and `outputs` count the channels of one group."""

    batch: int
    window: Window
    inputs: int
    outputs: int
    groups: int
    precision: lax.PrecisionLike

    @classmethod
    def of(
        cls,
        x_shape: Sequence[int],
        w_shape: Sequence[int],
        stride: Size,
        padding: Padding,
        dilation: Size,
        groups: int,
        precision: lax.PrecisionLike,
    ) -> Problem:
        require_rank("x", x_shape, "batch, height, width, channels")
        require_rank("w", w_shape, "height, width, in / groups, out")
        if not isinstance(groups, int) or groups < 1 or w_shape[3] % groups:
            raise ArgumentError(f"groups must divide the {w_shape[3]} filters, got {groups!r}")
        if x_shape[3] != w_shape[2] * groups:
            raise ArgumentError(
                f"x {tuple(x_shape)} has {x_shape[3]} channels, but w {tuple(w_shape)} with "
                f"groups={groups} takes {w_shape[2] * groups}; x is NHWC and w is HWIO"
            )
        window = Window.over(x_shape[1:3], w_shape[:2], stride, padding, dilation)
        return cls(x_shape[0], window, w_shape[2], w_shape[3] // groups, groups, precision)

    @property
    def x_shape(self) -> tuple[int, ...]:
        return self.batch, *self.window.size, self.inputs * self.groups

    @property
    def w_shape(self) -> tuple[int, ...]:
        return *self.window.kernel, self.inputs, self.outputs * self.groups

    @property
    def y_shape(self) -> tuple[int, ...]:
        return self.batch, *self.window.out, self.outputs * self.groups

    @property
    def multiply_adds(self) -> int:
        """Of one pass, by the direct sum."""
        return math.prod(self.y_shape) * self.window.tap_count * self.inputs

    def reversed(self) -> Problem:
        """For stride 1, the convolution that computes this one's input gradient."""
        return self._replace(
            window=self.window.reversed(), inputs=self.outputs, outputs=self.inputs
        )

    @property
    def memory_limit(self) -> int:
        """The most temporary bytes that one pass may use: 3.5 times x, w and y in float32."""
        return 14 * sum(map(math.prod, (self.x_shape, self.w_shape, self.y_shape)))

    @property
    def workspace_limit(self) -> int:
        """The most that it should use, if it can work on fewer samples at a time."""
        return min(MAX_WORKSPACE_BYTES, self.memory_limit)
