"""Diagnose a failed run of a step by replay. The first line that applies is the verdict.

    weights or optimizer state are non-finite         roll back
    it raised, and does so in fp32 too                raise the user's own exception
    a snapshot does far better, on two batches        roll back
    only gradients fail, and a lower scale is finite  drop the step, as stock does
    it is finite with some modules in fp32            promote them, and redo the batch
    nothing helps, but the gradients are sound        apply the step, as stock does
    nothing helps                                     skip, naming the cause

The promotions are the `Healer`'s. This adds what only training knows: the weights, and the scale.
"""

import math
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from typing_extensions import override

from precision_plugin.base.model import ROOT
from precision_plugin.diagnosis.falling_scale import find_finite_scale, highest_finite
from precision_plugin.diagnosis.search import NoRepair, Repair, probe_in_fp32
from precision_plugin.healing.healer import Backward, Healed, Healer, redo
from precision_plugin.numerics.regions import Scope
from precision_plugin.policy.precision import Precision
from precision_plugin.replay.outcome import Outcome
from precision_plugin.replay.replay import InputsChanged, Replay
from precision_plugin.reporting import messages
from precision_plugin.reporting.incidents import IncidentLog
from precision_plugin.rollback.dropped_step import DroppedStep
from precision_plugin.rollback.manager import RollbackManager
from precision_plugin.rollback.training_state import TrainingState
from precision_plugin.training.counters import Counters
from precision_plugin.training.drops import DropHandler
from precision_plugin.training.overflows import OVERFLOW, HarmlessLosses, Overflows
from precision_plugin.training.promotions import PromotionLog

Verdict = Outcome | DroppedStep


class _Overruled(Exception):
    """Ends a healing, since no promotion is the answer."""

    def __init__(self, drop: DroppedStep) -> None:
        self.drop = drop


