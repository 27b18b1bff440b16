"""What `accelerate` makes of Flax's `ConvTranspose`, which has no hook for its convolution."""

import numpy as np
from flax import nnx
from jax import Array

from msjax import ops
from msjax.nnx._inputs import on_images, planar


class ConvTranspose(nnx.ConvTranspose):
    """Flax's layer, with its kernel's layout and its output sizes."""

    def __call__(self, inputs: Array) -> Array:
        rank = len(self.kernel_size)
        is_plain = self.mask is None and self.preferred_element_type is None
        if rank > 2 or self.padding not in ("SAME", "VALID") or not is_plain:
            return super().__call__(inputs)
        bias = None if self.bias is None else self.bias[...]
        x, w, bias = self.promote_dtype((inputs, self.kernel[...], bias), dtype=self.dtype)
        w = w if rank == 2 else w[None]
        w = w[::-1, ::-1].swapaxes(2, 3) if self.transpose_kernel else w
        strides, dilation = (
            np.broadcast_to(planar(given or 1, rank, 1), 2).tolist()
            for given in (self.strides, self.kernel_dilation)
        )
        pads = list(map(self._padding, w.shape[:2], dilation, strides, strict=True))

        def convolve(x: Array) -> Array:
            layout = "NHWC", "HWIO", "NHWC"
            return ops.conv_general_dilated(
                x, w, (1, 1), pads, strides, dilation, layout, precision=self.precision
            )

        y = on_images(convolve, x, rank)
        return y if bias is None else y + bias

    def _padding(self, taps: int, dilation: int, stride: int) -> tuple[int, int]:
        """The zeros that `lax.conv_transpose` puts around the spread input, on one axis."""
        reach = (taps - 1) * dilation
        if self.padding == "VALID":
            return reach, max(reach, stride - 1)
        before = min(reach, (reach + stride) // 2)
        return before, reach + stride - 1 - before
