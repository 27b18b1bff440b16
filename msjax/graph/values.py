"""Refuses values that a graph's input would silently misread."""

from typing import Any

import numpy as np

from msjax.errors import DataError


def cast(name: str | None, array: np.ndarray, dtype: np.dtype, leading: int = 0) -> np.ndarray:
    """The batch in that dtype, unless it would lose its meaning. `leading` axes come before it."""
    if array.dtype.kind in "cOSUmM":
        advice = "; number any names, and fill in missing values"
        advice *= array.dtype.kind in "OSU"
        raise DataError(f"input {name!r} takes real numbers, got {array.dtype}{advice}")
    if dtype.kind == "f" and array.dtype.kind in "iu" and array.ndim - leading == 4:
        refuse_byte_images(name, array)
    if array.dtype == dtype or dtype.kind == "f":
        return array.astype(dtype, copy=False)
    with np.errstate(invalid="ignore"):
        result = array.astype(dtype)
    if (result != array).any():
        raise DataError(
            f"input {name!r} takes {dtype}, which cannot hold {array[result != array][0]}"
        )
    return result


def holds_bytes(images: np.ndarray) -> bool:
    """Whether these look like pixels from 0 to 255, in any dtype, and not like a mask."""
    if images.dtype == np.uint8:
        return bool(images.max(initial=0) > 1)
    spans = images.min(initial=0) == 0 and 127 < images.max(initial=0) <= 255
    return bool(spans and (images % 1 == 0).all())


def refuse_byte_images(name: str | None, array: Any) -> None:
    """Traced values are unknown, so then the dtype decides."""
    if holds_bytes(array) if isinstance(array, np.ndarray) else array.dtype == np.uint8:
        raise DataError(
            f"input {name!r} takes floats, and these images are bytes: pass x / 255 for 0..1, "
            "or x.astype('float32') only if the model expects 0..255"
        )


def require_within(name: str | None, array: Any, bounds: tuple[float, float] | None) -> None:
    if bounds is not None:
        (low, high), values = bounds, np.asarray(array)
        if (outside := values[(values < low) | (values > high)]).size:
            role = f"indexes a table of {-low} rows" if low else "is the target of a cross-entropy"
            raise DataError(
                f"input {name!r} {role}, and takes values from {low} to {high}, got {outside[0]}"
            )
