"""What a file needs that msjax does not have."""

import collections
from collections.abc import Container

from msjax.schema.records import DTYPES, MetaGraph
from msjax.schema.tables import PRIMITIVE_CODES


def unsupported(file: MetaGraph, supported: Container[str]) -> list[str]:
    """Everything in the file that msjax cannot run, in words."""
    tensors = file.tensors or ()
    kinds = collections.Counter(n.primitive.kind for n in file.nodes or () if n.primitive)
    found = {f"{kind} nodes": n for kind, n in sorted(kinds.items()) if kind not in supported}
    shadows = (n for n in file.nodes or () if n.primitive and n.primitive.name != n.primitive.kind)
    found["Custom nodes named like a schema primitive"] = sum(
        n.primitive is not None and n.primitive.kind in PRIMITIVE_CODES for n in shadows
    )
    found["quantised tensors"] = sum(t.is_quantised for t in tensors)
    found["tensors stored outside the file"] = sum(bool(t.external_data) for t in tensors)
    found["constants that are not numbers"] = sum(
        bool(t.data) and t.data_type not in DTYPES for t in tensors
    )
    found["extra subgraphs (control flow)"] = max(len(file.subgraphs or ()) - 1, 0)
    found["obfuscated graph"] = int(file.obfuscate)
    return [f"{what} ({count})" for what, count in found.items() if count]
