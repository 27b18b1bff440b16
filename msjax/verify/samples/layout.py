"""Cases for the gradients of ops that move elements: flatten, slice and resize."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from msjax import ops
from msjax.schema import Primitive
from msjax.verify.case import Case, Draw, cases


@cases("FlattenGrad")
def _flatten(draw: Draw) -> Iterator[Case]:
    for x in draw.normal(2, 3, draw.size(4, 6), 2), draw.normal(3, draw.size(4, 6)):
        yield Case(
            Primitive("FlattenGrad"),
            lambda x: x.reshape(len(x), -1),
            (x,),
            lambda dy, x: (dy, np.array(x.shape)),
        )


# Begin, end and strides, the masks, and the same slice as Python spells it.
_SLICES: list[tuple[Any, dict[str, int], Any]] = [
    (([1, 0, -5], [3, 4, -1], [1, 2, 3]), {}, np.s_[1:3, 0:4:2, -5:-1:3]),
    (([2, 3], [0, 0], [-1, -2]), {"begin_mask": 1, "end_mask": 2}, np.s_[:0:-1, 3::-2]),
    (([0, 4], [0, -9], [1, -3]), {"ellipsis_mask": 1}, np.s_[..., 4:-9:-3]),
    (
        ([-1, 0, 1], [0, 0, 3], [1, 1, 1]),
        {"shrink_axis_mask": 1, "new_axis_mask": 2},
        np.s_[-1, None, 1:3],
    ),
]


@cases("StridedSliceGrad")
def _strided_slice(draw: Draw) -> Iterator[Case]:
    for bounds, masks, index in _SLICES:
        yield Case(
            Primitive("StridedSliceGrad", **masks),
            lambda x, index=index: x[index],
            (draw.normal(3, draw.size(4, 5), draw.size(6, 8)),),
            lambda dy, x, bounds=bounds: (dy, np.array(x.shape), *map(np.array, bounds)),
        )


@cases("ResizeGrad")
def _resize(draw: Draw) -> Iterator[Case]:
    for method, coordinates in (
        ("NEAREST", "asymmetric"),
        ("NEAREST", "align_corners"),
        ("LINEAR", "asymmetric"),
        ("LINEAR", "align_corners"),
        ("LINEAR", "half_pixel"),
        ("CUBIC", "asymmetric"),
    ):
        size = draw.size(6, 11), draw.size(1, 4)
        yield Case(
            Primitive("ResizeGrad", method=method, align_corners=coordinates == "align_corners"),
            partial(
                ops.resize.reference, size=size, method=method.lower(), coordinates=coordinates
            ),
            (draw.normal(2, draw.size(3, 5), draw.size(5, 7), 2),),
            lambda dy, x, method=method: (dy, np.array(x.shape[1:3]) if method == "NEAREST" else x),
            {"coordinates": coordinates} if coordinates == "half_pixel" else {},
        )
