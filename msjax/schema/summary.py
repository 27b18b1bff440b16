"""What a file says of itself, as plain data."""

import collections
import re
from collections.abc import Container, Mapping
from typing import Any

from msjax.schema.progress import Progress
from msjax.schema.records import DTYPES, MetaGraph
from msjax.schema.support import unsupported

# Each optimizer, and which of its inputs is the learning rate.
_OPTIMIZERS = {"ApplyMomentum": 2, "SGD": 2, "Adam": 5, "AdamWeightDecay": 3}


def summarise(file: MetaGraph, supported: Container[str]) -> dict[str, Any]:
    """Shapes are the stored ones, which the converter may have left out or stale."""
    tensors = file.tensors or ()
    nodes = [(node, node.primitive) for node in file.nodes or () if node.primitive]
    kinds = collections.Counter(primitive.name for _, primitive in nodes)
    # AdamWeightDecay's rate reaches it through a Reshape.
    sources = {
        n.outputs[0]: n.inputs[0]
        for n, p in nodes
        if p.name == "Reshape" and n.inputs and n.outputs
    }
    rates = [
        tensors[sources.get(i, i)]
        for n, p in nodes
        if p.name in _OPTIMIZERS
        for i in (n.inputs or ())[_OPTIMIZERS[p.name] :][:1]
    ]
    losses = [kind for kind in kinds if re.search("(Entropy|Logits|Loss)$", kind)] or [
        *re.findall(r"-(\w+Loss)/", node.name or "") for node, _ in nodes
    ]
    trains = bool(kinds.keys() & {*_OPTIMIZERS, "Assign", "AssignAdd"})

    def describe(index: int) -> dict[str, Any]:
        tensor = tensors[index]
        dtype = DTYPES.get(tensor.data_type, f"type {tensor.data_type}")
        return {"name": tensor.name, "dtype": str(dtype), "shape": list(tensor.shape)}

    weights = [i for i, t in enumerate(tensors) if not t.is_quantised and t.is_weight]
    is_weight = set(weights)
    known_rate = (
        rates and rates[0].data and rates[0].data_type in DTYPES and not rates[0].is_quantised
    )
    return {
        "version": file.version,
        "kind": "training" if trains else "inference",
        "inputs": list(map(describe, file.inputs or ())),
        "outputs": list(map(describe, file.outputs or ())),
        "variables": list(map(describe, weights)),
        "optimizers": {kind: count for kind, count in kinds.items() if kind in _OPTIMIZERS},
        "losses": list(dict.fromkeys(losses)),
        "learning_rate": float(rates[0].array().flat[0]) if known_rate else None,
        "progress": Progress.of(file)._asdict(),
        "nodes": [
            {
                "name": node.name,
                "primitive": primitive.name,
                "variables": [tensors[i].name for i in node.inputs or () if i in is_weight],
                "attributes": _plain(primitive.explicit()),
                "inputs": [list(tensors[i].shape) for i in node.inputs or ()],
                "outputs": [list(tensors[i].shape) for i in node.outputs or ()],
            }
            for node, primitive in nodes
        ],
        "unsupported": unsupported(file, supported),
    }


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _plain(each) for name, each in value.items()}
    if isinstance(value, tuple):
        return list(map(_plain, value))
    if isinstance(value, float):  # float32 has about seven digits
        return float(f"{value:.7g}")
    return f"{len(value)} bytes" if isinstance(value, bytes | memoryview) else value
