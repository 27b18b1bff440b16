"""Everything that msjax refuses raises one of these."""

from collections.abc import Iterator
from contextlib import contextmanager


class MsjaxError(ValueError):
    """The base of all errors that msjax raises for bad input."""


class ArgumentError(MsjaxError):
    """An array's shape or dtype, or an option's value, does not fit the operation."""


class FormatError(MsjaxError):
    """A file is damaged, or is not what it should be."""


class PrimitiveError(MsjaxError):
    """A schema primitive has an unknown name or a bad attribute."""


class UnsupportedError(MsjaxError):
    """A file is sound, but needs something that msjax does not implement."""


class DataError(MsjaxError):
    """Samples or labels do not fit the model."""


class DivergenceError(MsjaxError):
    """Training produced a loss or a weight that is not finite."""


@contextmanager
def located(place: str) -> Iterator[None]:
    """Prefix the message of any msjax error raised in the block with `place`."""
    try:
        yield
    except MsjaxError as error:
        error.args = (f"{place}: {error}",)
        raise
