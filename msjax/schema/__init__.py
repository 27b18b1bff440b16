"""`.ms` bytes to plain records and back. Nothing here needs JAX."""

from msjax.schema.file import read, to_bytes, write
from msjax.schema.primitive import Primitive
from msjax.schema.records import MetaGraph, Node, SubGraph, Tensor, TensorSpec

__all__ = [
    "MetaGraph",
    "Node",
    "Primitive",
    "SubGraph",
    "Tensor",
    "TensorSpec",
    "read",
    "to_bytes",
    "write",
]
