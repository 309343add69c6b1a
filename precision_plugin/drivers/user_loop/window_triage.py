"""Judge a check that is not finite, in a loop that the user owns.

If it takes a diagnosis, the user's loss code cannot be run again. These cases are tried in order:

    there is a tape of the whole forward                it is triaged as a step
    a call was seen to fail, and could not be healed    its cause is the step's
    each call returned its own loss                     they are triaged, and redone, as a step
    the loss is not finite, and a call was unchecked    that call is healed for the next step
    only the gradients are not finite                   see `backward_faults.py`

If the loss code may be at fault and has no tape, the next steps are recorded.
"""

import math
from dataclasses import replace

from precision_plugin.drivers.user_loop.backward_faults import BackwardFaults
from precision_plugin.drivers.user_loop.backwards import Redo, Unchecked
from precision_plugin.drivers.user_loop.calls import LoopCalls
from precision_plugin.replay.first_run import FirstRun
from precision_plugin.replay.outcome import Outcome
from precision_plugin.replay.undo import nothing
from precision_plugin.reporting import messages
from precision_plugin.rollback.dropped_step import DroppedStep
from precision_plugin.training.overflows import OVERFLOW
from precision_plugin.training.step import Step
from precision_plugin.training.step_healer import StepHealer, Verdict
from precision_plugin.training.triage import UNDIAGNOSED, Triage


