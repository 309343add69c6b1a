"""The audit of one backward, in a loop that the user owns.

Compiled code has none: its audit is an eager replay of the forward alone.
"""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from precision_plugin.base import error_kinds
from precision_plugin.drivers.user_loop.backwards import Redo
from precision_plugin.drivers.user_loop.calls import LoopCall
from precision_plugin.drivers.user_loop.loss_code import LossCode, Recording
from precision_plugin.drivers.user_loop.surrogate import SurrogateLoss
from precision_plugin.healing.audit_schedule import AuditSchedule
from precision_plugin.healing.auditor import AuditedPass, Auditor, Conclusion
from precision_plugin.replay.first_run import FirstRun
from precision_plugin.replay.outcome import Outcome
from precision_plugin.replay.replay import MicroBatch
from precision_plugin.replay.tape import Tape
from precision_plugin.training.step_healer import Verdict
from precision_plugin.training.triage import UNDIAGNOSED


class _Watched(NamedTuple):
    audit: AuditedPass
    """Closed, and not read until the ranks have met."""
    batch: MicroBatch | None
    """Replays the call that the audit began with."""
    tape: Tape | None
    """Replays the whole forward, and is the better of the two."""
    covered: Sequence[AuditSchedule]


class BackwardAudit:
    """Goes on with a call's audit in its backward, and keeps the figures until the ranks meet."""

    def __init__(self, auditor: Auditor, redo: Redo, loss_code: LossCode) -> None:
        self._loss_code = loss_code
        self._auditor, self._redo, self._ranks = auditor, redo, redo.state.ranks
        self._watched: _Watched | None = None

    @property
    def has_watched(self) -> bool:
        return self._watched is not None

    @contextmanager
    def watching(
        self,
        loss: Tensor,
        calls: list[LoopCall],
        surrogate: SurrogateLoss | None,
        recording: Recording | None,
        tape: Tape | None,
        scale: float,
    ) -> Iterator[None]:
        """One backward serves one audit: that of the tape, or the first call's. Others wait."""
        batches = {
            call.audit: surrogate.micro_batch(call) if surrogate else None
            for call in calls
            if call.audit
        }
        for call in calls:
            call.audit = None
        if recording is not None and recording.audit is not None:
            batches = {recording.audit: batches.get(recording.audit), **batches}
            if tape is None and self._loss_code.exists:
                self._loss_code.can_be_audited = False
            if tape is None and recording.covered:  # their suspects could not be tested
                del batches[recording.audit]
                recording.give_up_audit()
        tape = tape if recording is not None and recording.audit is not None else None
        first = next(iter(batches), None)
        chosen = (
            first
            if self._watched is None and first is not None and (tape or batches[first])
            else None
        )
        for audit in batches.keys() - {chosen}:
            self._auditor.postpone(audit)
        if chosen is None:
            yield
            return
        covered = recording.covered if recording is not None else ()
        with closing(chosen):
            if tape is not None:
                chosen.note_result(loss)
            try:
                with chosen.watching(scale):
                    yield
            finally:
                self._watched = _Watched(chosen, batches[chosen], tape, covered)

    def conclude(self, is_only_backward: bool) -> Outcome | None:
        """Test any suspects. If the gradients were then made again, return that outcome."""
        assert self._watched is not None
        auditor, (audit, batch, tape, _) = self._auditor, self._watched
        measurement = audit.measurement()
        if not auditor.needs_replays(audit, measurement, self._ranks):
            return None
        redo, survive = self._redo.on_all_ranks(), self._redo.state.gradients_survive_replays
        replay = self._redo.of_tape(None if audit.schedule.runs_compiled_code else tape)
        if replay is not None and redo is None:
            redo = replay if self._redo.can_take_gradients_from(tape, is_only_backward) else None
        if replay is None and self._ranks.all(batch is not None) and batch is not None:
            replay = self._redo.of([batch])
        if replay is None or (redo is None and not survive):
            self.postpone()
            return None
        conclusion = auditor.examine(audit.schedule, measurement, replay, backward=True)
        lost = conclusion is Conclusion.REPLAYED and not survive
        if redo is None or not (lost or conclusion is Conclusion.HEALED):
            return None
        first_run = FirstRun(self._redo.isolation)
        try:
            return auditor.redo(replace(redo), backward=True)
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
        batch = None if watched is None else watched.batch
        is_replayable = ranks.all(bool(batch and surrogate and surrogate.is_usable()))
        if batch is None or surrogate is None or not is_replayable:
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
            if not self._auditor.may_have_caused(failed.error, redo.of([batch]), True):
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
            for schedule in self._watched.covered:
                schedule.retry()
