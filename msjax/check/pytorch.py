"""PyTorch's autograd as a backward to check."""

import importlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from msjax.check.problem import is_float


def torch_backward(function: Callable[..., Any], device: Any = "cpu") -> Callable[..., Any]:
    """The `backward` that PyTorch's autograd gives `function`, such as a `Function`'s `apply`.

    `function` gets the check's arguments with their arrays as tensors on `device`.
    """
    torch = importlib.import_module("torch")

    def tensor(value: Any) -> Any:
        if not hasattr(value, "shape"):
            return value
        array = np.asarray(value)
        if array.dtype.name == "bfloat16":
            return tensor(np.asarray(array, np.float32)).bfloat16()
        return torch.tensor(array.copy("K"), device=device)

    def floats(tree: Any) -> list[Any]:
        return [t for t in jax.tree.leaves(tree) if torch.is_tensor(t) and t.is_floating_point()]

    def backward(cotangent: Any, *args: Any) -> Any:
        args = jax.tree.map(tensor, args)
        for leaf in floats(args):
            leaf.requires_grad_()
        outputs = floats(function(*args))
        weights = filter(is_float, jax.tree.leaves(cotangent))
        pairs = [(y, tensor(w)) for y, w in zip(outputs, weights, strict=True) if y.requires_grad]
        torch.autograd.backward([y for y, _ in pairs], [w for _, w in pairs])
        return jax.tree.map(lambda leaf: getattr(leaf, "grad", None), args)

    return backward
