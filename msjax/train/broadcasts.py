"""Finds a user's loss that pairs predictions with the wrong targets, by broadcasting."""

import warnings
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Jaxpr, jaxprs_in_params

from msjax.errors import DataError
from msjax.schema import TensorSpec

type Loss = Callable[[Any, jax.Array], jax.Array]

_PROBE = 1009  # samples; no other axis is likely to have this size


def check_broadcasts(loss: Loss, predictions: TensorSpec, targets: TensorSpec, batch: int) -> None:
    """Both have their samples along the first axis, and the loss gets `batch` of them."""
    scores, given = ((spec.shape or ())[1:] for spec in (predictions, targets))

    def crosses(shape: tuple[int, ...]) -> bool | None:
        """Whether the loss sets each sample against every other; None if it refuses the shape."""
        try:
            traced = jax.make_jaxpr(loss)(
                jax.ShapeDtypeStruct((_PROBE, *scores), predictions.dtype),
                jax.ShapeDtypeStruct((_PROBE, *shape), targets.dtype),
            )
        except Exception:  # if it also fails on a real batch, that error is the one to show
            return None
        return _has_two_sample_axes(traced)

    found = crosses(given)
    if found is None and scores == (batch,) and not given and targets.dtype.kind == "i":
        warnings.warn(
            f"the loss takes class indices only because there are {batch} samples and as "
            "many classes: pass one-hot rows, or a loss for integer labels",
            stacklevel=5,
        )
    other, fix = (given[:-1], "y[..., 0]") if given[-1:] == (1,) else ((*given, 1), "y[..., None]")
    if found and batch > 1 and crosses(other) is False:
        raise DataError(
            f"the loss broadcasts predictions {[batch, *scores]} against targets "
            f"{[batch, *given]}, and so compares each sample with every target; pass {fix}"
        )


def _has_two_sample_axes(jaxpr: Jaxpr) -> bool:
    return any(
        any(getattr(result.aval, "shape", ()).count(_PROBE) > 1 for result in equation.outvars)
        or any(map(_has_two_sample_axes, jaxprs_in_params(equation.params)))
        for equation in jaxpr.eqns
    )
