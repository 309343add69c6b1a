"""When the user's code between the model's calls is recorded: see [Note: the tape].

Recording has a cost, so a healthy step has no tape. One is made for an audit, and while a fault is
expected. A fault that comes unforeseen in that code therefore costs its step, and is healed when it
returns.

Compiled loss code is compiled once more for the steps that are recorded.
"""

import operator
from collections.abc import Callable
from typing import Any

from torch import Tensor

from precision_plugin.base import error_kinds
from precision_plugin.healing.audit_schedule import AuditSchedule
from precision_plugin.healing.auditor import AuditedPass, Auditor
from precision_plugin.replay.save_point import Isolation
from precision_plugin.replay.tape import Autocast, Tape
from precision_plugin.rollback.training_state import TrainingState
from precision_plugin.training.counters import Counters

_STEPS_EXPECTED = 8
_GROWTH = 8
"""Each time that a fault comes back unrecorded, recording goes on this many times as long."""
_MOST_STEPS_EXPECTED = 4096


class Recording:
    """The tape of one forward, and the audit that goes on through it."""

    def __init__(self, tape: Tape, auditor: Auditor) -> None:
        self.tape, self._auditor = tape, auditor
        self.audit: AuditedPass | None = None
        self.covered: list[AuditSchedule] = []
        """Those of later calls, which that audit has watched in place of one of their own."""

    def go_on_with(self, audit: AuditedPass) -> None:
        self.audit, self.tape.around_functions = audit, self._watch

    def give_up_audit(self) -> None:
        if self.audit is not None:
            self._auditor.postpone(self.audit)
        for schedule in self.covered:
            schedule.retry()
        self.audit, self.covered, self.tape.around_functions = None, [], operator.call

    def _watch(self, function: Callable[[], Any]) -> Any:
        """A function that raises while it is watched may not do so unwatched."""
        assert self.audit is not None
        try:
            with self.audit.watching():
                return function()
        except Exception as error:
            if not error_kinds.is_survivable(error):
                raise
        self.give_up_audit()
        return function()


class LossCode:
    """Has at most one recording under way, from a step's first call to its backward."""

    def __init__(
        self,
        counters: Counters,
        state: TrainingState,
        isolation: Isolation,
        auditor: Auditor,
        autocast: Autocast,
    ) -> None:
        self._counters, self._state, self._isolation = counters, state, isolation
        self._auditor, self._autocast = auditor, autocast
        self.recording: Recording | None = None
        self.exists = True
        """False while the calls return the loss, so that there is no such code to record."""
        self.can_be_audited = True
        """False once a tape could not be played. Each call is then audited by itself."""
        self._expected_until, self._steps_expected = 0, _STEPS_EXPECTED

    @property
    def expects_a_fault(self) -> bool:
        return self._counters.step < self._expected_until

    def expect_a_fault(self, may_be_data: bool) -> None:
        """One has come with no tape. If it `may_be_data`, it says little of the next."""
        steps = _STEPS_EXPECTED if may_be_data else self._steps_expected
        self._expected_until = max(self._expected_until, self._counters.step + 1 + steps)
        if not may_be_data:
            self._steps_expected = min(steps * _GROWTH, _MOST_STEPS_EXPECTED)

    def begin_if_wanted(self, is_audited: bool = False) -> None:
        if self.recording is not None or not self.exists:
            return
        scale = self._counters.scale
        has_fallen = scale.is_dynamic and scale.is_suspect and not scale.good_steps
        if self.expects_a_fault or has_fallen or (is_audited and self.can_be_audited):
            tape = Tape(self._isolation, self._state.tree.parameters.values(), self._autocast)
            tape.start()
            self.recording = Recording(tape, self._auditor) if tape.is_recording else None

    def end(self, loss: Tensor | None = None) -> Recording | None:
        """Call at a backward. With no `loss`, the forward is to have none."""
        recording, self.recording = self.recording, None
        if recording is not None:
            recording.tape.stop(loss)
            if loss is None:
                recording.give_up_audit()
        return recording
