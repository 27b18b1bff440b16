"""The content of a `.ms` file as plain records, with their fields in the schema's slot order.

A list or a string that the file leaves out is None.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from msjax.errors import ArgumentError, UnsupportedError
from msjax.schema.primitive import Primitive

DTYPES = {
    code: np.dtype(name)
    for code, name in {
        30: "bool",
        32: "int8",
        33: "int16",
        34: "int32",
        35: "int64",
        37: "uint8",
        38: "uint16",
        39: "uint32",
        40: "uint64",
        42: "float16",
        43: "float32",
        44: "float64",
    }.items()
}
_FLOAT_CODES = (42, 43, 44)
_ANONYMOUS = re.compile(r"(^|/)data-\d+$")
_DTYPE_CODES = {dtype: code for code, dtype in DTYPES.items()}


def dtype_of(code: int) -> np.dtype:
    """The dtype that the schema means by `code`."""
    if code not in DTYPES:
        raise UnsupportedError(f"data type {code} is not a number type")
    return DTYPES[code]


def code_of(dtype: Any) -> int:
    """The schema's code for `dtype`."""
    if np.dtype(dtype) not in _DTYPE_CODES:
        raise UnsupportedError(f"a .ms file cannot hold {np.dtype(dtype)}")
    return _DTYPE_CODES[np.dtype(dtype)]


@dataclass(frozen=True, init=False)
class TensorSpec:
    """A shape and a dtype. -1 is an unknown size, and a shape of None an unknown rank.

    `value` is for inputs whose content decides a shape.
    """

    shape: tuple[int, ...] | None
    dtype: np.dtype
    value: np.ndarray | None = field(compare=False, repr=False)
    name: str | None
    format: str | None = field(repr=False)

    def __init__(
        self,
        shape: Sequence[int] | None,
        dtype: Any = "float32",
        value: Any = None,
        name: str | None = None,
        format: str | None = None,
    ) -> None:
        if shape is not None and any(size < -1 for size in shape):
            raise ArgumentError(f"a size must be -1 or more, got shape {tuple(shape)}")
        vars(self).update(
            shape=None if shape is None else tuple(map(int, shape)),
            dtype=np.dtype(dtype),
            value=None if value is None else np.asarray(value, dtype),
            name=name,
            format=format,
        )

    def may_equal(self, other: TensorSpec) -> bool:
        """Whether the two shapes agree wherever both are known."""
        return other.shape is None or self.admits(other.shape)

    def admits(self, shape: Sequence[int]) -> bool:
        """Whether the tensor may have this shape."""
        if self.shape is None:
            return True
        pairs = zip(self.shape, shape, strict=False)
        return len(self.shape) == len(shape) and all(a == b or -1 in (a, b) for a, b in pairs)


class Tensor(NamedTuple):
    """One tensor: a constant if it has `data`, whose dtype is the code `data_type`."""

    node_type: int = 0
    data_type: int = 0
    dims: tuple[int, ...] | None = None
    format: str = "NCHW"
    ref_count: int = 0
    offset: int = 0
    data: bytes | memoryview | None = None
    quant_params: tuple[dict[str, Any], ...] | None = None
    quant_clusters: tuple[float, ...] | None = None
    name: str | None = None
    enable_huffman_code: bool = False
    weight_quant_compress_type: str = "NONE"
    external_data: tuple[dict[str, Any], ...] | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """`dims`, or `()` where the file has none."""
        return self.dims or ()

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def is_quantised(self) -> bool:
        """Whether `data` holds codes for the values and not the values."""
        scaled = self.data_type not in _FLOAT_CODES and any(
            parameters["inited"] for parameters in self.quant_params or ()
        )
        packed = self.enable_huffman_code or self.weight_quant_compress_type != "NONE"
        return scaled or packed or bool(self.quant_clusters)

    @property
    def is_anonymous(self) -> bool:
        """Whether the converter made up its name, as it does for literals."""
        return bool(_ANONYMOUS.search(self.name or ""))

    @property
    def is_weight(self) -> bool:
        """Whether it is a floating-point constant, and more than a repeated literal."""
        if not self.data or self.data_type not in _FLOAT_CODES:
            return False
        return not (self.is_anonymous and self.array().min() == self.array().max())

    def array(self) -> np.ndarray:
        """A constant's value, as a read-only view of its data."""
        return np.frombuffer(self.data or b"", dtype_of(self.data_type)).reshape(self.shape)

    def with_array(self, array: Any) -> Tensor:
        """This tensor as a constant with the given value."""
        array = np.asarray(array)
        return self._replace(data_type=code_of(array.dtype), dims=array.shape, data=array.tobytes())


class Node(NamedTuple):
    """A primitive, with the indices of the tensors that it reads and makes."""

    name: str | None = None
    node_type: int = 0
    primitive: Primitive | None = None
    inputs: tuple[int, ...] | None = None
    outputs: tuple[int, ...] | None = None
    quant_type: str = "QUANT_NONE"
    device_type: int = -1


class SubGraph(NamedTuple):
    """Indices into the file's nodes and tensors. A file without control flow has one."""

    name: str | None = None
    inputs: tuple[int, ...] | None = None
    outputs: tuple[int, ...] | None = None
    nodes: tuple[int, ...] | None = None
    tensors: tuple[int, ...] | None = None


class MetaGraph(NamedTuple):
    """A whole file. `inputs` and `outputs` are indices into `tensors`."""

    name: str | None = None
    version: str | None = None
    framework: int = 0
    inputs: tuple[int, ...] | None = None
    outputs: tuple[int, ...] | None = None
    mempool_size: int = 0
    nodes: tuple[Node, ...] | None = None
    tensors: tuple[Tensor, ...] | None = None
    subgraphs: tuple[SubGraph, ...] | None = None
    obfuscate: bool = False
    obfuscation_data: bytes | memoryview | None = None
