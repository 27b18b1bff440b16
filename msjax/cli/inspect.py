"""`msjax inspect`."""

import sys
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any

import typer

from msjax.cli.output import AsJson, say, show_json, show_table
lazy from msjax.graph.roles import network_variables
lazy from msjax.graph.steps import needed_for
lazy from msjax.schema import read
lazy from msjax.schema.summary import summarise
lazy from msjax.train import load


def inspect(
    model: Annotated[Path, typer.Argument(help="A .ms file.")],
    forward: Annotated[
        bool, typer.Option("--forward", help="Only the network, with its predictions as outputs.")
    ] = False,
    brief: Annotated[
        bool, typer.Option("--brief", help="Leave out the variables and the nodes.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Show a file's inputs, outputs, variables and nodes, and anything unsupported."""
    # Importing the registry would load JAX, so unless a plugin has, this file lists its names.
    registry = getattr(sys.modules.get("msjax.populate"), "REGISTRY", None)
    found = summarise(
        read(model), registry or files(__package__).joinpath("supported.txt").read_text().split()
    )
    if forward:
        found |= _network(model, found)
    if brief:
        del found["variables"], found["nodes"]
    if as_json:
        show_json(found)
        return
    optimizers = ", ".join(f"{kind} ({count})" for kind, count in found["optimizers"].items())
    rate = "" if found["learning_rate"] is None else f", learning rate {found['learning_rate']:.6g}"
    say(f"{model}: {found['kind']} file from {found['version']!r}")
    say(f"optimizer: {optimizers or 'none'}{rate}")
    if found["losses"]:
        say(f"loss: {', '.join(found['losses'])}")
    if found["kind"] == "training" and not forward:
        say("predictions: see --forward")
    if found["progress"]["step"]:
        say(
            "trained so far: {step:,} steps, {epoch:,} epochs, seed {seed}".format(
                **found["progress"]
            )
        )
    for title in filter(found.__contains__, ("inputs", "outputs", "variables")):
        say()
        show_table(
            (title, "dtype", "shape"), ((t["name"], t["dtype"], t["shape"]) for t in found[title])
        )
    if not brief:
        say()
        show_table(
            ("#", "name", "primitive", "inputs", "outputs", "variables", "attributes"),
            map(_node_row, enumerate(found["nodes"])),
        )
    if found["unsupported"]:
        say(f"\nunsupported: {', '.join(found['unsupported'])}", "red")


def _network(path: Path, found: dict[str, Any]) -> dict[str, Any]:
    """The part of a summary between the data and the predictions. Finding it loads JAX."""
    model = load(path)
    graph, roles = model.program.graph, model.program.roles
    nodes = {step.node for step in needed_for(graph.steps, roles.predictions)}
    names = {graph.spec(t).name for t in roles.data}.union(*network_variables(graph, roles))
    return {
        "inputs": [each for each in found["inputs"] if each["name"] in names],
        "variables": [each for each in found["variables"] if each["name"] in names],
        "nodes": [node for index, node in enumerate(found["nodes"]) if index in nodes],
        "outputs": [
            {"name": spec.name, "dtype": str(spec.dtype), "shape": list(spec.shape or ())}
            for spec in model.predictions
        ],
    }


def _node_row(numbered: tuple[int, dict[str, Any]]) -> tuple[Any, ...]:
    index, node = numbered
    attributes = " ".join(
        f"{name}={value}".replace(" ", "") for name, value in node["attributes"].items()
    )
    shapes = (
        " ".join(str(s).replace(" ", "") for s in node[side]) for side in ("inputs", "outputs")
    )
    name, variables = str(node["name"]).rpartition("/")[2], " ".join(map(str, node["variables"]))
    return index, name, node["primitive"], *shapes, variables, attributes
