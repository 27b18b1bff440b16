"""Writes records as flatbuffer tables."""

from collections.abc import Mapping
from typing import Any

import flatbuffers
import numpy as np

from msjax.errors import FormatError, PrimitiveError
from msjax.schema.tables import PRIMITIVE_CODES, SCALARS, TABLES, WRAPPERS, Field

_DATA_ALIGNMENT = 16  # Lite computes on tensor data where it lies in the file


def encode(name: str, record: Any, identifier: bytes | None = None) -> bytes:
    builder = flatbuffers.Builder(1024)
    try:
        builder.Finish(_table(builder, name, record), identifier)
    except flatbuffers.builder.BuilderSizeError:
        raise FormatError("a flatbuffer holds at most 2 GiB") from None
    return bytes(builder.Output())


def _table(builder: flatbuffers.Builder, name: str, record: Any) -> int:
    fields = TABLES[name]
    if name == "Primitive":
        if not PRIMITIVE_CODES[record.name]:
            raise PrimitiveError(f"{record.name} has no MSL2 encoding; use BiasAddGrad")
        fields = fields[0], fields[1]._replace(type=record.name)
        values = [PRIMITIVE_CODES[record.name], record.attributes]
    elif name in WRAPPERS:
        values = [record]
    elif isinstance(record, Mapping):
        values = [record.get(field.name, field.default) for field in fields]
    else:
        values = list(record)

    children = {
        slot: _child(builder, field, value)
        for slot, (field, value) in enumerate(zip(fields, values, strict=True))
        if field.default is None and value is not None
    }
    builder.StartObject(len(fields))
    for slot, (field, value) in enumerate(zip(fields, values, strict=True)):
        if slot in children:
            builder.PrependUOffsetTRelativeSlot(slot, children[slot], 0)
        elif field.default is not None:
            prepend = getattr(builder, f"Prepend{field.type.capitalize()}Slot")
            prepend(slot, field.encoded(value), field.encoded(field.default))
    return builder.EndObject()


def _child(builder: flatbuffers.Builder, field: Field, value: Any) -> int:
    if field.type == "string":
        return builder.CreateString(value, errors="surrogateescape")
    if field.type == "bytes":
        builder.Prep(_DATA_ALIGNMENT, len(value))
        return builder.CreateByteVector(bytes(value))
    if field.type in SCALARS:
        return builder.CreateNumpyVector(np.array(value, field.type))
    if not field.is_vector:
        return _table(builder, field.type, value)
    offsets = [_table(builder, field.type, element) for element in value]
    builder.StartVector(4, len(offsets), 4)
    for offset in reversed(offsets):
        builder.PrependUOffsetTRelative(offset)
    return builder.EndVector()
