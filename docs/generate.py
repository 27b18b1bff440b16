"""Write the files that follow from the registry of primitives: python docs/generate.py"""

from pathlib import Path

from msjax.populate import REGISTRY
from msjax.schema.tables import TABLES
from msjax.verify import CASES

ROOT = Path(__file__).parent.parent
HEAD = """# Operators

The schema primitives that msjax runs. `python docs/generate.py` writes this page.

Inputs are in schema order, and those in brackets are optional. *Updates* are the inputs that Lite
writes in place, which `op.updates(...)` returns. *Verified* ones have cases in `msjax verify`.

| primitive | inputs | attributes | updates | verified |
| --- | --- | --- | --- | --- |
"""


def row(name):
    entry = REGISTRY[name]
    attributes = ", ".join(field.name for field in TABLES[name] if field.name not in entry.ignores)
    updates = ", ".join(entry.inputs[position].name for position in entry.writes)
    return (
        f"| {name} | {entry.describe_inputs()} | {attributes} "
        f"| {updates} | {'yes' * (name in CASES)} |\n"
    )


def contents():
    names = sorted(REGISTRY)
    return {
        ROOT / "docs" / "operators.md": HEAD + "".join(map(row, names)),
        ROOT / "msjax" / "cli" / "supported.txt": "\n".join(names) + "\n",
    }


if __name__ == "__main__":
    for path, text in contents().items():
        path.write_text(text)
