"""From a schema primitive to an op: validation, kwargs, input order, and shape inference.

Each family's module registers its primitives when it is imported.
"""

from msjax.populate import (  # noqa: F401
    activation,
    arithmetic,
    conv,
    indexing,
    linear,
    loss,
    lstm,
    norm,
    optimizer,
    pool,
    reduction,
    resize,
    shape,
)
from msjax.populate.op import Op, populate
from msjax.populate.registry import REGISTRY, Attributes, Result, register

__all__ = ["REGISTRY", "Attributes", "Op", "Result", "populate", "register"]
