"""Keep signal handlers from seeing the trial state of a replay.

Python runs a handler between any two bytecodes. Under SLURM, Lightning's saves a checkpoint, and a
replay may have a trial plan in force, or a snapshot's weights.
"""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_DEFERRED = [
    getattr(signal, name)
    for name in ("SIGUSR1", "SIGUSR2", "SIGTERM", "SIGHUP", "SIGXCPU")
    if hasattr(signal, name)
]
"""What schedulers send before they end a job. Ctrl-C must still stop a replay that hangs."""


@contextmanager
def signals_deferred() -> Iterator[None]:
    """Run the handlers of any such signals after the block, and not in it."""
    if threading.current_thread() is not threading.main_thread():
        yield  # only that one may set handlers, and they do not run in this one
        return
    arrived: list[tuple[int, Any]] = []
    handlers = {number: h for number in _DEFERRED if callable(h := signal.getsignal(number))}
    for number in handlers:
        signal.signal(number, lambda which, frame: arrived.append((which, frame)))
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number, frame in arrived:
            handlers[number](number, frame)
