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
from dataclasses import replace
from enum import Enum, auto
from typing import Any

from torch import Tensor

from precision_plugin.base import error_kinds
from precision_plugin.base.ranks import ALONE
from precision_plugin.drivers.user_loop.backward_audit import BackwardAudit
from precision_plugin.drivers.user_loop.backward_faults import BackwardFaultTracker
from precision_plugin.drivers.user_loop.backwards import Redo, Unchecked
from precision_plugin.drivers.user_loop.call_healer import CallHealer
from precision_plugin.drivers.user_loop.loss_graph import LossGraph
from precision_plugin.drivers.user_loop.surrogate import SurrogateLoss
from precision_plugin.drivers.user_loop.window_triage import WindowTriage, confirm_promotions
from precision_plugin.numerics import gradients
from precision_plugin.replay.replay import Outcome, run_checked, scaled
from precision_plugin.reporting import messages
from precision_plugin.rollback.dropped_step import DroppedStep
from precision_plugin.training.auditor import Conclusion
from precision_plugin.training.run import Runtime
from precision_plugin.training.step import Attempt
from precision_plugin.training.triage import without_replay


class Position(Enum):
    """What a framework knows of a backward's place in the accumulation."""

    UNKNOWN = auto()
    EARLY = auto()
    HIDDEN = auto()
    """Early, and no code of the user's will look at the gradients."""
    LAST = auto()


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
        self._unchecked = Unchecked()
        self._is_scaled = self._any_healed = self._all_audited = False
        self._plan = runtime.regions.plan
        self._redo = Redo(runtime, self.undo_effects)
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
        self.loss, self.batches = self._total, self._redo.batches if self._redo.is_whole else None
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
            self._redo.is_whole = self.backwards == 1 and not self.awaits_check
            self._redo.carried = [] if self.awaits_check else gradients.copy(weights)
            self._redo.batches = None if self.awaits_check else []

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
        if surrogate is not None and complete and self._redo.batches is not None:
            self._redo.batches += [surrogate.micro_batch(call, for_real=True) for call in calls]
        else:
            self._redo.batches = None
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
        outcome = raised or self.run(
            lambda: self._read(self._redo.measured()), error_kinds.may_be_the_audits
        )
        # Only its gradients can judge a loss, and DeepSpeed and FSDP keep the early ones hidden.
        may_be_hidden = position is not Position.LAST and not runtime.gradients_survive_replays
        if may_be_hidden and outcome.gradients_ok and not outcome.ok:
            return False
        if outcome.error is not None:
            outcome = self._after_error(outcome)
        unchecked, self._unchecked = self._unchecked, Unchecked()
        if self._all_audited and outcome.ok and not self._any_healed:
            outcome = self._conclude_audit(weights, outcome)
        else:
            self._audit.postpone()
        self._audit.watched = None
        self.note(outcome)
        earlier, self._total = self._total, self._total + outcome.loss
        if not self.is_lost and self._any_healed:
            self.drop = confirm_promotions(self._redo) or self.drop
        with_gradients = [weight for weight in weights if weight.grad is not None]
        if not self.is_lost:
            self.drop = self._judge(unchecked, outcome, with_gradients)
            if self.drop is None and self.healed_late and not outcome.ok:
                self._total = self.loss if self._redo.is_whole else earlier + self.loss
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
        found = self._audit.after_error(failed, self._redo, self._unchecked, self.backwards == 1)
        if isinstance(found, DroppedStep):
            self.drop = found
        return found if isinstance(found, Outcome) else failed

    def _read(self, measured: Sequence[gradients.HasGradient]) -> Outcome:
        """One host read, and one collective."""
        runtime, unchecked, size = self.runtime, self._unchecked, self.runtime.ranks.size
        if (error := unchecked.error) is not None:
            unchecked.error = None
            raise error
        loss, norm = gradients.read(ALONE, unchecked.losses, measured)
        norm = math.nan if any(call.has_lost_graph for call in unchecked.calls) else norm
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
        redo, survive = self._redo.on_all_ranks(), runtime.gradients_survive_replays
        if redo is None and not survive:
            self._audit.postpone()
            return outcome
        conclusion = self._audit.settle(self._redo.of([watched.batch]))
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

    def _judge(
        self, unchecked: Unchecked, outcome: Outcome, with_gradients: list[Tensor]
    ) -> DroppedStep | None:
        """Return why the step is dropped, or None if sound gradients are in place."""
        runtime = self.runtime
        # A loss that is finite has masked whatever NaN the calls returned.
        if outcome.gradients_ok or (outcome.forward_ok and runtime.run.scale.is_dynamic):
            self._healer.excuse(unchecked.calls)
        if outcome.gradients_ok:
            is_new = not (outcome.ok or runtime.harmless_losses.includes(outcome.loss))
            if is_new and math.isinf(outcome.loss) and not runtime.checks_each_call:
                runtime.be_wary()  # a call may have overflowed, and would be healed next time
            elif is_new:
                fault = next((call.drop for call in unchecked.calls if call.drop), None)
                runtime.harmless_losses.add(runtime.run.step, outcome.loss, fault)
            # After an overflow the user has zeroed them, unless they were out of reach.
            return None if runtime.state.visible() else self.drop
        if self.has_overflowed and outcome.forward_ok:
            return self.drop
        if isinstance(verdict := without_replay(runtime, outcome), DroppedStep):
            return verdict
        diagnosis = WindowTriage(self._healer, self._faults, self._redo, unchecked, outcome)
        if diagnosis.unhealed is not None and self.backwards == len(unchecked.calls) == 1:
            self.undo_rng = diagnosis.unhealed.undo_rng
        if isinstance(found := diagnosis.run(), Outcome):
            self._is_scaled, self.healed_late = True, self.healed_late or diagnosis.is_late
            self.note(found)
            return None
        if found.is_overflow:
            runtime.state.discard_gradients()
            gradients.fill_with_nan(with_gradients)
        return found


def _is_plain(loss: Tensor, args: Any, kwargs: Any) -> bool:
    return not args and kwargs.keys() <= {"retain_graph"} and loss.numel() == 1
