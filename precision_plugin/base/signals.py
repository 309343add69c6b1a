"""Live with signal handlers that save a checkpoint, as Lightning's does under SLURM.

[Note: signal handlers]
Python runs a handler between any two bytecodes, and each rank is somewhere else when it does.

- A replay may have a trial plan in force, or a snapshot's weights. So handlers wait for its end.
- A handler may block until every rank is in its own. So our waits for other ranks let handlers run,
  and a rank never puts one off while another rank, which may be in its handler, is yet to come.
- Another rank may have begun a collective of ours that this one has not. So a save from a handler
  makes none, and replays nothing.
"""

import inspect
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import CodeType
from typing import Any

from precision_plugin.base.ranks import Ranks

_FROM_SCHEDULERS = [
    getattr(signal, name)
    for name in ("SIGUSR1", "SIGUSR2", "SIGTERM", "SIGHUP", "SIGXCPU")
    if hasattr(signal, name)
]
"""What they send before they end a job. Ctrl-C must still stop a replay that hangs."""

_REACHES_EVERY_RANK = 2.0
"""Seconds in which a scheduler's signal is taken to have done so."""

_displaced: list[Any] = []
"""The user's handlers, while ours stand in for them."""


@contextmanager
def signals_deferred(ranks: Ranks) -> Iterator[None]:
    """Run the handlers of such signals after the block, which all of `ranks` enter together."""
    # Only the main thread may set handlers, and they run in no other.
    is_main = threading.current_thread() is threading.main_thread()
    handlers = _handlers() if is_main and not _displaced else {}
    arrived: list[tuple[float, int, Any]] = []

    def run_handlers(waiting_since: float) -> None:
        while arrived and arrived[0][0] <= waiting_since:
            _, number, frame = arrived.pop(0)
            handlers[number](number, frame)

    _displaced.extend(handlers.values())
    for number in handlers:
        signal.signal(number, lambda which, at: arrived.append((time.monotonic(), which, at)))
    try:
        ranks.sync(meanwhile=lambda: run_handlers(time.monotonic() - _REACHES_EVERY_RANK))
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
            _displaced.pop()
        run_handlers(time.monotonic())


@contextmanager
def interrupt_deferred() -> Iterator[None]:
    """Raise a Ctrl-C after the block. A second one is raised at once, in case the block hangs."""
    handler, arrived = signal.getsignal(signal.SIGINT), list[Any]()
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return

    def put_off(_: int, frame: Any) -> None:
        arrived.append(frame)
        signal.signal(signal.SIGINT, handler)

    signal.signal(signal.SIGINT, put_off)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
    for frame in arrived:
        handler(signal.SIGINT, frame)


def in_signal_handler() -> bool:
    """Whether this code was called by the handler of a scheduler's signal."""
    codes = set(map(_code_of, [*_handlers().values(), *_displaced]))
    return any(frame.f_code in codes for frame, _ in traceback.walk_stack(sys._getframe()))


def _handlers() -> dict[int, Any]:
    found = {number: signal.getsignal(number) for number in _FROM_SCHEDULERS}
    return {number: handler for number, handler in found.items() if callable(handler)}


def _code_of(handler: Any) -> CodeType | None:
    if isinstance(handler, partial):
        return _code_of(handler.func)
    function = handler if inspect.isroutine(handler) else type(handler).__call__
    return getattr(function, "__code__", None)
