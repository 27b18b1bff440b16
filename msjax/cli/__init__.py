"""The `msjax` command: arguments in, tables out. JAX loads only in the commands that need it."""

import importlib
import importlib.metadata
import sys
from typing import Annotated

import typer

from msjax.cli import inspect, models, verify
from msjax.cli.output import complain, say
from msjax.errors import MsjaxError

_BATCH_SIZE = "a file has its batch size built in; for training, --virtual-batch joins batches"

app = typer.Typer(
    help="MindSpore Lite's training operators on JAX.",
    add_completion=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    pretty_exceptions_enable=False,
)


def _show_version(is_wanted: bool) -> None:
    if is_wanted:
        say(", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("msjax", "jax")))
        raise typer.Exit


@app.callback()
def _options(
    plugin: Annotated[
        list[str] | None, typer.Option(help="A module to import first, which registers primitives.")
    ] = None,
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the versions and exit.")
    ] = False,
) -> None:
    for name in plugin or ():
        try:
            importlib.import_module(name)
        except ModuleNotFoundError as error:
            raise typer.BadParameter(str(error), param_hint="--plugin") from None


app.command()(verify.verify)
app.command()(inspect.inspect)
app.command()(models.train)
app.command("eval")(models.evaluate)
app.command()(models.run)
app.command()(models.export)


def main() -> None:
    """Run the command. A user's mistake gives one line, and the exit status 2."""
    try:
        sys.exit(app(sys.argv[1:] or ["--help"], prog_name="msjax", standalone_mode=False))
    except MsjaxError as error:
        complain(str(error))
    except OSError as error:
        complain(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except typer.TyperException as error:
        is_batch_size = getattr(error, "option_name", None) == "--batch-size"
        complain(_BATCH_SIZE if is_batch_size else error.format_message())
    sys.exit(2)
