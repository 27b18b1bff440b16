"""MindSpore Lite's training operators on JAX.

Names load on first use, so importing msjax starts no backend and changes no JAX setting.
"""

from msjax.errors import MsjaxError
lazy from msjax import check, graph, nnx, ops, optim, populate, schema, train, verify  # noqa: F401
lazy from msjax.check import assert_gradient, check_gradient
lazy from msjax.extend import register_primitive
lazy from msjax.train import Model, load

__all__ = ["Model", "MsjaxError", "assert_gradient", "check_gradient", "load", "register_primitive"]


def __dir__() -> list[str]:
    return sorted(globals().keys() - {"nnx"})  # listing it would make `help` import Flax
