"""The audit of one backward, in a loop that the user owns."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import NamedTuple

from precision_plugin.auditing.measurement import Measurement
from precision_plugin.base import error_kinds
from precision_plugin.drivers.user_loop.backwards import Redo
from precision_plugin.drivers.user_loop.calls import LoopCall
from precision_plugin.drivers.user_loop.surrogate import SurrogateLoss
from precision_plugin.healing.auditor import AuditedPass, Auditor, Conclusion
from precision_plugin.replay.first_run import FirstRun
from precision_plugin.replay.outcome import Outcome
from precision_plugin.replay.replay import MicroBatch
from precision_plugin.training.step_healer import Verdict
from precision_plugin.training.triage import UNDIAGNOSED


class _Watched(NamedTuple):
    audit: AuditedPass
    measurement: Measurement
    batch: MicroBatch


class BackwardAudit:
    """Goes on with a call's audit in its backward, and keeps the figures until the ranks meet."""

    def __init__(self, auditor: Auditor, redo: Redo) -> None:
        self._auditor, self._redo, self._ranks = auditor, redo, redo.state.ranks
        self._watched: _Watched | None = None

    @property
    def has_watched(self) -> bool:
        return self._watched is not None

    @contextmanager
    def watching(
        self, calls: list[LoopCall], surrogate: SurrogateLoss | None, scale: float
    ) -> Iterator[None]:
        """One backward serves the audit of one call, the first. The others wait a step."""
        audits = {call: call.audit for call in calls if call.audit is not None}
        chosen = next(iter(audits)) if surrogate is not None and self._watched is None else None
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
                self._watched = _Watched(audit, audit.measurement(), surrogate.micro_batch(chosen))

    def conclude(self) -> Outcome | None:
        """Test any suspects. If the gradients were then made again, return that outcome."""
        assert self._watched is not None
        auditor, (audit, measurement, batch) = self._auditor, self._watched
        if not auditor.needs_replays(audit, measurement, self._ranks):
            return None
        redo, survive = self._redo.on_all_ranks(), self._redo.state.gradients_survive_replays
        if redo is None and not survive:
            self.postpone()
            return None
        conclusion = auditor.examine(audit.schedule, measurement, self._redo.of([batch]), True)
        lost = conclusion is Conclusion.REPLAYED and not survive
        if redo is None or not (lost or conclusion is Conclusion.HEALED):
            return None
        first_run = FirstRun(self._redo.isolation)
        try:
            return auditor.redo(redo, backward=True)
        finally:
            first_run.restore()

    def after_error(
        self, failed: Outcome, surrogate: SurrogateLoss | None, is_first: bool
    ) -> Verdict:
        """Return `failed`, unless it was the audit that made the backward raise.

        A backward frees its graph as it goes, so only a redo of the calls can make it again.
        """
        redo, ranks, watched = self._redo, self._ranks, self._watched
        assert failed.error is not None
        is_replayable = ranks.all(bool(watched and surrogate and surrogate.is_usable()))
        if watched is None or surrogate is None or not is_replayable:
            if error_kinds.is_out_of_memory(failed.error):
                raise failed.error
            return failed
        replay = redo.on_all_ranks()
        if replay is None and ranks.all(is_first and surrogate.covers_the_loss):
            replay = redo.of([surrogate.micro_batch(each, True) for each in surrogate.calls])
        first_run = FirstRun(redo.isolation)
        try:
            if replay is not None:
                outcome = self._auditor.redo_unwatched(failed, replay, backward=True)
                return outcome if outcome is failed else replace(outcome, loss=failed.loss)
            if not self._auditor.may_have_caused(failed.error, redo.of([watched.batch]), True):
                return failed
        finally:
            first_run.restore()
        # It is not retried, so the next step shows whether the exception is the user's after all.
        self._watched = None
        self._auditor.note_failure(failed.error, ranks)
        return UNDIAGNOSED

    def postpone(self) -> None:
        if self._watched is not None:
            self._auditor.postpone(self._watched.audit)
