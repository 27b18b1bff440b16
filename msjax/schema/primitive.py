"""One operator of the schema with its attributes."""

import difflib
import struct
from collections.abc import Iterable, Mapping
from typing import Any

from msjax.errors import PrimitiveError
from msjax.schema.decode import Decoder
from msjax.schema.encode import encode
from msjax.schema.tables import PRIMITIVE_CODES, SCALARS, TABLES, WRAPPERS, Field


class Primitive:
    """A primitive by the schema's names, such as `Primitive("MaxPoolGrad", pad_mode="SAME")`.

    Enums go by name. Values are stored as a file would hold them: lists become tuples, floats
    are rounded to float32, and what is left out takes its default, or None if it has none.
    `global_` stands for `global`.
    """

    __slots__ = ("attributes", "name")
    name: str
    attributes: Mapping[str, Any]

    def __init__(self, name: str, /, **attributes: Any) -> None:
        if name not in PRIMITIVE_CODES:
            raise PrimitiveError(f"unknown primitive {name!r}{suggestion(name, PRIMITIVE_CODES)}")
        self.name = name
        self.attributes = _table(name, {k.rstrip("_"): v for k, v in attributes.items()})

    @classmethod
    def decoded(cls, name: str, attributes: dict[str, Any]) -> Primitive:
        """From attributes that are already in their stored form."""
        primitive = cls.__new__(cls)
        primitive.name, primitive.attributes = name, attributes or _table(name, {})
        return primitive

    @classmethod
    def from_bytes(cls, data: bytes) -> Primitive:
        """Read a flatbuffer whose root is one `Primitive` table."""
        return Decoder(data, {"Primitive": cls.decoded}).root("Primitive")

    def to_bytes(self) -> bytes:
        """The primitive alone, as a flatbuffer."""
        return encode("Primitive", self)

    @property
    def kind(self) -> str:
        """The name, or for a `Custom` primitive its `type`."""
        return (self.attributes["type"] or self.name) if self.name == "Custom" else self.name

    def replace(self, **attributes: Any) -> Primitive:
        """A copy with some attributes changed."""
        return Primitive(self.name, **{**self.attributes, **attributes})

    def explicit(self) -> dict[str, Any]:
        """The attributes that differ from their defaults."""
        values = ((field, self.attributes[field.name]) for field in TABLES[self.name])
        return {field.name: value for field, value in values if value != field.default}

    def __getitem__(self, attribute: str) -> Any:
        return self.attributes[attribute]

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Primitive):
            return NotImplemented
        return (self.name, self.attributes) == (other.name, other.attributes)

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        shown = (f", {name}={value!r}" for name, value in self.explicit().items())
        return f"Primitive({self.name!r}{''.join(shown)})"


def suggestion(name: str, known: Iterable[str]) -> str:
    """The tail of an error message about a misspelt name."""
    close = difflib.get_close_matches(str(name), list(known), n=3)
    return f"; did you mean {' or '.join(map(repr, close))}?" if close else ""


def _table(name: str, given: Mapping[str, Any]) -> dict[str, Any]:
    fields = {field.name: field for field in TABLES[name]}
    for unknown in given.keys() - fields.keys():
        known = ", ".join(fields) or "none"
        raise PrimitiveError(f"{name} has no attribute {unknown!r}; it has {known}")
    table = {}
    for key, field in fields.items():
        value = given.get(key)
        try:
            table[key] = field.default if value is None else _stored(field, value)
        except TypeError, AttributeError, OverflowError, StopIteration, struct.error:
            expected = ", ".join(field.members.values()) or field.type + "[]" * field.is_vector
            raise PrimitiveError(f"{name}: {key}={value!r} is not {expected}") from None
    return table


def _stored(field: Field, value: Any) -> Any:
    if field.is_vector:
        return tuple(_stored(field._replace(is_vector=False), element) for element in value)
    if field.type in WRAPPERS:
        return _stored(TABLES[field.type][0], value)
    if field.type in TABLES:
        return _table(field.type, value)
    if field.type == "string":
        return str.__str__(value)
    if field.type == "bytes":
        return bytes(memoryview(value))
    if field.type == "bool" and value not in (0, 1):
        raise TypeError
    scalar = SCALARS[field.type]
    (number,) = scalar.unpack(scalar.pack(field.encoded(value)))
    return field.members.get(number, number)
