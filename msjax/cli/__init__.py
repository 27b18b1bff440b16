"""The `msjax` command: arguments in, tables out. JAX loads only in the commands that need it."""

import sys

import typer

from msjax.cli import verify
from msjax.cli.output import complain
from msjax.errors import MsjaxError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(verify.verify)


@app.callback()
def _about() -> None:
    """MindSpore Lite's training operators on JAX."""


def main() -> None:
    """Run the command. A user's mistake gives one line, and the exit status 2."""
    try:
        app(prog_name="msjax")
    except MsjaxError as error:
        complain(str(error))
        sys.exit(2)
    except OSError as error:
        complain(f"{error.filename}: {error.strerror}" if error.filename else str(error))
        sys.exit(2)
