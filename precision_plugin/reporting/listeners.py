"""The functions that the user has given to `on_incident`.

[Note: listeners]
An incident is recorded in the middle of things: in a diagnosis, before its step has ended, or on
one rank alone. No code of the user's can run there, so it waits in a queue. Each entry point
empties that once a step is over, where whatever a listener raises leaves the state whole.

With several ranks, a listener may be on some of them only, and one that raises must stop them all.
So they empty their queues together, whenever they know that any may have something in it.
"""

import atexit
import inspect
import pickle
import threading
import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from precision_plugin.base.ranks import ALONE, Ranks
from precision_plugin.errors import PrecisionError, SettingsError
from precision_plugin.reporting.messages import headline

T = TypeVar("T")


class Listeners(Generic[T]):
    """Tells each function of each incident, once and in order."""

    def __init__(self) -> None:
        self.functions: list[Callable[[T], object]] = []
        self.waiting: list[tuple[Callable[[T], object], T]] = []
        self._telling = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        """A log goes from one process to another without them: few functions can be pickled."""
        return type(self), ()

    def add(self, function: Callable[[T], object], missed: list[T]) -> None:
        check_listener(function)
        if not self.functions:  # a plain loop is seldom closed
            atexit.register(_tell_at_exit, weakref.ref(self))
        if function not in self.functions:
            self.functions.append(function)
            self.waiting += [(function, incident) for incident in missed]

    def note(self, incident: T) -> None:
        self.waiting += [(function, incident) for function in self.functions]

    def tell(self, ranks: Ranks = ALONE) -> None:
        """Call on all of `ranks`. If a listener raises on any, they all do."""
        error = self._call_each()
        if not ranks.all(error is None):
            shared = ranks.first(None if error is None else _for_other_ranks(error, ranks.rank))
            error = error or shared
        if error is not None:
            raise error

    def _call_each(self) -> BaseException | None:
        """One that raises keeps no other from hearing. Any incident that they cause waits."""
        if not self._telling.acquire(blocking=False):
            return None
        first: BaseException | None = None
        try:
            for _ in range(len(self.waiting)):
                function, incident = self.waiting.pop(0)
                try:
                    function(incident)
                except (Exception, SystemExit) as error:
                    first = first or error
        finally:
            self._telling.release()
        return first


def check_listener(function: object) -> None:
    if not callable(function):
        raise SettingsError(f"on_incident takes a function of one incident, not {function!r}.")
    if inspect.iscoroutinefunction(function):
        raise SettingsError("on_incident awaits nothing. Give it a function that is not async.")


def _for_other_ranks(error: BaseException, rank: int) -> BaseException:
    try:
        copy: BaseException = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = PrecisionError(headline(error))
    copy.add_note(f"It was raised on rank {rank}, by a function that was given to on_incident.")
    return copy


def _tell_at_exit(link: "weakref.ref[Listeners[Any]]") -> None:
    if (listeners := link()) is not None:
        listeners.tell()
