"""Fuzz the reader and the loader with atheris, which is not a dependency.

python -m tests.schema.fuzz CORPUS_FOLDER -max_total_time=60 -timeout=1
"""

import contextlib
import sys

import atheris

with atheris.instrument_imports(include=["msjax"]):
    from msjax import MsjaxError, load


def load_or_refuse(content):
    with contextlib.suppress(MsjaxError):
        load(content)


if __name__ == "__main__":
    atheris.Setup(sys.argv, load_or_refuse)
    atheris.Fuzz()
