"""The backwards of one optimizer step in a loop that the user owns.

A check reads the device, asks the other ranks, and triages what is not finite. By default each
backward has one. These backwards leave it to a later one, or to the step:

- any but the last, with `check="step"`
- one whose gradients no user code can see
- one that DDP does not average
"""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any

from torch import Tensor

from precision_plugin.diagnosis import error_kinds
from precision_plugin.diagnosis.replay import MicroBatch, Outcome, Replay, run_checked, scaled
from precision_plugin.drivers.user_loop.backward_audit import BackwardAudit
from precision_plugin.drivers.user_loop.backward_faults import BackwardFaultTracker
from precision_plugin.drivers.user_loop.call_healer import Call, CallHealer
from precision_plugin.drivers.user_loop.loss_graph import LossGraph
from precision_plugin.drivers.user_loop.surrogate import SurrogateLoss
from precision_plugin.isolation.undo import chain_undo
from precision_plugin.numerics import gradients
from precision_plugin.ranks import ALONE
from precision_plugin.recovery.dropped_step import DroppedStep
from precision_plugin.reporting import messages
from precision_plugin.runtime.attempt import Attempt
from precision_plugin.runtime.auditor import Conclusion
from precision_plugin.runtime.overflows import OVERFLOW
from precision_plugin.runtime.repair import check_weights
from precision_plugin.runtime.runtime import Runtime
from precision_plugin.runtime.triage import UNDIAGNOSED, as_stock, triage, without_replay


class Position(Enum):
    """What a framework knows of a backward's place in the accumulation."""

    UNKNOWN = auto()
    EARLY = auto()
    HIDDEN = auto()
    """Early, and no code of the user's will look at the gradients."""
    LAST = auto()


@dataclass
class _Unchecked:
    """What has been backpropagated since the last check."""

    losses: list[Tensor] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    surrogates: list[SurrogateLoss | None] = field(default_factory=list)
    is_linear: bool = True
    """Whether the gradients for the calls' outputs hold whatever those outputs are."""
    error: Exception | None = None
    """Raised on this rank while the others were out of reach."""


