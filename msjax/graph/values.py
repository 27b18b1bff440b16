"""Refuses values that a graph's input would silently misread."""

from typing import Any

import numpy as np

from msjax.errors import DataError


def cast(name: str | None, array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """The array in that dtype, unless it would lose its meaning."""
    if array.dtype.kind in "cOSUmM":
        raise DataError(f"input {name!r} takes real numbers, got {array.dtype}")
    if dtype.kind == "f" and array.dtype == np.uint8 and (array > 1).any():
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


def refuse_byte_images(name: str | None, array: Any) -> None:
    if array.dtype == np.uint8 and array.ndim > 3:
        raise DataError(
            f"input {name!r} takes floats, and these images are bytes: pass x / 255 for 0..1, "
            "or x.astype('float32')"
        )


def require_within(name: str | None, array: Any, bounds: tuple[float, float] | None) -> None:
    if bounds is not None:
        (low, high), values = bounds, np.asarray(array)
        if (outside := values[(values < low) | (values > high)]).size:
            raise DataError(f"input {name!r} takes values from {low} to {high}, got {outside[0]}")
