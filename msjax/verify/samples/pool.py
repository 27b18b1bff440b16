"""Cases for the pooling gradients."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from msjax import ops
from msjax.schema import Primitive
from msjax.verify.case import Case, Draw, cases

_SETTINGS = [
    ((2, 2), (2, 2), "VALID", {}),
    ((3, 3), (2, 2), "SAME", {}),
    ((2, 3), (1, 2), "SAME", {}),
    ((3, 2), (2, 3), "PAD", {"padding": ((1, 0), (1, 1)), "ceil_mode": True}),
]


def _cases(name: str, pool: Any, draw: Draw) -> Iterator[Case]:
    for index, (window, stride, mode, linked) in enumerate(_SETTINGS):
        values = draw.whole if index % 2 else draw.normal
        x = values(2, draw.size(5, 9), draw.size(6, 10), 3)
        options = {"window": window, "stride": stride, "padding": mode} | linked
        reference = partial(pool.reference, **options)
        primitive = Primitive(name, kernel_size=window, strides=stride, pad_mode=mode)
        yield Case(primitive, reference, (x,), lambda dy, x, f=reference: (x, f(x), dy), linked)


cases("MaxPoolGrad")(partial(_cases, "MaxPoolGrad", ops.max_pool2d))
cases("AvgPoolGrad")(partial(_cases, "AvgPoolGrad", ops.avg_pool2d))
