"""Diagnose a check whose gradients are not finite, in a loop that the user owns.

The user's loss code cannot be run again, so there are four cases, tried in this order:

    a call was seen to fail, and could not be healed    its cause is the step's
    each call returned its own loss                     they are triaged, and redone, as a step
    the loss is not finite, and a call was unchecked    that call is healed for the next step
    only the gradients are not finite                   see `backward_faults.py`
"""

import math

from precision_plugin.drivers.user_loop.backward_faults import BackwardFaultTracker
from precision_plugin.drivers.user_loop.backwards import Redo, Unchecked
from precision_plugin.drivers.user_loop.call_healer import CallHealer
from precision_plugin.replay.replay import Outcome
from precision_plugin.replay.undo import chain_undo
from precision_plugin.reporting import messages
from precision_plugin.rollback.dropped_step import DroppedStep
from precision_plugin.training.overflows import OVERFLOW
from precision_plugin.training.repair import Verdict, check_weights
from precision_plugin.training.triage import UNDIAGNOSED, as_stock, triage


class WindowTriage:
    """One diagnosis. All the ranks make it together."""

    def __init__(
        self,
        healer: CallHealer,
        faults: BackwardFaultTracker,
        redo: Redo,
        unchecked: Unchecked,
        failed: Outcome,
    ) -> None:
        self._runtime, self._healer, self._faults = redo.runtime, healer, faults
        self._redo, self._unchecked, self._failed = redo, unchecked, failed
        calls = unchecked.calls
        self._is_forward = not math.isfinite(failed.loss) and failed.error is None
        all_checked = all(call.is_checked for call in calls)
        self.is_late = self._is_forward and not redo.runtime.ranks.all(all_checked)
        """Whether the fault may be in a call whose output nobody has looked at."""
        self.unhealed = next((call for call in calls if call.drop is not None), None)

    def run(self) -> Verdict:
        """Return the outcome of a redo, or why there is none, with the model as that needs it."""
        runtime, verdict = self._runtime, None
        first_run, undo_rng = runtime.isolation.capture_everything(), runtime.capture_rng()
        try:
            if self.unhealed is not None:
                self.unhealed.restore()
            self._redo.rewind()
            verdict = self._diagnose()
            if verdict == UNDIAGNOSED and self._failed.error is None:
                first_run.restore()
                verdict = as_stock(runtime, self._failed)
            return verdict
        finally:
            is_dropped = isinstance(verdict, DroppedStep)
            is_overflow = isinstance(verdict, DroppedStep) and verdict.is_overflow
            # What an unchecked forward left in the model may be NaN, so that is not put back.
            undo_rng() if self.is_late and not is_overflow else first_run.restore()
            for call in reversed(self._unchecked.calls) if is_dropped and not is_overflow else ():
                call.restore()

    def _diagnose(self) -> Verdict:
        runtime, ranks, unchecked = self._runtime, self._runtime.ranks, self._unchecked
        if damage := runtime.drops.find_nonfinite_state(ranks):
            return damage
        if drop := ranks.first(self.unhealed.drop if self.unhealed else None):
            return OVERFLOW if drop.may_be_harmless and self._is_only_the_scale() else drop
        redo = self._redo.on_all_ranks()
        usable = all(each is not None and each.is_usable() for each in unchecked.surrogates)
        can_redo = ranks.all(usable and (unchecked.is_linear or not self._is_forward))
        if redo is not None and can_redo and (self.is_late or not self._is_forward):
            return triage(
                runtime, redo, self._failed, sequel=lambda _: ", and the batch was redone"
            )
        if self.is_late and (drop := ranks.first(self._healer.heal_late(unchecked.calls))):
            if drop.may_be_harmless and self._is_only_the_scale():
                return OVERFLOW
            return confirm_promotions(self._redo) or drop
        if self._is_forward:
            unseen = ranks.all(not unchecked.calls)
            cause = messages.NO_CALL_SEEN if unseen else messages.IN_USER_CODE.format("loss")
            if self._is_only_the_scale():
                return OVERFLOW
            if (scale := runtime.run.scale).is_suspect:  # it has fallen, and that has not helped
                runtime.run.replace_scale(scale.put_back(runtime.settings.init_scale))
            return DroppedStep("skip", cause)
        last = unchecked.surrogates[-1]
        alike = len(set(ranks.gather(last and len(last.calls)))) == 1
        return self._faults.diagnose(self._failed, last if alike else None, self._redo.rewind)

    def _is_only_the_scale(self) -> bool:
        """Whether a loss that is NaN but harmless has met with an overflow of the scale."""
        runtime, unchecked = self._runtime, self._unchecked
        if not self._is_forward:
            return False
        if not self._faults.is_only_the_scale(unchecked.surrogates, self._redo.rewind):
            return self._faults.may_be_the_scale(unchecked.surrogates)  # so it ends as in stock
        runtime.harmless_losses.add(runtime.run.step, self._failed.loss)
        self._healer.excuse(unchecked.calls)
        return True


def confirm_promotions(redo: Redo) -> DroppedStep | None:
    """A call has been healed. Announce that, unless it was the weights that had blown up."""
    runtime, replay = redo.runtime, redo.on_all_ranks()
    batches = [each.from_any_state() for each in replay.batches] if replay else []
    drop = check_weights(runtime, runtime.replay(batches, chain_undo()) if batches else None)
    if drop is None:
        runtime.promotions.confirm()
    return drop
