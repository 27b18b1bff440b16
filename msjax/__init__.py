"""MindSpore Lite's training operators on JAX.

Names load on first use, so importing msjax starts no backend and changes no JAX setting.
"""

import importlib
from typing import TYPE_CHECKING, Any

from msjax.errors import MsjaxError

if TYPE_CHECKING:
    from msjax.check import assert_gradient, check_gradient
    from msjax.extend import register_primitive
    from msjax.train import Model, load

__all__ = ["Model", "MsjaxError", "assert_gradient", "check_gradient", "load", "register_primitive"]

_HOMES = {
    "Model": "train",
    "load": "train",
    "assert_gradient": "check",
    "check_gradient": "check",
    "register_primitive": "extend",
}
_PACKAGES = ("check", "graph", "nnx", "ops", "optim", "populate", "schema", "train", "verify")


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"msjax.{_HOMES[name]}"), name)
    if name in _PACKAGES:
        return importlib.import_module(f"msjax.{name}")
    raise AttributeError(f"module 'msjax' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*__all__, *_PACKAGES} - {"nnx"})  # listing it would make `help` import Flax
