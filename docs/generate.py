"""Write the files that follow from the code: python docs/generate.py"""

import importlib
import inspect
import re
from enum import Enum
from functools import cached_property
from pathlib import Path

import msjax
from msjax.populate import REGISTRY
from msjax.schema.tables import TABLES
from msjax.verify import CASES

ROOT = Path(__file__).parent.parent
OPERATORS = """# Operators

The schema primitives that msjax runs. `python docs/generate.py` writes this page.

Inputs are in schema order, and those in brackets are optional. *Updates* are the inputs that Lite
writes in place, which `op.updates(...)` returns. *Verified* ones have cases in `msjax verify`.
Shapes are those of the op of the same name in the [API](api.md). `ActivationGrad` takes `(y, dy)`
for sigmoid and tanh, `(dy, y)` for ReLU and ELU, and otherwise `(dy, x)`.

| primitive | inputs | attributes | updates | verified |
| --- | --- | --- | --- | --- |
"""
API = """# API

Every public name, from its docstring. `python docs/generate.py` writes this page.
"""
PACKAGES = "train", "check", "verify", "nnx", "optim", "ops", "graph", "populate", "schema"
MODULES = ["msjax", *(f"msjax.{name}" for name in PACKAGES)]


def row(name):
    entry = REGISTRY[name]
    attributes = ", ".join(field.name for field in TABLES[name] if field.name not in entry.ignores)
    updates = ", ".join(entry.inputs[position].name for position in entry.writes)
    return (
        f"| {name} | {entry.describe_inputs()} | {attributes} "
        f"| {updates} | {'yes' * (name in CASES)} |\n"
    )


def public(module):
    """The module's classes and functions, except those that it takes over from elsewhere."""
    found = {name: getattr(module, name) for name in module.__all__}
    return {
        name: value
        for name, value in found.items()
        if callable(value)
        and value.__module__.startswith("msjax")
        and (module is msjax or value is not getattr(msjax, name, None))
    }


def call(name, function):
    """The signature without types, whose spelling differs between versions of Python and JAX."""
    parameters = [
        parameter.replace(annotation=parameter.empty, default=shown(parameter.default))
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name not in ("self", "_cls")
    ]
    return f"{name}{inspect.Signature(parameters)}".replace("Ellipsis", "...")


def shown(default):
    is_plain = isinstance(default, str | int | float | tuple | None)
    return default if is_plain or default is inspect.Parameter.empty else ...


def entry(heading, value):
    text = inspect.cleandoc(value.__doc__)
    prose, _, fields = text.partition("\nArgs:\n")
    items = re.findall(r"^    (\w+): (.*(?:\n {8}.*)*)", fields, re.MULTILINE)
    bullets = "".join(f"\n- `{name}`: {' '.join(meaning.split())}" for name, meaning in items)
    return f"{heading}\n\n{prose}{bullets}\n"


def entries(name, value):
    if not inspect.isclass(value):
        return [entry(f"### `{call(name, value)}`", value)]
    constructor = value.__new__ if issubclass(value, tuple) else value.__init__
    heading = name if issubclass(value, Enum | Exception) else call(name, constructor)
    found = [entry(f"### `{heading}`", value)]
    for member, method in vars(value).items():
        if member.startswith("_") and not (member == "__call__" and method.__doc__):
            continue
        if inspect.isfunction(method) and method.__module__.startswith("flax"):
            continue  # `nnx.tabulate` copies inherited methods into the class
        if inspect.isfunction(method) or isinstance(method, classmethod):
            found.append(entry(f"**`{call(f'{name}.{member}', getattr(value, member))}`**", method))
        elif isinstance(method, property | cached_property):
            found.append(entry(f"**`{name}.{member}`**", method))
    return found


def api():
    parts = [API]
    for path in MODULES:
        module = importlib.import_module(path)
        parts.append(f"## `{path}`\n")
        parts += [*entries(*item) for item in public(module).items()]
    return "\n".join(parts)


def contents():
    """Each file's text, but for the API page, which needs Flax."""
    names = sorted(REGISTRY)
    return {
        ROOT / "docs" / "operators.md": OPERATORS + "".join(map(row, names)),
        Path(msjax.__file__).parent / "cli" / "supported.txt": "\n".join(names) + "\n",
    }


if __name__ == "__main__":
    for path, text in (contents() | {ROOT / "docs" / "api.md": api()}).items():
        path.write_text(text)