class Window(Attempt):
    """Checks and unscales the gradients of its backwards, and redoes the calls if it can."""

    def __init__(self, runtime: Runtime, healer: CallHealer, faults: BackwardFaultTracker) -> None:
        super().__init__(runtime)
        self._healer, self._faults = healer, faults
        self._audit = BackwardAudit(runtime.auditor)
        self.undo_effects = runtime.isolation.capture_statistics()
        self.backwards = 0
        self.healed_late = False
        """Whether the user has been given a loss that is not the one which was trained on."""
        self._total = 0.0
        """The sum of the losses that have been checked."""
        self._unchecked = _Unchecked()
        self._is_scaled = self._any_healed = self._all_audited = False
        self._plan = runtime.regions.plan
        self._redo: list[MicroBatch] | None = []
        """What would make the present gradients again, or None if nothing can."""
        self._whole = True
        """Whether that goes back to the first backward."""
        self._carried: gradients.Stash = []
        """The gradients that were there before it."""
        self._left: gradients.Fingerprint = []
        """The fingerprint of the gradients as the last backward left them."""
        self.sound = self._left
        """Their fingerprint when they were last known to be finite."""

    @property
    def awaits_check(self) -> bool:
        return bool(self._unchecked.losses)

    def known_finite(self, weights: Sequence[Tensor]) -> bool:
        return self.norm < gradients.LARGEST_NORM and gradients.fingerprint(weights) == self.sound

    def backward(
        self, loss: Tensor, graph: LossGraph, position: Position, args: Any, kwargs: Any
    ) -> None:
        """Add the gradients of `loss`, or set `drop`."""
        runtime, self.backwards = self.runtime, self.backwards + 1
        if self.is_lost:
            self._total += gradients.read(runtime.ranks, [loss.detach().sum()])[0]
            return
        weights = runtime.unscaled_weights()
        self._note_edits(weights)
        if not self._is_scaled:
            gradients.multiply(weights, runtime.run.scale.value)
        self._is_scaled = True
        is_alone = runtime.ranks.size > 1 and runtime.tree.wrappers.backward_stays_on_rank
        raised = self._backpropagate(loss, graph, is_alone, args, kwargs)
        is_lazy = not runtime.checks_each_call and position is not Position.LAST
        can_wait = is_lazy or is_alone or position is Position.HIDDEN
        must_check = raised is not None or self._faults.is_tracking or runtime.is_wary
        if (must_check or not can_wait) and self._check(weights, raised, position):
            return
        if not (position is Position.HIDDEN or (is_lazy and position is Position.EARLY)):
            self._unscale(weights)
        self._left = gradients.fingerprint(weights)

    def check(self) -> None:
        """Make the check that was put off. The gradients are then unscaled."""
        self._note_edits(weights := self.runtime.unscaled_weights())
        self._check(weights, None, Position.LAST)

    def measure(
        self, max_norm: float | None, is_fresh: bool, optimizer: Any = None
    ) -> tuple[float, float | Tensor]:
        """Call at the step. Return the gradients' norm, and the factor that clips them.

        `is_fresh` says that no code of the user's has run since the check.
        """
        runtime, weights = self.runtime, self.runtime.state.visible()
        self.loss, self.batches = self._total, self._redo if self._whole else None
        if self.has_overflowed and not runtime.overflows.spoils(optimizer):
            self.drop, self.norm = None, runtime.overflows.norm_of(optimizer)  # they were another's
            norm, is_stale = self.norm, False
        elif self.drop is not None:
            return math.nan, 1.0
        else:
            norm, is_stale = self._norm_at_step(weights, max_norm, is_fresh)
        if not math.isfinite(norm):
            self.drop = DroppedStep("skip", messages.EDITED_GRADIENTS)
        if max_norm is None or self.drop is not None:
            return norm, 1.0
        weights = runtime.state.in_model_order()
        return norm, gradients.unscale_and_clip_factor(weights, norm, max_norm, is_stale=is_stale)

    def _norm_at_step(
        self, weights: list[Tensor], max_norm: float | None, is_fresh: bool
    ) -> tuple[float, bool]:
        """Also return whether an edit through `.data` may have changed it unseen."""
        runtime, ranks = self.runtime, self.runtime.ranks
        is_ours = not (weights and runtime.outside_optimizers())  # those are in our norm too
        if is_fresh and is_ours:
            return self.norm, False
        known = is_ours and self.known_finite(runtime.unscaled_weights())
        if known and ranks.size == 1:
            return self.norm, True
        unread = known and (max_norm is None or not weights)
        own = self.norm if unread else gradients.read(ALONE, (), weights)[1]
        return math.sqrt(ranks.all_reduce_sum(own * own)[0] / ranks.size), False

    def _note_edits(self, weights: list[Tensor]) -> None:
        """A replay could not make edited gradients again, so keep a copy if they are sound."""
        if gradients.fingerprint(weights) != self._left:
            self._whole = self.backwards == 1 and not self.awaits_check
            self._carried = [] if self.awaits_check else gradients.copy(weights)
            self._redo = None if self.awaits_check else []

    def _unscale(self, weights: list[Tensor]) -> None:
        if weights and self._is_scaled:
            gradients.multiply(weights, 1 / self.runtime.run.scale.value)
            self._is_scaled = False

    def _backpropagate(
        self, loss: Tensor, graph: LossGraph, is_alone: bool, args: Any, kwargs: Any
    ) -> Outcome | None:
        """Return the outcome if there was an exception, and all the ranks know of it."""
        runtime, unchecked, calls = self.runtime, self._unchecked, graph.calls
        scale, is_audited = runtime.run.scale.value, any(call.audit for call in calls)
        surrogate = self._surrogate(graph, is_audited) if _is_plain(loss, args, kwargs) else None
        # DDP averages once for each backward, so calls that share one cannot be redone apart.
        complete = graph.complete and (runtime.ranks.size == 1 or len(calls) == 1)
        if surrogate is not None and complete and self._redo is not None:
            self._redo += [surrogate.micro_batch(call, for_real=True) for call in calls]
        else:
            self._redo = None
        unchecked.losses.append(loss.detach().sum() if loss.ndim else loss.detach().clone())
        unchecked.calls += calls
        unchecked.surrogates.append(surrogate)
        unchecked.is_linear &= graph.is_linear

        may_need_less = runtime.run.scale.lowest < 1 and runtime.run.scale.is_suspect

        def work() -> Outcome:
            with (
                surrogate.noting(loss, scale, may_need_less) if surrogate else nullcontext(),
                self._audit.watching(calls, surrogate, scale) if is_audited else nullcontext(),
            ):
                runtime.state.backpropagator(False)(scaled(loss, scale), *args, **kwargs)
            return Outcome()

        replayable = error_kinds.may_be_the_audits if is_audited else error_kinds.may_be_precision
        outcome = run_checked(runtime.tree, ALONE if is_alone else runtime.ranks, work, replayable)
        if is_alone:
            unchecked.error = unchecked.error or outcome.error
        return None if is_alone or outcome.error is None else outcome

    def _surrogate(self, graph: LossGraph, is_audited: bool) -> SurrogateLoss | None:
        if not (graph.outputs and (graph.complete or is_audited or self._faults.wants_gradients)):
            return None
        return SurrogateLoss(graph, self.runtime.autocast, self.runtime.state.backpropagator(True))

    def _check(self, weights: list[Tensor], raised: Outcome | None, position: Position) -> bool:
        """Returns False if the verdict must wait for a later backward."""
        runtime = self.runtime
        outcome = raised or self.run(lambda: self._read(self._measured()), is_audited=True)
        # Only its gradients can judge a loss, and DeepSpeed and FSDP keep the early ones hidden.
        may_be_hidden = position is not Position.LAST and not runtime.gradients_survive_replays
        if may_be_hidden and outcome.gradients_ok and not outcome.ok:
            return False
        if outcome.error is not None:
            outcome = self._after_error(outcome)
        unchecked, self._unchecked = self._unchecked, _Unchecked()
        if self._all_audited and outcome.ok and not self._any_healed:
            outcome = self._conclude_audit(weights, outcome)
        else:
            self._audit.postpone()
        self._audit.watched = None
        self.note(outcome)
        earlier, self._total = self._total, self._total + outcome.loss
        if not self.is_lost and self._any_healed:
            self.drop = self._check_weights() or self.drop
        with_gradients = [weight for weight in weights if weight.grad is not None]
        if not self.is_lost:
            self.drop = self._judge(unchecked, outcome, with_gradients)
            if self.drop is None and self.healed_late and not outcome.ok:
                self._total = self.loss if self._whole else earlier + self.loss
        if self.is_lost:
            runtime.state.discard_gradients()
            protected = set(runtime.state.visible())
            gradients.fill_with_nan(weight for weight in with_gradients if weight in protected)
            return True
        self._unscale(weights)
        self._left = gradients.fingerprint(weights)
        if self.drop is None:
            self.sound = self._left
            runtime.overflows.forget()
        else:
            runtime.overflows.note()
        return True

    def _after_error(self, failed: Outcome) -> Outcome:
        """A backward has raised, which may be our doing."""
        runtime, error = self.runtime, failed.error
        assert error is not None
        failed.loss = self._read(()).loss
        # A checkpoint cannot recompute a forward whose dtypes a later call has changed.
        same_plan = runtime.ranks.all(runtime.regions.plan == self._plan)
        if str(error).startswith("torch.utils.checkpoint: ") and not same_plan:
            self.drop = DroppedStep("skip", messages.PROMOTED_TOO_LATE)
            return failed
        if runtime.ranks.all(self._audit.watched is None):
            if error_kinds.is_out_of_memory(error):
                raise error
            return failed
        return self._after_audited_error(failed)

    def _after_audited_error(self, failed: Outcome) -> Outcome:
        """A backward frees its graph as it goes, so only a redo of the calls can make it again."""
        runtime, error = self.runtime, failed.error
        assert error is not None
        surrogate, watched = self._unchecked.surrogates[-1], self._audit.watched
        if not runtime.ranks.all(bool(watched and surrogate and surrogate.is_usable())):
            if error_kinds.is_out_of_memory(error):
                raise error
            return failed
        assert watched is not None and surrogate is not None
        redo = self._redo_on_all_ranks()
        if redo is None and self.backwards == 1 and surrogate.covers_the_loss:
            batches = [surrogate.micro_batch(call, for_real=True) for call in surrogate.calls]
            redo = replace(
                runtime.replay(batches, self.undo, self._measured), carried=self._carried
            )
        now = runtime.isolation.capture_everything()
        try:
            if redo is not None:
                self._is_scaled = True
                outcome = runtime.auditor.redo_unwatched(failed, redo, backward=True)
                return outcome if outcome is failed else replace(outcome, loss=failed.loss)
            if error_kinds.is_out_of_memory(error):
                runtime.auditor.note_failure(error, runtime.ranks)
                self.drop = UNDIAGNOSED
            return failed
        finally:
            now.restore()

    def _read(self, measured: Sequence[gradients.HasGradient]) -> Outcome:
        """One host read, and one collective."""
        runtime, unchecked, size = self.runtime, self._unchecked, self.runtime.ranks.size
        if (error := unchecked.error) is not None:
            unchecked.error = None
            raise error
        loss, norm = gradients.read(ALONE, unchecked.losses, measured)
        norm *= 1 if self._is_scaled else runtime.run.scale.value
        loss, squares, healed, audited = runtime.ranks.all_reduce_sum(
            loss, norm * norm, bool(runtime.promotions.provisional), bool(self._audit.watched)
        )
        self._any_healed, self._all_audited = healed > 0, audited == size
        return Outcome(loss / size, math.sqrt(squares / size))

    def _conclude_audit(self, weights: list[Tensor], outcome: Outcome) -> Outcome:
        """If the gradients cannot be made again, a cure counts from the next backward."""
        runtime, watched, scale = self.runtime, self._audit.watched, self.runtime.run.scale.value
        if watched is None or not self._audit.has_suspect(runtime.ranks):
            return outcome
        redo, survive = self._redo_on_all_ranks(), runtime.gradients_survive_replays
        if redo is None and not survive:
            self._audit.postpone()
            return outcome
        conclusion = self._audit.settle(runtime.replay([watched.batch], self.undo, self._measured))
        lost = conclusion is Conclusion.REPLAYED and not survive
        if redo is not None and (lost or conclusion is Conclusion.CURED):
            now, self._is_scaled = runtime.isolation.capture_everything(), True
            try:
                return replace(runtime.auditor.redo_cured(redo, backward=True), loss=outcome.loss)
            finally:
                now.restore()
        rise = runtime.run.scale.value / scale
        gradients.multiply(weights, rise if self._is_scaled else 1)
        return Outcome(outcome.loss, outcome.norm * rise)

    def _redo_on_all_ranks(self) -> Replay | None:
        counts = set(self.runtime.ranks.gather(len(self._redo or ())))
        if not self._redo or len(counts) > 1:
            self._redo = None
            return None
        replay = self.runtime.replay(self._redo, self.undo, self._measured)
        return replace(replay, carried=self._carried)

    def _measured(self) -> list[gradients.HasGradient]:
        state, outside = self.runtime.state, self.runtime.outside_optimizers()
        return [*state.measured(), *(outside if outside and state.visible() else ())]

    def _check_weights(self) -> DroppedStep | None:
        """A call has been healed. Announce that, unless it was the weights that had blown up."""
        runtime, redo = self.runtime, self._redo_on_all_ranks()
        batches = [each.from_any_state() for each in redo.batches] if redo else []
        drop = check_weights(runtime, runtime.replay(batches, chain_undo()) if batches else None)
        if drop is None:
            runtime.promotions.confirm()
        return drop

    def _judge(
        self, unchecked: _Unchecked, outcome: Outcome, with_gradients: list[Tensor]
    ) -> DroppedStep | None:
        """Return why the step is dropped, or None if sound gradients are in place."""
        runtime = self.runtime
        # A loss that is finite has masked whatever NaN the calls returned.
        if outcome.gradients_ok or (outcome.forward_ok and runtime.run.scale.is_dynamic):
            self._healer.excuse(unchecked.calls)
        if outcome.gradients_ok:
            if not outcome.ok:
                runtime.harmless_losses.add(runtime.run.step, outcome.loss)
            # After an overflow the user has zeroed them, unless they were out of reach.
            return None if runtime.state.visible() else self.drop
        if self.has_overflowed and outcome.forward_ok:
            return self.drop
        if isinstance(verdict := without_replay(runtime, outcome), DroppedStep):
            return verdict
        drop = self._triage(unchecked, outcome)
        if drop is not None and drop.is_overflow:
            runtime.state.discard_gradients()
            gradients.fill_with_nan(with_gradients)
        return drop

    def _triage(self, unchecked: _Unchecked, outcome: Outcome) -> DroppedStep | None:
        """Diagnose by replay, and leave the model as the step's verdict needs it."""
        runtime, calls, drop = self.runtime, unchecked.calls, None
        is_forward = not math.isfinite(outcome.loss) and outcome.error is None
        is_late = is_forward and not runtime.ranks.all(all(call.is_checked for call in calls))
        first_run, undo_rng = runtime.isolation.capture_everything(), runtime.capture_rng()
        unhealed = next((call for call in calls if call.drop is not None), None)
        if unhealed is not None and self.backwards == len(calls) == 1:
            self.undo_rng = unhealed.undo_rng
        try:
            self.undo()
            drop = self._diagnose(unchecked, outcome, is_late, unhealed and unhealed.drop)
            if drop == UNDIAGNOSED and outcome.error is None:
                first_run.restore()
                verdict = as_stock(runtime, outcome)
                drop = verdict if isinstance(verdict, DroppedStep) else drop
            return drop
        finally:
            is_overflow = drop is not None and drop.is_overflow
            # What an unchecked forward left in the model may be NaN, so that is not put back.
            undo_rng() if is_late and not is_overflow else first_run.restore()
            if unhealed is not None and drop is not None and not is_overflow:
                unhealed.restore()

    def _diagnose(
        self, unchecked: _Unchecked, outcome: Outcome, is_late: bool, unhealed: DroppedStep | None
    ) -> DroppedStep | None:
        runtime, ranks, calls = self.runtime, self.runtime.ranks, unchecked.calls
        is_forward = not math.isfinite(outcome.loss) and outcome.error is None
        if damage := runtime.drops.find_nonfinite_state(ranks):
            return damage
        if drop := ranks.first(unhealed):
            return (
                self._unless_only_the_scale(drop, unchecked, outcome) if drop.in_fp32_too else drop
            )
        redo = self._redo_on_all_ranks()
        usable = all(each is not None and each.is_usable() for each in unchecked.surrogates)
        can_redo = ranks.all(usable and (unchecked.is_linear or not is_forward))
        if redo is not None and can_redo and (is_late or not is_forward):
            drop = self._redo_batches(redo, outcome)
            self.healed_late |= is_late and drop is None
            return drop
        if is_late and (drop := ranks.first(self._healer.heal_late(calls))):
            if drop.in_fp32_too:
                drop = self._unless_only_the_scale(drop, unchecked, outcome)
            return drop if drop.is_overflow else self._check_weights() or drop
        if is_forward:
            unseen = ranks.all(not calls)
            cause = messages.NO_CALL_SEEN if unseen else messages.IN_USER_CODE.format("loss")
            return self._unless_only_the_scale(DroppedStep("skip", cause), unchecked, outcome)
        last = unchecked.surrogates[-1]
        alike = len(set(ranks.gather(last and len(last.calls)))) == 1
        return self._faults.diagnose(outcome, last if alike else None, self.undo)

    def _unless_only_the_scale(
        self, drop: DroppedStep, unchecked: _Unchecked, outcome: Outcome
    ) -> DroppedStep:
        """A loss that is NaN but harmless may have met with an overflow of the scale."""
        if outcome.error or not self._faults.is_only_the_scale(unchecked.surrogates, self.undo):
            return drop
        self.runtime.harmless_losses.add(self.runtime.run.step, outcome.loss)
        self._healer.excuse(unchecked.calls)
        return OVERFLOW

    def _redo_batches(self, redo: Replay, failed: Outcome) -> DroppedStep | None:
        verdict = triage(self.runtime, redo, failed, sequel=lambda _: ", and the batch was redone")
        if isinstance(verdict, DroppedStep):
            return verdict
        self._is_scaled = True
        self.note(verdict)
        return None


def _is_plain(loss: Tensor, args: Any, kwargs: Any) -> bool:
    return not args and kwargs.keys() <= {"retain_graph"} and loss.numel() == 1
