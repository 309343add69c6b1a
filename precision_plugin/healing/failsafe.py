"""A failure of the guard's own is never the user's.

Each means of protection runs through `Failsafe.attempt`. If it raises, its caller goes on as stock
would. The first failure of each means is an incident, and one that keeps failing is given up.
"""

import traceback
from collections import Counter
from collections.abc import Callable
from enum import Enum
from functools import partial
from typing import TypeVar

from precision_plugin.base import error_kinds
from precision_plugin.base.ranks import Ranks
from precision_plugin.base.signals import signals_deferred
from precision_plugin.reporting.incidents import IncidentLog, logger
from precision_plugin.reporting.messages import headline

T = TypeVar("T")

_FAILURES_IN_A_ROW = 3


class Means(Enum):
    """What can fail by itself. The values are its name, and what goes undone without it."""

    AUDIT = "audit", "a fault that stays finite may be missed"
    REPLAY = "replay", "a non-finite step is dropped with no diagnosis"
    SNAPSHOT = "snapshot", "there is no newer state for a rollback or for checkpoint_dir"
    FILES = "record of checkpoints", "a rollback or a rotation may not know of the newest"
    STATE_CHECK = "check of the weights", "non-finite weights may go unnoticed"
    DIVERGENCE_CHECK = "check for divergence", "a run that diverges is not rolled back"


class Failsafe:
    """Counts the failures of each means. Ranks that work together count the same."""

    def __init__(self, log: IncidentLog, ranks: Ranks, step: Callable[[], int]) -> None:
        self._log, self._ranks, self._step = log, ranks, step
        self._reported: set[Means] = set()
        self._given_up: set[Means] = set()
        self._in_a_row: Counter[Means] = Counter()

    def has_given_up(self, means: Means) -> bool:
        return bool(self._given_up) and means in self._given_up

    def attempt(
        self, means: Means, work: Callable[[], T], ranks: Ranks | None = None, routine: bool = False
    ) -> T | None:
        """Return the result of `work`, or None on all `ranks` if it failed on any.

        `routine` work is part of a healthy step, and costs no collective of ours. Unless it
        makes one itself, it must compute the same on every rank.
        """
        if self._given_up and means in self._given_up:
            return None
        ranks = ranks or self._ranks
        if routine:
            return self._attempt(means, work, ranks, must_meet=False)
        with signals_deferred(ranks):
            return self._attempt(means, work, ranks, must_meet=True)

    def _attempt(
        self, means: Means, work: Callable[[], T], ranks: Ranks, must_meet: bool
    ) -> T | None:
        try:
            if ranks.size == 1:
                result = work()
            else:
                joint = partial(_then_meet, work, ranks, must_meet)
                result = ranks.raising_together(joint, error_kinds.is_survivable)
        except Exception as error:
            if not error_kinds.is_survivable(error):
                raise
            self.note_failure(means, error, ranks)
            return None
        if self._in_a_row:
            self.note_success(means, ranks)
        return result

    def note_success(self, means: Means, ranks: Ranks | None = None) -> None:
        if ranks is None or ranks.size == self._ranks.size:
            self._in_a_row.pop(means, None)

    def note_failure(self, means: Means, why: Exception | str, ranks: Ranks | None = None) -> None:
        """`ranks` are those that know of it. If some do not, it cannot lead to giving up."""
        step, (name, loss) = self._step(), means.value
        if isinstance(why, Exception):
            details = "".join(traceback.format_exception(why))
            logger.debug("step %d: the %s failed.\n%s", step, name, details, extra={"own": True})
            traceback.clear_frames(why.__traceback__)  # they hold activations
        own = ranks is not None and ranks.size < self._ranks.size
        if means not in self._reported:
            self._reported.add(means)
            self._log.record(step, "failure", _failed(name, why, loss), own=own)
        if own:
            return
        self._in_a_row[means] += 1
        if self._in_a_row[means] == _FAILURES_IN_A_ROW:
            self._given_up.add(means)
            self._log.note_given_up(step, _given_up(name, _FAILURES_IN_A_ROW, loss))


def _then_meet(work: Callable[[], T], ranks: Ranks, must_meet: bool) -> T:
    """A rank that has raised waits at the others' next collective, so there must be one."""
    meetings = ranks.meetings
    result = work()
    if must_meet or ranks.meetings != meetings:
        ranks.sync()
    return result


class GuardFailure(Exception):
    """A failure that its raiser can explain better than the exception that caused it."""


def _failed(means: str, why: Exception | str, loss: str) -> str:
    """`loss` says what goes undone without the `means`."""
    cause = why if isinstance(why, str | GuardFailure) else headline(why)
    return (
        f"the guard's {means} failed: {cause}\n"
        f"  The run goes on as it would without it, so {loss}.\n"
        "  The precision_plugin logger has any traceback at DEBUG."
    )


def _given_up(means: str, times: int, loss: str) -> str:
    return f"The {means} failed {times} times in a row and was given up, so {loss}."
