"""Whole `.ms` files: recognising, reading, checking and writing them."""

import os
import shutil
import uuid
from pathlib import Path
from typing import Any

from msjax.errors import ArgumentError, FormatError, located
from msjax.schema.decode import Decoder
from msjax.schema.encode import encode
from msjax.schema.primitive import Primitive
from msjax.schema.records import DTYPES, MetaGraph, Node, SubGraph, Tensor
from msjax.schema.tables import IDENTIFIER

MAX_FILE_BYTES = 2**31 - 1
MAX_RANK = 8
MAX_TENSOR_ELEMENTS = 2**31 - 1

type Source = str | os.PathLike[str] | bytes

_RECORDS: dict[str, Any] = {
    "MetaGraph": MetaGraph,
    "SubGraph": SubGraph,
    "CNode": Node,
    "Tensor": Tensor,
    "Primitive": Primitive.decoded,
}
_HEAD_BYTES = 256


def read(source: Source) -> MetaGraph:
    """Read a file, given by its path or its bytes. Tensor data is not copied."""
    if isinstance(source, bytes | bytearray | memoryview):
        return _parse(bytes(source))
    if not isinstance(source, str | os.PathLike):
        hint = "; save it first" * hasattr(source, "save")
        raise ArgumentError(
            f"expected a file's path or its bytes, got {type(source).__name__}{hint}"
        )
    with located(os.fspath(source)), open(source, "rb") as file:
        _require_msl2(file.read(_HEAD_BYTES))
        if os.fstat(file.fileno()).st_size > MAX_FILE_BYTES:
            raise FormatError("a .ms file holds at most 2 GiB")
        return _parse(Path(source).read_bytes())


def to_bytes(graph: MetaGraph) -> bytes:
    """The bytes of a file that holds `graph`."""
    return encode("MetaGraph", graph, IDENTIFIER)


def write(graph: MetaGraph, path: str | os.PathLike[str]) -> None:
    """Write a file atomically: after a kill or on a full disk, the old file is still whole."""
    data, target = to_bytes(graph), Path(path).resolve()
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        with draft.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        draft.unlink(missing_ok=True)


def _parse(data: bytes) -> MetaGraph:
    _require_msl2(data[:_HEAD_BYTES])
    graph = Decoder(data, _RECORDS).root("MetaGraph")
    _check(graph)
    return graph


def _require_msl2(head: bytes) -> None:
    if head[4:8] == IDENTIFIER:
        return
    convert = "convert it with MindSpore Lite's `converter_lite --fmk={}`".format
    if head[4:8] == b"TFL3":
        cause = f"this is a TFLite model; {convert('TFLITE')}"
    elif head[4:8] == b"MSL1" or _is_bare_flatbuffer(head):
        cause = "it seems to be from before MSL2; convert its source again with Lite 1.2 or later"
    elif head[:1] == b"\n" and b"MindSpore" in head:
        cause = f"this is a MindIR model; {convert('MINDIR --trainModel=true')}"
    elif head[:1] == b"\x08" and head[2:3] in (b"\x12", b"\x1a", b"\x22", b"\x28", b"\x3a"):
        cause = f"this looks like an ONNX model; {convert('ONNX')}"
    elif head.startswith(b"version https://git-lfs"):
        cause = "this is a Git LFS pointer; fetch the model with `git lfs pull`"
    else:
        cause = "it lacks the MSL2 identifier" if head else "it is empty"
    raise FormatError(f"not a .ms file that msjax can read: {cause}")


def _is_bare_flatbuffer(head: bytes) -> bool:
    """Whether a root table follows, with no identifier before it."""
    root = int.from_bytes(head[:4], "little")
    vtable = root - int.from_bytes(head[root : root + 4], "little")
    return 4 <= vtable < root and not head[4:8].isalnum()


def _check(graph: MetaGraph) -> None:
    tensors, nodes = graph.tensors or (), graph.nodes or ()

    def require_indices(owner: str, kind: str, count: int, *lists: tuple[int, ...] | None) -> None:
        for indices in lists:
            if indices and max(indices) >= count:
                raise FormatError(f"{owner} refers to {kind} {max(indices)}, but there are {count}")

    require_indices("the graph", "tensor", len(tensors), graph.inputs, graph.outputs)
    for part in graph.subgraphs or ():
        require_indices(
            "a subgraph", "tensor", len(tensors), part.inputs, part.outputs, part.tensors
        )
        require_indices("a subgraph", "node", len(nodes), part.nodes)
    for node in nodes:
        require_indices(f"node {node.name!r}", "tensor", len(tensors), node.inputs, node.outputs)
    for tensor in tensors:
        _check_tensor(tensor)


def _check_tensor(tensor: Tensor) -> None:
    name, shape = tensor.name, tensor.shape
    if len(shape) > MAX_RANK:
        raise FormatError(f"tensor {name!r} has rank {len(shape)}; the limit is {MAX_RANK}")
    if min(shape, default=0) < -2 or abs(tensor.size) > MAX_TENSOR_ELEMENTS:
        raise FormatError(
            f"tensor {name!r} has dims {shape}; the limit is {MAX_TENSOR_ELEMENTS:,} elements"
        )
    if tensor.data and tensor.data_type in DTYPES and not tensor.is_quantised:
        dtype = DTYPES[tensor.data_type]
        if min(shape, default=0) < 0 or len(tensor.data) != tensor.size * dtype.itemsize:
            raise FormatError(
                f"tensor {name!r} holds {len(tensor.data):,} bytes, "
                f"which does not fit {dtype} with dims {shape}"
            )


def require_writable(path: str | os.PathLike[str]) -> None:
    """Refuse now what `write` would refuse after the work is done."""
    path = Path(path)
    if not path.parent.is_dir():
        raise ArgumentError(f"{path}: cannot write a file there, as its folder does not exist")
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        raise ArgumentError(f"{path}: cannot write a file there")