@dataclass(frozen=True)
class StepHealer:
    """It raises if a replay cannot be made. All of a replay's ranks call it together."""

    healer: Healer
    precision: Precision
    counters: Counters
    state: TrainingState
    rollback: RollbackManager
    drops: DropHandler
    overflows: Overflows
    harmless_losses: HarmlessLosses
    promotions: PromotionLog
    log: IncidentLog

    def heal(
        self,
        replay: Replay,
        failed: Outcome,
        backward: bool,
        provisional: bool,
        sequel: Callable[[Outcome], str],
    ) -> Verdict:
        """An outcome with an `error` is for the caller to raise."""
        if failed.error is not None:
            # Its frames hold its activations. They are kept for a debugger while there is room.
            replay.make_room.append(partial(traceback.clear_frames, failed.error.__traceback__))
        replay.reset()  # the run itself may have put a NaN in a running statistic
        if (damage := self.drops.find_nonfinite_state(replay.ranks)) is not None:
            return damage
        if replay.ranks.size > 1:
            self.promotions.share()
        scaled = _ScaledBackward(self, replay) if backward else None
        found = self._diagnose(replay, failed, scaled)
        if isinstance(found, Healed):
            if failed.error is not None:
                failed.error.__traceback__ = None  # its cycle with our frames would keep the batch
            self._announce(found, replay, sequel(found.outcome), provisional, scaled)
            return found.outcome
        if isinstance(found, Outcome):
            return found
        if found.action == "skip" and backward and failed.gradients_ok:
            self.harmless_losses.add(self.counters.step, failed.loss, found)
            return self._make_again(replay, otherwise=found)
        replay.reset()
        if not found.is_overflow:
            self._keep_batch(replay)
        return found

    def check_weights(self, replay: Replay | None) -> DroppedStep | None:
        """Return a rollback if an overflow comes from weights that have blown up."""
        if self.rollback.snapshots.good is None:
            return None
        if replay is not None:
            replay.reset()
            replay = replace(replay, batches=[each.from_any_state() for each in replay.batches])
        regions = self.precision.regions
        with regions.trying({**regions.plan, ROOT: Scope.TREE}):
            return self.rollback.check_overflow(self.counters.step, replay)

    def _diagnose(
        self, replay: Replay, failed: Outcome, backward: "_ScaledBackward | None"
    ) -> Healed | Verdict:
        """A scale that a redo has lowered is put back, unless that redo stands."""
        counters, scale = self.counters, self.counters.scale
        found: Healed | Verdict | None = None
        try:
            if backward is None or failed.error is not None or math.isfinite(failed.loss):
                found = self._promote(replay, failed, backward)
            else:
                found = self._diagnose_loss(replay, failed, backward)
        except InputsChanged:
            may_be_scale = backward is not None and failed.forward_ok and scale.can_fall
            found = OVERFLOW if may_be_scale else DroppedStep("skip", messages.INPUTS_CHANGED)
        finally:
            if backward is not None and not isinstance(found, Healed):
                counters.replace_scale(scale if found is None else backward.settled)
        return found

    def _diagnose_loss(
        self, replay: Replay, failed: Outcome, backward: "_ScaledBackward"
    ) -> Healed | Verdict:
        """A loss that is not finite may be so in fp32 too, and do no harm to the gradients."""
        regions, harmless, step = self.precision.regions, self.harmless_losses, self.counters.step
        if failed.gradients_ok:
            in_fp32 = probe_in_fp32(replay, regions, None)
            if in_fp32.error is not None or in_fp32.ok:
                return self._promote(replay, failed, backward)
            harmless.add(step, failed.loss)
            if self.state.gradients_survive_replays:
                return failed
            return self._make_again(replay, otherwise=OVERFLOW)
        if not harmless.includes(failed.loss):
            found = self._promote(replay, failed, backward)
            if not (isinstance(found, DroppedStep) and found.may_be_harmless):
                return found
            if not probe_in_fp32(replay, regions, backward.lowest_scale).gradients_ok:
                return found
            harmless.add(step, failed.loss)
            if self.overflows.are_routine:
                return OVERFLOW
        # Two things have met: a loss that does no harm, and something that spoils the gradients.
        replay.excuses_loss = True
        return self._promote(replay, replace(failed, loss_is_excused=True), backward)

    def _promote(
        self, replay: Replay, failed: Outcome, backward: Backward | None
    ) -> Healed | Verdict:
        try:
            found = self.healer.heal(replay, failed, backward)
        except _Overruled as overruled:
            return overruled.drop
        if isinstance(found, Healed):
            return found
        return found.users_error or DroppedStep(
            "skip", found.cause, found.origin, found.in_fp32_too
        )

    def _make_again(self, replay: Replay, otherwise: DroppedStep) -> Verdict:
        """The first run's gradients were sound, and replays have discarded them."""
        outcome = redo(replay, self.counters.scale.value, blamed={})
        if outcome.error is not None:
            raise outcome.error
        return outcome if outcome.gradients_ok else otherwise

    def _announce(
        self,
        healed: Healed,
        replay: Replay,
        ending: str,
        provisional: bool,
        backward: "_ScaledBackward | None",
    ) -> None:
        promotions, counters = self.healer.describe(healed, replay, ending), self.counters
        if promotions:
            self._keep_batch(replay)
        if self.precision.is_observing:  # a script that ends at a NaN must have been told by then
            self.promotions.announce(promotions, replay.ranks)
            return
        if provisional:
            self.promotions.provisional += promotions
        else:
            self.promotions.announce(promotions, replay.ranks)
        if backward is not None and counters.scale.value != backward.settled.value:
            text = messages.rescaled(backward.settled.value, counters.scale.value, ending)
            self.log.record(counters.step, "rescale", text)

    def _keep_batch(self, replay: Replay) -> None:
        self.log.keep_batch(self.counters.step, [batch.inputs for batch in replay.batches])


class _ScaledBackward(Backward):
    """The backward of a run that trains. Its scale or its weights may be what is at fault."""

    def __init__(self, healer: StepHealer, replay: Replay) -> None:
        self._healer, self._counters, self._replay = healer, healer.counters, replay
        self.settled = healer.counters.scale
        """The scale that the run goes on with, unless a redo needs a lower one."""

    @property
    @override
    def scale(self) -> float:
        return self._counters.scale.value

    @property
    @override
    def lowest_scale(self) -> float:
        return self.settled.floor

    @override
    def try_lower_scales(
        self, redo: Callable[[float], Outcome], has_promoted: bool
    ) -> Outcome | None:
        counters, healer = self._counters, self._healer
        if has_promoted or healer.overflows.are_redone:
            # The batch is being run again in any case, so it may as well be learned from.
            if (lower := highest_finite(counters.scale.lower_values(), redo)) is None:
                return None
            counters.set_scale(lower[0])
            return lower[1]
        finite_at = find_finite_scale(self._replay, healer.precision.regions, counters.scale)
        if finite_at is None:
            counters.undo_fall_of_scale()
            self.settled = counters.scale
            return None
        self.settled = counters.scale.cleared(finite_at)
        raise _Overruled(healer.check_weights(self._replay) or OVERFLOW)  # a blow-up overflows too

    @override
    def before_first_promotion(self, finding: Repair | NoRepair) -> None:
        """A promotion would hide weights that have blown up. A NaN in the batch is not theirs."""
        origin = finding.origin if isinstance(finding, NoRepair) else None
        may_be_weights = isinstance(finding, Repair) or (
            origin is not None and origin.field is None
        )
        if may_be_weights and (blow_up := self._healer.check_weights(self._replay)):
            raise _Overruled(blow_up)
