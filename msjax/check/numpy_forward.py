"""A reference that JAX cannot trace, such as NumPy or C code."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np


def is_sparse(value: Any) -> bool:
    """Whether it is one of SciPy's sparse matrices, which NumPy would wrap as an object."""
    return hasattr(value, "toarray")


class NumpyForward:
    def __init__(self, function: Callable[..., Any], like: Callable[..., Any]) -> None:
        functools.update_wrapper(self, like, updated=())  # a report takes its names from it
        self._function = function

    def __call__(self, *args: Any) -> Any:
        def copied(leaf: Any) -> Any:
            is_array = hasattr(leaf, "shape") and not is_sparse(leaf)
            return np.array(leaf, order="C") if is_array else leaf

        outputs = self._function(*jax.tree.map(copied, args))
        return jax.tree.map(np.array, outputs)  # it may reuse its buffers

    def half_dtypes(self, *args: Any) -> dict[np.dtype, bool]:
        """Those that it is known to use inside, and whether its results depend on them."""
        return {}


def numpy_forward(function: Callable[..., Any]) -> Callable[..., Any]:
    """A `reference` from NumPy or C code, which finite differences then stand in for.

    `function` gets the check's arguments with their arrays as contiguous NumPy copies. It is
    tried on float64 ones too, and those are used only if its results stay the same.
    """
    return NumpyForward(function, like=function)
