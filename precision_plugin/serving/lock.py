"""Let healthy calls run side by side, and a repair run alone."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class SharedLock:
    """A readers-writer lock in which a waiting writer goes first. `with lock:` shares it."""

    def __init__(self) -> None:
        self._turnstile = threading.Lock()
        """Held by whoever has the lock alone, or is waiting to."""
        self._changed = threading.Condition(threading.Lock())
        self._sharers = 0

    def __enter__(self) -> None:
        with self._turnstile, self._changed:
            self._sharers += 1

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._sharers -= 1
            self._changed.notify()

    @contextmanager
    def alone(self) -> Iterator[None]:
        with self._turnstile:
            with self._changed:
                self._changed.wait_for(lambda: not self._sharers)
            yield
