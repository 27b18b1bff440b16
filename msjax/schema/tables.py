"""The schema as data, parsed from `msl2.txt`. It drives both the reader and the writer."""

import struct
from importlib.resources import files
from typing import Any, NamedTuple

IDENTIFIER = b"MSL2"

SCALARS = {
    name: struct.Struct("<" + code)
    for name, code in {
        "bool": "?",
        "int8": "b",
        "uint8": "B",
        "int32": "i",
        "uint32": "I",
        "int64": "q",
        "float32": "f",
        "float64": "d",
    }.items()
}

# These only wrap a vector, which flatbuffers cannot nest. They are read as plain tuples.
WRAPPERS = ("Vec", "Vec2D")


class Field(NamedTuple):
    """`type` is a scalar, "string", "bytes", "union" or a table. An enum has `members`."""

    name: str
    type: str
    is_vector: bool
    members: dict[int, str]
    default: Any

    def encoded(self, value: Any) -> Any:
        """The number behind an enum member, or any other value as it is."""
        if self.members and isinstance(value, str):
            return next(code for code, name in self.members.items() if name == value)
        return value


TABLES: dict[str, tuple[Field, ...]] = {}
PRIMITIVE_CODES: dict[str, int] = {}
_ENUMS: dict[str, tuple[str, dict[int, str]]] = {}


def _field(text: str) -> Field:
    name, _, rest = text.partition(":")
    kind, _, default = rest.replace("uint8[]", "bytes").partition("=")
    is_vector, kind = kind.endswith("[]"), kind.removesuffix("[]")
    kind, members = _ENUMS.get(kind, (kind, {}))
    if is_vector or kind not in SCALARS:
        return Field(name, kind, is_vector, members, None)
    number = (float if kind.startswith("float") else int)(default or 0)
    (value,) = SCALARS[kind].unpack(SCALARS[kind].pack(number))
    return Field(name, kind, False, members, members.get(value, value))


for _line in files(__package__).joinpath("msl2.txt").read_text().splitlines():
    match _line.split():
        case ["enum", _name, _kind, _first, *_members]:
            _ENUMS[_name] = _kind, dict(enumerate(_members, int(_first)))
        case ["table", _name, *_fields]:
            TABLES[_name] = tuple(map(_field, _fields))
        case ["primitive", _code, _name, *_fields]:
            TABLES[_name], PRIMITIVE_CODES[_name] = tuple(map(_field, _fields)), int(_code)

PRIMITIVE_NAMES = {code: name for name, code in PRIMITIVE_CODES.items() if code}
