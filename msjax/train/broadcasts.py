"""Finds a user's loss that pairs predictions with the wrong targets, by broadcasting."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, jaxprs_in_params

from msjax.errors import DataError
from msjax.schema import TensorSpec
from msjax.train.metrics import channels_last

type Loss = Callable[[Any, jax.Array], jax.Array]

_PROBE = 1009  # samples; no other axis is likely to have this size


def check_broadcasts(loss: Loss, predictions: TensorSpec, targets: TensorSpec, batch: int) -> None:
    """Both have their samples along the first axis, and the loss gets `batch` of them."""
    scores, given = ((spec.shape or ())[1:] for spec in (predictions, targets))

    def crosses(shape: tuple[int, ...], dtype: Any = targets.dtype) -> bool | None:
        """Whether the loss sets each sample against every other; None if it refuses the shape."""
        try:
            traced = jax.make_jaxpr(loss)(
                jax.ShapeDtypeStruct((_PROBE, *scores), predictions.dtype),
                jax.ShapeDtypeStruct((_PROBE, *shape), dtype),
            )
        except Exception:  # if it also fails on a real batch, that error is the one to show
            return None
        return _has_two_sample_axes(traced)

    found, classes = crosses(given), scores[-1] if scores else 0
    are_indices = targets.dtype.kind == "i" and given in (scores[:-1], (*scores[:-1], 1))
    if are_indices and classes > 1 and crosses(scores, predictions.dtype) is False:
        is_blind = found is None or _treats_classes_alike(loss, scores, given)
        if is_blind:
            raise DataError(
                f"the loss takes a number for each of the {classes} classes, and the targets are "
                "class indices: pass one-hot rows, or a loss for integer labels. "
                "Pass targets that are no classes as floats"
            )
    is_nhwc = len(scores) == 3 and (batch, *given) == channels_last((batch, *scores))
    if is_nhwc and found is None and crosses(scores) is False:
        raise DataError(
            f"the loss gets NCHW predictions {[batch, *scores]} and NHWC targets "
            f"{[batch, *given]}; pass y.transpose(0, 3, 1, 2)"
        )
    other, fix = (given[:-1], "y[..., 0]") if given[-1:] == (1,) else ((*given, 1), "y[..., None]")
    if found and batch > 1 and crosses(other) is False:
        raise DataError(
            f"the loss broadcasts predictions {[batch, *scores]} against targets "
            f"{[batch, *given]}, and so compares each sample with every target; pass {fix}"
        )


def _treats_classes_alike(loss: Loss, scores: tuple[int, ...], labels: tuple[int, ...]) -> bool:
    """Whether the label is broadcast over the scores, and so singles out none of them."""
    values = np.random.default_rng(0).uniform(0.1, 0.9, (2, *scores))
    ones = jnp.ones((2, *labels), int)
    first, second = (loss(jnp.asarray(np.roll(values, shift, -1)), ones) for shift in (0, 1))
    return bool(jnp.isclose(jnp.mean(first), jnp.mean(second), rtol=2e-6, atol=0))


def _has_two_sample_axes(jaxpr: Jaxpr) -> bool:
    return any(
        any(getattr(result.aval, "shape", ()).count(_PROBE) > 1 for result in equation.outvars)
        or any(map(_has_two_sample_axes, jaxprs_in_params(equation.params)))
        for equation in jaxpr.eqns
    )
