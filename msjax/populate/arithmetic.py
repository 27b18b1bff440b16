"""Elementwise primitives and their gradients."""

from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array

from msjax.populate._common import finish, fused
from msjax.populate.registry import register


def _binary(function: Any, a: Array, b: Array, *, activation: str | None = None) -> Array:
    return finish(function(a, b), activation)


for _name, _function in {
    "AddFusion": jnp.add,
    "SubFusion": jnp.subtract,
    "MulFusion": jnp.multiply,
}.items():
    register(_name, kwargs=fused)(partial(_binary, _function))
register("RealDiv")(partial(_binary, jnp.divide))
register("Square")(lambda x: x * x)
