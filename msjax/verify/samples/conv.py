"""Cases for the convolution gradients."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from msjax import ops
from msjax.schema import Primitive
from msjax.verify.case import Case, Draw, cases

# Channels in and out, kernel, stride, dilation, groups, and pads or the pad mode. Last comes
# an algorithm to force, where only large problems would choose it.
_SETTINGS: list[tuple[Any, ...]] = [
    (3, 5, (3, 2), (1, 1), (1, 1), 1, "SAME"),
    (16, 6, (2, 3), (2, 1), (1, 2), 1, (1, 2, 0, 3)),
    (6, 12, (3, 3), (2, 2), (1, 1), 6, "SAME"),
    (5, 5, (3, 3), (1, 1), (2, 1), 5, (0, 1, 2, 1)),
    (6, 9, (3, 1), (1, 3), (2, 1), 3, "VALID"),
    (7, 4, (1, 1), (2, 2), (1, 1), 1, "VALID"),
    (6, 7, (3, 3), (1, 1), (1, 1), 1, "SAME", "winograd4"),
]


def _geometry(
    kernel: Any, stride: Any, dilation: Any, groups: int, pads: Any
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The same geometry as schema attributes and as options of `ops`."""
    attributes = {
        "kernel_size": kernel,
        "stride": (1, 1, *stride),
        "dilation": (1, 1, *dilation),
        "group": groups,
    }
    attributes |= {"pad_mode": pads} if isinstance(pads, str) else {"pad_list": pads}
    padding = pads if isinstance(pads, str) else (pads[:2], pads[2:])
    return attributes, {
        "stride": stride,
        "dilation": dilation,
        "groups": groups,
        "padding": padding,
    }


def _conv(x: Any, w: Any, **options: Any) -> Any:
    return ops.conv2d.reference(x, w.transpose(1, 2, 3, 0), **options)


def _problems(draw: Draw) -> Iterator[tuple[Any, ...]]:
    for inputs, outputs, kernel, stride, dilation, groups, pads, *forced in _SETTINGS:
        x = draw.normal(draw.size(1, 3), draw.size(5, 9), draw.size(6, 10), inputs)
        w = draw.normal(outputs, *kernel, inputs // groups)
        linked = {"algorithm": forced[0]} if forced else {}
        yield x, w, *_geometry(kernel, stride, dilation, groups, pads), linked


@cases("Conv2DBackpropInputFusion")
def _input(draw: Draw) -> Iterator[Case]:
    for x, w, attributes, options, linked in _problems(draw):
        primitive = Primitive("Conv2DBackpropInputFusion", **attributes)
        yield Case(
            primitive,
            partial(_conv, w=w, **options),
            (x,),
            lambda dy, x, w=w: (dy, w, np.array(x.shape)),
            linked,
        )


@cases("Conv2DBackpropFilterFusion")
def _filter(draw: Draw) -> Iterator[Case]:
    for x, w, attributes, options, linked in _problems(draw):
        primitive = Primitive("Conv2DBackpropFilterFusion", **attributes)
        yield Case(
            primitive,
            partial(_conv, x, **options),
            (w,),
            lambda dy, w, x=x: (dy, x, np.array(w.shape)),
            linked,
        )


def _transposed(x: Any, w: Any, **options: Any) -> Any:
    return ops.conv2d_transpose.reference(x, w.transpose(1, 2, 3, 0), **options)


@cases("DeConv2DGradFilter")
def _transposed_filter(draw: Draw) -> Iterator[Case]:
    for _, w, attributes, options, _ in list(_problems(draw))[1:5]:
        x = draw.normal(2, draw.size(3, 5), draw.size(4, 6), len(w))
        primitive = Primitive("DeConv2DGradFilter", **attributes)
        yield Case(primitive, partial(_transposed, x, **options), (w,), lambda dy, w, x=x: (dy, x))
