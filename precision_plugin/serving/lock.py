"""Let healthy calls run side by side, and a call that is audited or healed run alone.

[Note: worker threads]
A forward may hand its branches to other threads and wait for them. Their calls look like requests
of their own, and would wait for a lock that their caller holds. Nothing marks such a thread, so it
is known by the deadlock that it is in: it cannot have the lock, and a holder is waiting inside a
module that it is a part of. It then goes on without the lock and unchecked, as a nested call does.

While a holder waits for its workers, another request for such a part is taken for one of them.
"""

import sys
import threading
import time
import traceback
from collections.abc import Callable, Collection
from enum import Enum, auto
from types import FrameType
from typing import NamedTuple

from torch import nn

_LOOK_EVERY = 0.001
_STALLED_AFTER = 10.0
"""Seconds that a holder must stand still, if it waits in a way that its stack does not show."""


class Access(Enum):
    """Who else may be in the model."""

    SHARED = auto()
    IN_TURN = auto()
    """Any but another such call: a promoted module holds its fp32 weights while it runs."""
    ALONE = auto()


class _Holder(NamedTuple):
    access: Access
    module: nn.Module | None


class CallLock:
    """A readers-writer lock, in which a waiting writer goes first."""

    def __init__(self, parts_of: Callable[[nn.Module], Collection[nn.Module]]) -> None:
        self._parts_of = parts_of
        self._changed = threading.Condition(threading.Lock())
        self._holders: dict[int, _Holder] = {}
        """By the id of their thread."""
        self._waiting_to_be_alone = 0

    def acquire(self, access: Access, module: nn.Module | None = None) -> bool:
        """Returns False, without the lock, for a call that a holder is waiting for."""
        with self._changed:
            if not (self._is_free_for(access) or self._wait(access, module)):
                return False
            self._holders[threading.get_ident()] = _Holder(access, module)
            return True

    def release(self) -> None:
        with self._changed:
            del self._holders[threading.get_ident()]
            self._changed.notify_all()

    def _is_free_for(self, access: Access) -> bool:
        if access is Access.ALONE:
            return not self._holders
        excluding = (Access.ALONE, Access.IN_TURN) if access is Access.IN_TURN else (Access.ALONE,)
        is_excluded = any(holder.access in excluding for holder in self._holders.values())
        return not (is_excluded or self._waiting_to_be_alone)

    def _wait(self, access: Access, module: nn.Module | None) -> bool:
        standing_since: dict[tuple[FrameType, int], float] = {}
        self._waiting_to_be_alone += access is Access.ALONE
        try:
            while not self._is_free_for(access):
                if module is not None and self._is_waited_for(module, standing_since):
                    return False
                self._changed.wait(_LOOK_EVERY)
            return True
        finally:
            self._waiting_to_be_alone -= access is Access.ALONE

    def _is_waited_for(
        self, module: nn.Module, standing_since: dict[tuple[FrameType, int], float]
    ) -> bool:
        frames, now = sys._current_frames(), time.monotonic()
        before = dict(standing_since)
        standing_since.clear()
        for thread, holder in self._holders.items():
            if holder.module is None or (frame := frames.get(thread)) is None:
                continue
            place = frame, frame.f_lasti
            standing_since[place] = before.get(place, now)
            is_a_part = module is not holder.module and module in self._parts_of(holder.module)
            is_waiting = is_a_part and frame.f_globals is vars(threading)
            has_stalled = now - standing_since[place] > _STALLED_AFTER
            if (is_waiting or has_stalled) and not _is_compiling(frame):
                return True
        return False


def _is_compiling(frame: FrameType) -> bool:
    """The compiler waits for workers of its own, which call no module."""
    modules = (each.f_globals.get("__name__", "") for each, _ in traceback.walk_stack(frame))
    return any(
        name.startswith(("torch._dynamo.convert_frame", "torch._inductor")) for name in modules
    )
