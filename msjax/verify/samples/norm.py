"""Cases for the normalisation gradients."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from msjax import ops
from msjax.schema import Primitive
from msjax.verify.case import Case, Draw, cases


def _batch_norm(x: Any, scale: Any, offset: Any, *, epsilon: float, moving: Any) -> tuple[Any, ...]:
    if moving:
        return ops.batch_norm_inference(x, scale, offset, *moving, epsilon=epsilon), *moving
    return ops.batch_norm.reference(x, scale, offset, epsilon=epsilon)


@cases("BatchNormGrad")
def _batch(draw: Draw) -> Iterator[Case]:
    for leading, epsilon, training in (
        ((6,), 1e-3, True),
        ((2, 3, 4), 0.5, True),
        ((3, 2, 2), 1e-5, False),
    ):
        channels = draw.size(3, 7)
        primitive = Primitive("BatchNormGrad", epsilon=epsilon, is_training=training)
        moving = (
            None if training else (draw.normal(channels), draw.uniform(channels, low=0.5, high=2))
        )
        forward = partial(_batch_norm, epsilon=primitive["epsilon"], moving=moving)
        yield Case(
            primitive,
            lambda x, scale, offset, f=forward: f(x, scale, offset)[0],
            (
                draw.normal(*leading, channels, scale=2),
                draw.normal(channels),
                draw.normal(channels),
            ),
            lambda dy, x, scale, offset, f=forward: (
                dy,
                x,
                scale,
                *f(x, scale, offset)[1:],
                offset,
            ),
        )


@cases("LayerNormGrad")
def _layer(draw: Draw) -> Iterator[Case]:
    settings: list[Any] = [(-1, -1, {}), (1, 2, {"epsilon": 0.5}), (2, 1, {})]
    for norm, params, linked in settings:
        x = draw.normal(2, draw.size(3, 4), draw.size(5, 7), scale=0.25)
        axes: dict[str, Any] = {"begin_norm_axis": norm, "begin_params_axis": params}
        forward = partial(ops.layer_norm.reference, **axes, **linked)
        yield Case(
            Primitive("LayerNormGrad", **axes),
            lambda x, scale, offset, f=forward: f(x, scale, offset)[0],
            (x, draw.normal(*x.shape[params:]), draw.normal(*x.shape[params:])),
            lambda dy, x, scale, offset, f=forward: (x, dy, *f(x, scale, offset)[:0:-1], scale),
            linked,
        )
