"""The audit of one backward, in a loop that the user owns."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import NamedTuple

from precision_plugin.auditing.measurement import Measurement
from precision_plugin.base import error_kinds
from precision_plugin.base.ranks import Ranks
from precision_plugin.drivers.user_loop.backwards import Redo, Unchecked
from precision_plugin.drivers.user_loop.call import Call
from precision_plugin.drivers.user_loop.surrogate import SurrogateLoss
from precision_plugin.replay.replay import MicroBatch, Outcome, Replay
from precision_plugin.rollback.dropped_step import DroppedStep
from precision_plugin.training.auditor import AuditedPass, Auditor, Conclusion
from precision_plugin.training.triage import UNDIAGNOSED


class _Watched(NamedTuple):
    audit: AuditedPass
    measurement: Measurement
    batch: MicroBatch


class BackwardAudit:
    """Goes on with a call's audit in its backward, and keeps the figures until the ranks meet."""

    def __init__(self, auditor: Auditor) -> None:
        self._auditor = auditor
        self.watched: _Watched | None = None

    @contextmanager
    def watching(
        self, calls: list[Call], surrogate: SurrogateLoss | None, scale: float
    ) -> Iterator[None]:
        """One backward serves the audit of one call, the first. The others wait a step."""
        audits = {call: call.audit for call in calls if call.audit is not None}
        chosen = next(iter(audits)) if surrogate is not None and self.watched is None else None
        for call, audit in audits.items():
            call.audit = None
            if call is not chosen:
                self._auditor.postpone(audit)
        if chosen is None or surrogate is None:
            yield
            return
        with closing(audit := audits[chosen]):
            try:
                with audit.watching(scale):
                    yield
            finally:
                self.watched = _Watched(audit, audit.measurement(), surrogate.micro_batch(chosen))

    def has_suspect(self, ranks: Ranks) -> bool:
        assert self.watched is not None
        return self._auditor.needs_replays(self.watched.audit, self.watched.measurement, ranks)

    def settle(self, replay: Replay) -> Conclusion:
        assert self.watched is not None
        return self._auditor.settle(self.watched.audit, self.watched.measurement, replay, True)

    def after_error(
        self, failed: Outcome, redo: Redo, unchecked: Unchecked, is_first: bool
    ) -> Outcome | DroppedStep:
        """Return `failed`, unless it was the audit that made the backward raise.

        A backward frees its graph as it goes, so only a redo of the calls can make it again.
        """
        runtime, watched, surrogate = redo.runtime, self.watched, unchecked.surrogates[-1]
        assert failed.error is not None
        is_replayable = runtime.ranks.all(bool(watched and surrogate and surrogate.is_usable()))
        if watched is None or surrogate is None or not is_replayable:
            if error_kinds.is_out_of_memory(failed.error):
                raise failed.error
            return failed
        replay = redo.on_all_ranks()
        if replay is None and runtime.ranks.all(is_first and surrogate.covers_the_loss):
            replay = redo.of([surrogate.micro_batch(each, True) for each in surrogate.calls])
        now = runtime.isolation.capture_everything()
        try:
            if replay is not None:
                outcome = self._auditor.redo_unwatched(failed, replay, backward=True)
                return outcome if outcome is failed else replace(outcome, loss=failed.loss)
            if not self._auditor.may_have_caused(failed.error, redo.of([watched.batch]), True):
                return failed
        finally:
            now.restore()
        # It is not retried, so the next step shows whether the exception is the user's after all.
        self.watched = None
        self._auditor.note_failure(failed.error, runtime.ranks)
        return UNDIAGNOSED

    def postpone(self) -> None:
        if self.watched is not None:
            self._auditor.postpone(self.watched.audit)
