"""Keeps a Ctrl-C for later: one that would split an epoch's end, or that Python would drop.

JAX runs Python code in each garbage collection, from where no exception can get out.
"""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_lost: list[BaseException] = []


@contextmanager
def kept_interrupts() -> Iterator[None]:
    """Keep a lost interrupt for `raise_lost_interrupt`, or else for the end of the block."""
    if not _gets_signals():
        yield
        return
    previous = sys.unraisablehook

    def keep(unraisable: sys.UnraisableHookArgs) -> None:
        if isinstance(unraisable.exc_value, KeyboardInterrupt):
            _lost.append(unraisable.exc_value)
        else:
            previous(unraisable)

    sys.unraisablehook = keep
    try:
        yield
        raise_lost_interrupt()
    finally:
        sys.unraisablehook = previous
        _lost.clear()


@contextmanager
def deferred_interrupts() -> Iterator[None]:
    """Inside `kept_interrupts`: the first interrupt waits for the end of the block."""

    def defer(*_: object) -> None:
        if _lost:
            raise KeyboardInterrupt
        _lost.append(KeyboardInterrupt())

    stops = (signal.SIGINT, signal.SIGTERM) if _gets_signals() else ()
    numbers = [n for n in stops if signal.getsignal(n) is signal.default_int_handler]
    for number in numbers:
        signal.signal(number, defer)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.default_int_handler)
    raise_lost_interrupt()


def raise_lost_interrupt() -> None:
    if _lost and _gets_signals():
        raise _lost.pop()


def _gets_signals() -> bool:
    return threading.current_thread() is threading.main_thread()
