"""Terminal output. Results go to standard output; progress and errors to standard error."""

import json
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")]
Seed = Annotated[int, typer.Option(min=0, max=2**31 - 1, help="Decides all that is random.")]


def printable(value: Any) -> str:
    """Names come from files, so their control characters must not reach the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(value))


def say(message: Any = "", style: str = "", *, stderr: bool = False) -> None:
    lines = "\n".join(map(printable, str(message).split("\n")))
    Console(stderr=stderr, soft_wrap=True).print(Text(lines, style))


def complain(message: str) -> None:
    say(f"error: {printable(message)}", "red", stderr=True)


def show_table(
    headers: Sequence[str], rows: Iterable[Sequence[Any]], title: str | None = None
) -> None:
    columns = (Column(header, overflow="fold") for header in headers)
    table = Table(*columns, title=title, title_justify="left", box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else Text(printable(cell)) for cell in row))
    if (console := Console()).is_terminal:
        console.print(table)
        return
    with (wide := Console(width=10_000)).capture() as captured:
        wide.print(table)
    print(*(line.rstrip() for line in captured.get().splitlines()), sep="\n")


def show_json(value: Any) -> None:
    strict = json.loads(json.dumps(value), parse_constant=str)  # JSON has no NaN
    print(json.dumps(strict, indent=2))


def verdict(word: str, ok: bool) -> Text:
    return Text(word, "green") if ok else Text(word.upper(), "bold red")
