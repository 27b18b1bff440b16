"""Reads flatbuffer tables with every offset checked, which the `flatbuffers` runtime omits."""

import struct
from collections.abc import Callable, Mapping
from typing import Any

from msjax.errors import FormatError, UnsupportedError
from msjax.schema.tables import PRIMITIVE_NAMES, SCALARS, TABLES, WRAPPERS, Field

_OFFSET, _VTABLE_OFFSET, _SLOT = struct.Struct("<I"), struct.Struct("<i"), struct.Struct("<H")

MAX_TABLES = 500_000
MAX_ELEMENTS = 4_000_000


class Decoder:
    """`records` builds the tables that it names from their fields; the others become dicts."""

    def __init__(self, data: bytes, records: Mapping[str, Callable[..., Any]]) -> None:
        self._data, self._records = memoryview(data), records
        self._layouts: dict[tuple[str, int], list[tuple[int, Field, int]]] = {}
        # Offsets may share a target, so a small file could otherwise unfold into a huge one.
        self._bytes_left, self._tables, self._elements = 2 * len(data), 0, 0

    def root(self, name: str) -> Any:
        try:
            return self._table(name, self._follow(0))
        except struct.error:
            raise self._damaged("an offset points past the end") from None

    def _damaged(self, cause: str) -> FormatError:
        return FormatError(f"truncated or corrupt after {len(self._data):,} bytes: {cause}")

    def _follow(self, position: int) -> int:
        return position + _OFFSET.unpack_from(self._data, position)[0]

    def _spend(self, size: int, tables: int = 0, elements: int = 0) -> None:
        self._bytes_left -= size
        self._tables += tables
        self._elements += elements
        if self._bytes_left < 0:
            raise self._damaged("its parts overlap")
        if self._tables > MAX_TABLES or self._elements > MAX_ELEMENTS:
            raise FormatError(
                f"over the limit of {MAX_TABLES:,} tables or {MAX_ELEMENTS:,} list entries"
            )

    def _layout(self, name: str, vtable: int) -> list[tuple[int, Field, int]]:
        """The slot, field and offset of each field that is present."""
        size = _SLOT.unpack_from(self._data, vtable)[0] if vtable >= 0 else 0
        if size < 4 or size % 2:
            raise self._damaged(f"a {name} table has a broken layout")
        offsets = struct.unpack_from(f"<{size // 2 - 2}H", self._data, vtable + 4)
        self._spend(0, elements=len(offsets))
        fields = TABLES[name]
        if any(offsets[len(fields) :]):
            raise UnsupportedError(f"a {name} table has unknown fields: it is corrupt or too new")
        present = enumerate(zip(fields, offsets, strict=False))
        return [(slot, field, offset) for slot, (field, offset) in present if offset]

    def _table(self, name: str, position: int) -> Any:
        key = name, position - _VTABLE_OFFSET.unpack_from(self._data, position)[0]
        if key not in self._layouts:
            self._layouts[key] = self._layout(*key)
        values = [field.default for field in TABLES[name]]
        for slot, field, offset in self._layouts[key]:
            if field.type == "union":
                values[slot] = self._table(
                    _primitive_name(values[0]), self._follow(position + offset)
                )
            else:
                values[slot] = self._value(field, position + offset)
        if name in WRAPPERS:
            return values[0] or ()
        if name == "Primitive":
            return self._records[name](_primitive_name(values[0]), values[1] or {})
        if name in self._records:
            return self._records[name](*values)
        return {field.name: value for field, value in zip(TABLES[name], values, strict=True)}

    def _value(self, field: Field, position: int) -> Any:
        scalar = SCALARS.get(field.type)
        if scalar and not field.is_vector:
            (value,) = scalar.unpack_from(self._data, position)
            return field.members.get(value, value)
        position = self._follow(position)
        if field.type in TABLES and not field.is_vector:
            return self._table(field.type, position)

        (length,) = _OFFSET.unpack_from(self._data, position)
        start = position + 4
        stop = start + length * (scalar.size if scalar else 4 if field.is_vector else 1)
        if stop > len(self._data):
            raise self._damaged(f"{field.name} claims {length:,} entries")
        if scalar:
            self._spend(stop - start, elements=length)
            return struct.unpack_from(f"<{length}{scalar.format[1]}", self._data, start)
        if field.is_vector:
            self._spend(2 * (stop - start), tables=length)
            targets = [self._follow(at) for at in range(start, stop, 4)]
            if len(set(targets)) < length:
                raise self._damaged(f"{field.name} lists a table twice")
            return tuple(self._table(field.type, target) for target in targets)
        self._spend(length)
        content = self._data[start:stop]
        return content if field.type == "bytes" else str(content, "utf-8", "surrogateescape")


def _primitive_name(code: int) -> str:
    if code not in PRIMITIVE_NAMES:
        raise UnsupportedError(f"primitive type {code} is unknown: it is corrupt or too new")
    return PRIMITIVE_NAMES[code]
