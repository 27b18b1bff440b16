"""`msjax verify`."""

from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import Progress
lazy import jax

from msjax.cli.output import AsJson, Seed, say, show_json, show_table, verdict
from msjax.errors import ArgumentError
lazy from msjax.verify import Outcome, select, verify_model, verify_primitives


def verify(
    names: Annotated[
        list[str] | None,
        typer.Argument(
            help="Primitives to check, or parts of their names; or one .ms file to audit."
        ),
    ] = None,
    dtype: Annotated[str, typer.Option(help="float32, float64, bfloat16 or float16.")] = "float32",
    seed: Seed = 0,
    rounds: Annotated[int, typer.Option(min=1, help="Draw all cases this many times.")] = 1,
    as_json: AsJson = False,
) -> None:
    """Check hand-written gradients against float64 autodiff. Exits with 1 on a failure."""
    files = [name for name in names or () if _is_path(name)]
    if files and len(names or ()) > 1:
        raise ArgumentError("give one file to audit, or else names of primitives")
    if files and (dtype, rounds) != ("float32", 1):
        raise ArgumentError("a file is audited in float64, with no --dtype or --rounds")
    ok = (
        _audit(files[0], seed, as_json)
        if files
        else _primitives(names or [], dtype, seed, rounds, as_json)
    )
    raise typer.Exit(0 if ok else 1)


def _is_path(name: str) -> bool:
    path = Path(name)
    return bool(path.suffix) or path.name != name or path.is_file()


def _primitives(names: list[str], dtype: str, seed: int, rounds: int, as_json: bool) -> bool:
    chosen, console = select(names), Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("Checking gradients", total=len(chosen))

        def advance(outcome: Outcome) -> None:
            progress.advance(task)
            if not console.is_terminal:
                say(f"checked {outcome.primitive}", stderr=True)

        outcomes = verify_primitives(
            chosen, dtype=dtype, seed=seed, rounds=rounds, on_outcome=advance
        )

    ok, device = all(outcome.ok for outcome in outcomes), jax.devices()[0].device_kind
    if as_json:
        setting = {"ok": ok, "device": device, "dtype": dtype, "seed": seed}
        show_json(setting | {"primitives": [outcome.to_dict() for outcome in outcomes]})
        return ok
    show_table(
        ("primitive", "cases", "worst error", "verdict"),
        (
            (o.primitive, len(o.reports), f"{o.error:.1e}", verdict(o.verdict, o.ok))
            for o in outcomes
        ),
    )
    for report in (r for outcome in outcomes for r in outcome.reports if not r.ok):
        say(f"\n{report}")
    passed = sum(outcome.ok for outcome in outcomes)
    say(
        f"\n{passed} of {len(outcomes)} primitives pass in {dtype} on {device}.",
        "green" if ok else "red",
    )
    return ok


def _audit(path: str, seed: int, as_json: bool) -> bool:
    with Console(stderr=True).status("Comparing the file's gradients with autodiff"):
        audit = verify_model(path, seed=seed)
    if as_json:
        show_json(audit.to_dict())
        return audit.ok
    show_table(
        ("parameter", "weight decay", "worst error", "verdict"),
        (
            (p.name, f"{p.weight_decay:.3g}", f"{p.error:.1e}", verdict(p.verdict, p.verdict.ok))
            for p in audit.parameters
        ),
    )
    say("\n" + "\n".join(audit.summary()))
    return audit.ok