class WindowTriage:
    """One verdict. All the ranks reach it together."""

    def __init__(
        self,
        triage: Triage,
        calls: LoopCalls,
        faults: BackwardFaults,
        redo: Redo,
        unchecked: Unchecked,
        failed: Outcome,
    ) -> None:
        self._triage, self._counters, self._ranks = triage, triage.counters, triage.state.ranks
        self._calls, self._faults = calls, faults
        self._redo, self._unchecked, self._failed = redo, unchecked, failed
        self._is_forward = not math.isfinite(failed.loss) and failed.error is None
        self.is_late = False
        """Whether the fault may be in a call whose output nobody has looked at."""
        self.unhealed = next((call for call in unchecked.calls if call.drop is not None), None)

    def needs_replays(self, step: Step) -> bool:
        """If it does not, this sets the step's `drop` as stock would have it."""
        failed = self._failed
        # A loss that is finite has masked whatever NaN the calls returned.
        if failed.gradients_ok or (failed.forward_ok and self._counters.scale.is_dynamic):
            self._calls.excuse(self._unchecked.calls)
            self.unhealed = next((call for call in self._unchecked.calls if call.drop), None)
        if failed.gradients_ok:
            self._note_harmless_loss()
            # After an overflow the user has zeroed them, unless they were out of reach.
            step.drop = None if self._triage.state.visible() else step.drop
            return False
        if step.has_overflowed and failed.forward_ok:
            return False
        if isinstance(verdict := self._triage.without_replay(failed), DroppedStep):
            step.drop = verdict
            return False
        return True

    def diagnose(self, is_only_backward: bool) -> Verdict:
        """Return the outcome of a redo, or why there is none, with the model as that needs it."""
        isolation, calls, verdict = self._redo.isolation, self._unchecked.calls, None
        all_checked = all(call.is_checked for call in calls)
        self.is_late = self._is_forward and not self._ranks.all(all_checked)
        first_run, undo_rng = FirstRun(isolation), isolation.capture_rng()
        try:
            if self.unhealed is not None:
                self.unhealed.restore()
            self._redo.rewind()
            verdict = self._find_cause(is_only_backward)
            if verdict == UNDIAGNOSED and self._failed.error is None:
                first_run.restore()
                verdict = self._triage.as_stock(self._failed)
            return verdict
        finally:
            is_overflow = isinstance(verdict, DroppedStep) and verdict.is_overflow
            if self.is_late and not is_overflow:
                undo_rng()  # what an unchecked forward left in the model may be NaN
            else:
                first_run.restore()
            if isinstance(verdict, DroppedStep) and not is_overflow:
                for call in reversed(calls):
                    call.restore()

    def _note_harmless_loss(self) -> None:
        loss, counters, harmless = self._failed.loss, self._counters, self._triage.harmless_losses
        if self._failed.ok or harmless.includes(loss):
            return
        if math.isinf(loss) and not counters.checks_each_call:
            counters.expect_a_fault()  # a call may have overflowed, and would be healed next time
        else:
            harmless.add(counters.step, loss, self.unhealed.drop if self.unhealed else None)

    def _find_cause(self, is_only_backward: bool) -> Verdict:
        triage, ranks, unchecked = self._triage, self._ranks, self._unchecked
        if damage := triage.drops.find_nonfinite_state(ranks):
            return damage
        drop = ranks.first(self.unhealed.drop if self.unhealed else None)
        if (verdict := self._play_tape(drop, is_only_backward)) is not None:
            return verdict
        if drop is not None:
            return OVERFLOW if drop.may_be_harmless and self._is_only_the_scale() else drop
        redo = self._redo.on_all_ranks()
        usable = all(each is not None and each.is_usable() for each in unchecked.surrogates)
        can_redo = ranks.all(usable and (unchecked.is_linear or not self._is_forward))
        if redo is not None and can_redo and (self.is_late or not self._is_forward):
            return triage.judge(redo, self._failed, sequel=lambda _: ", and the batch was redone")
        if self.is_late and (drop := ranks.first(self._calls.heal_late(unchecked.calls))):
            if drop.may_be_harmless and self._is_only_the_scale():
                return OVERFLOW
            return confirm_promotions(self._redo, triage.step_healer) or drop
        if self._is_forward:
            unseen = ranks.all(not unchecked.calls)
            cause = messages.NO_CALL_SEEN if unseen else messages.IN_USER_CODE.format("loss")
            if self._is_only_the_scale():
                return OVERFLOW
            if self._counters.scale.is_suspect:  # it has fallen, and that has not helped
                self._counters.undo_fall_of_scale()
            return DroppedStep("skip", cause)
        last = unchecked.surrogates[-1]
        alike = len(set(ranks.gather(last and len(last.calls)))) == 1
        return self._faults.diagnose(self._failed, last if alike else None, self._redo)

    def _play_tape(self, of_a_call: DroppedStep | None, is_only_backward: bool) -> Verdict | None:
        """Return None if the loss code is not at fault, or that cannot be told.

        A call that was handed a NaN may have had it from the data, or from that code.
        """
        loss_code, tape = self._calls.loss_code, self._unchecked.tape
        was_handed_it = bool(of_a_call and of_a_call.origin and of_a_call.origin.field)
        if not self._ranks.all(loss_code.exists) or (of_a_call and not was_handed_it):
            return None
        if (replay := self._redo.of_tape(tape)) is None:
            loss_code.expect_a_fault(may_be_data=was_handed_it)
            return None
        is_redone = self._redo.can_take_gradients_from(tape, is_only_backward)
        ending = ", and the batch was redone" if is_redone else ""
        verdict = self._triage.judge(replay, self._failed, sequel=lambda _: ending)
        if isinstance(verdict, Outcome):
            return verdict if is_redone else DroppedStep("skip", messages.PROMOTED_TOO_LATE)
        if verdict.action != "skip":
            return verdict
        return verdict if verdict.origin is not None and of_a_call is None else None

    def _is_only_the_scale(self) -> bool:
        """Whether a loss that is NaN but harmless has met with an overflow of the scale."""
        unchecked = self._unchecked
        if not self._is_forward:
            return False
        if not self._faults.is_only_the_scale(unchecked.surrogates, self._redo):
            return self._faults.may_be_the_scale(unchecked.surrogates)  # so it ends as in stock
        self._triage.harmless_losses.add(self._counters.step, self._failed.loss)
        self._calls.excuse(unchecked.calls)
        return True


def confirm_promotions(redo: Redo, healer: StepHealer) -> DroppedStep | None:
    """A call has been healed. Announce that, unless it was the weights that had blown up."""
    replay = redo.on_all_ranks()
    if replay is not None:
        batches = [each.from_any_state() for each in replay.batches]
        replay = replace(replay, batches=batches, rewind=nothing, carried=[])
    if (drop := healer.check_weights(replay)) is None:
        healer.promotions.confirm()
    return drop
