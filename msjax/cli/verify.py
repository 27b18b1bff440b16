"""`msjax verify`."""

from typing import Annotated

import typer
from rich.console import Console
from rich.progress import Progress

from msjax.cli.output import say, show_json, show_table, verdict


def verify(
    names: Annotated[
        list[str] | None, typer.Argument(help="Primitives to check, or parts of their names.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False,
) -> None:
    """Check every hand-written gradient against float64 autodiff. Exits with 1 on a failure."""
    import jax

    from msjax.verify import Outcome, select, verify_primitives

    chosen, console = select(names or ()), Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("Checking gradients", total=len(chosen))

        def advance(outcome: Outcome) -> None:
            progress.advance(task)
            if not console.is_terminal:
                say(f"checked {outcome.primitive}", stderr=True)

        outcomes = verify_primitives(chosen, on_outcome=advance)

    ok, device = all(outcome.ok for outcome in outcomes), jax.devices()[0].device_kind
    if as_json:
        show_json({"ok": ok, "device": device, "primitives": [o.to_dict() for o in outcomes]})
    else:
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
        say(f"\n{passed} of {len(outcomes)} primitives pass on {device}.", "green" if ok else "red")
    raise typer.Exit(0 if ok else 1)
