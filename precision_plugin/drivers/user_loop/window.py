"""The backwards of one optimizer step in a loop that the user owns.

[Note: checking backwards]
A check reads the device, asks the other ranks, and triages what is not finite. By default each
backward has one. These backwards leave it to a later one, or to the step:

- any but the last, with `check="step"`
- one whose gradients no user code can see
- one that DDP does not average
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from precision_plugin.base import error_kinds
from precision_plugin.base.patches import NO_CONTEXT
from precision_plugin.base.ranks import ALONE
from precision_plugin.drivers.user_loop.backward_audit import BackwardAudit
from precision_plugin.drivers.user_loop.backward_faults import BackwardFaults
from precision_plugin.drivers.user_loop.backwards import Options, Redo, Scaled, Unchecked
from precision_plugin.drivers.user_loop.calls import LoopCalls
from precision_plugin.drivers.user_loop.loss_code import Recording
from precision_plugin.drivers.user_loop.loss_graph import LossGraph
from precision_plugin.drivers.user_loop.step_gradients import StepGradients
from precision_plugin.drivers.user_loop.surrogate import SurrogateLoss
from precision_plugin.drivers.user_loop.window_triage import WindowTriage, confirm_promotions
from precision_plugin.numerics import gradients, norms
from precision_plugin.replay.outcome import SOUND, Outcome, run_checked
from precision_plugin.replay.replay import scaled
from precision_plugin.replay.undo import Undo
from precision_plugin.reporting import messages
from precision_plugin.rollback.dropped_step import DroppedStep
from precision_plugin.training.overflows import OVERFLOW
from precision_plugin.training.run import Run
from precision_plugin.training.step import Step


class Position(Enum):
    """What a framework knows of a backward's place in the accumulation."""

    UNKNOWN = auto()
    EARLY = auto()
    HIDDEN = auto()
    """Early, and no code of the user's will look at the gradients."""
    LAST = auto()


class _News(NamedTuple):
    """What a check has heard from all the ranks, besides the loss and the norm."""

    any_healed_a_call: bool = False
    all_watched_a_backward: bool = False


_NO_NEWS = _News()


class Window(Step):
    """Checks and unscales the gradients of its backwards, and redoes the calls if it can."""

    def __init__(self, run: Run, calls: LoopCalls, faults: BackwardFaults) -> None:
        run.begin_step()
        super().__init__(run.counters.scale.value)
        self._run, self._calls, self._faults = run, calls, faults
        self.has_statistics = False
        self._redo = Redo(run.state, run.updater, run.isolation, run.precision)
        self._plan = run.precision.regions.plan
        self.backwards = 0
        self.healed_late = False
        """Whether the user has been given a loss that is not the one which was trained on."""
        self.has_begun_again = False
        """Whether the gradients were edited or thrown away between two of its backwards."""
        self.is_given_up = False
        """Whether the user has gone on to another step, without asking for this one's update."""
        self.weights_are_spoilt = False
        """Whether the user has moved them by gradients that were not finite, as SAM would."""
        self._total = 0.0
        """The sum of the losses that have been checked."""
        self._unchecked = Unchecked()
        self._audit: BackwardAudit | None = None
        self._news = _NO_NEWS
        self.gradients = StepGradients(run.counters)

    @property
    def awaits_check(self) -> bool:
        return bool(self._unchecked.losses)

    def save_statistics(self) -> Undo:
        """Call before the step's first forward. Later calls change nothing."""
        if not self.has_statistics:
            self.has_statistics = True
            self.undo_effects = self._redo.undo_effects = self._run.isolation.capture_statistics()
        return self.undo_effects

    def known_finite(self, weights: Sequence[Tensor]) -> bool:
        is_measured = self.norm < norms.LARGEST_NORM
        return is_measured and self.gradients.are_known_finite(weights)

    def backward(
        self,
        loss: Tensor,
        graph: LossGraph,
        recording: Recording | None,
        position: Position,
        given: Scaled | None,
        options: Options,
    ) -> None:
        """Add the gradients of `loss`, or set `drop`."""
        run, self.backwards = self._run, self.backwards + 1
        self.save_statistics()
        if self.is_lost or self.weights_are_spoilt:
            if recording is not None:
                recording.give_up_audit()
            self._go_through_motions(loss, given, options)
            return
        weights = run.updater.unscaled_weights()
        users_scale = 1.0 if given is None else given.scale
        is_another_scale = users_scale != self.gradients.users_scale
        self.gradients.users_scale = users_scale
        self.has_begun_again |= self._note_edits(weights) and self.backwards > 1
        if is_another_scale and self.backwards > 1:  # a redo has only one
            self._redo.batches = None
        self.gradients.scale(weights)
        stays_on_rank = run.ranks.size > 1 and run.tree.wrappers.backward_stays_on_rank
        raised = self._backpropagate(loss, graph, recording, stays_on_rank, given, options)
        is_due = raised is not None or self._is_due_for_a_check(position, stays_on_rank)
        if is_due and self._check(weights, raised, position):
            return
        if self._user_may_look(position):
            self.gradients.unscale(weights)
        self.gradients.take_note(weights)

    def adopt_gradients(self, users_scale: float) -> None:
        """Stand for a backward that was not seen. There is no loss, and nothing to replay."""
        run = self._run
        self.backwards, self._total, self._redo.batches = 1, math.nan, None
        self.scale, weights = users_scale, run.state.visible()
        self.norm = norms.read(run.ranks, (), weights)[1] / users_scale
        if not run.ranks.all(not run.promotions.provisional):
            self.drop = confirm_promotions(self._redo, run.triage.step_healer)
        if math.isfinite(self.norm):
            self.gradients.note_finite(weights)
            run.overflows.forget()
        elif self.drop is None:
            skip = DroppedStep("skip", messages.GRADIENTS_SET_BY_HAND)
            damage = run.drops.find_nonfinite_state(run.ranks)
            self.drop = damage or (OVERFLOW if users_scale != 1 else skip)
            if self.has_overflowed:
                run.overflows.note()

    def forget_backward(self) -> None:
        """One has raised. What it and those before it have added stays, as in stock."""
        self._unchecked, self._redo.batches = Unchecked(), None
        if self._audit is not None:
            self._audit.postpone()
        self._audit, self.gradients.are_scaled = None, False

    def check(self) -> None:
        """Make the check that was put off. The gradients are then unscaled."""
        self._note_edits(weights := self._run.updater.unscaled_weights())
        self._check(weights, None, Position.LAST)

    def measure(
        self, max_norm: float | None, is_fresh: bool, optimizer: Any = None
    ) -> tuple[float, float | Tensor]:
        """Call at the step. Return the gradients' norm, and the factor that clips them.

        `is_fresh` says that no code of the user's has run since the check.
        """
        run = self._run
        self.loss = self._total
        self.batches = self._redo.batches if self._redo.is_whole_step else None
        if self.drop is None:
            norm, is_stale = self._norm_at_step(max_norm, is_fresh)
        elif self.has_overflowed and not run.overflows.spoils(optimizer):  # they were another's
            self.drop, self.norm = None, run.overflows.norm_of(optimizer)
            norm, is_stale = self.norm, False
        else:
            return math.nan, 1.0
        if not math.isfinite(norm):
            self.drop = DroppedStep("skip", messages.EDITED_GRADIENTS)
        if max_norm is None or self.drop is not None:
            return norm, 1.0
        weights = run.state.in_model_order()
        return norm, norms.unscale_and_clip_factor(weights, norm, max_norm, is_stale=is_stale)

    def _go_through_motions(self, loss: Tensor, given: Scaled | None, options: Options) -> None:
        """The step will not be applied. The user's own backward may have other models to serve."""
        run = self._run
        run.ranks.meet_before_reading()
        self._total += norms.read(run.ranks, [loss.detach().sum()])[0]
        if given is not None or not self.is_lost:
            root = loss if given is None else given.root
            run.state.backpropagator(False)(root, *options.args, **options.kwargs)
            gradients.fill_with_nan(each for each in run.state.visible() if each.grad is not None)

    def _is_due_for_a_check(self, position: Position, stays_on_rank: bool) -> bool:
        counters = self._run.counters
        if (
            counters.expects_a_fault
            or self._faults.is_expected
            or self._calls.loss_code.expects_a_fault
        ):
            return True
        if stays_on_rank or position is Position.HIDDEN:
            return False
        return position is Position.LAST or counters.checks_each_call

    def _user_may_look(self, position: Position) -> bool:
        """With `check="step"` they have agreed not to, between the backwards of one step."""
        if position is Position.EARLY:
            return self._run.counters.checks_each_call
        return position is not Position.HIDDEN

    def _norm_at_step(self, max_norm: float | None, is_fresh: bool) -> tuple[float, bool]:
        """Also return whether an edit through `.data` may have changed it unseen."""
        run, ranks, weights = self._run, self._run.ranks, self._run.state.visible()
        is_ours = not (weights and run.updater.outside_optimizers())  # those are in our norm too
        if is_fresh and is_ours:
            return self.norm, False
        is_known = is_ours and self.known_finite(weights)
        if is_known and ranks.size == 1:
            return self.norm, True
        needs_no_read = is_known and (max_norm is None or not weights)
        own = self.norm if needs_no_read else norms.read(ALONE, (), weights)[1]
        return math.sqrt(ranks.all_reduce_sum(own * own)[0] / ranks.size), False

    def _note_edits(self, weights: list[Tensor]) -> bool:
        """A replay could not make edited gradients again, so keep a copy if they are sound."""
        if are_edited := self.gradients.take_note(weights):
            self._redo.is_whole_step = self.backwards == 1 and not self.awaits_check
            self._redo.carried = [] if self.awaits_check else self.gradients.copy(weights)
            self._redo.batches = None if self.awaits_check else []
        return are_edited

    def _backpropagate(
        self,
        loss: Tensor,
        graph: LossGraph,
        recording: Recording | None,
        stays_on_rank: bool,
        given: Scaled | None,
        options: Options,
    ) -> Outcome | None:
        """Return the outcome if there was an exception, and all the ranks know of it."""
        run, scale, (args, kwargs) = self._run, self._run.counters.scale, options
        is_audited = any(call.audit for call in graph.calls) or bool(recording and recording.audit)
        is_plain = not args and kwargs.keys() <= {"retain_graph"} and loss.numel() == 1
        is_worth_noting = graph.complete or is_audited or self._faults.wants_gradients
        self._calls.loss_code.exists = not (graph.complete and graph.is_linear)
        tape = recording.tape if recording and is_plain and self._calls.loss_code.exists else None
        self._unchecked.tape = tape if tape and tape.is_playable and not self.awaits_check else None
        surrogate, noting, watching = None, NO_CONTEXT, NO_CONTEXT
        if is_plain and graph.outputs and is_worth_noting:
            replayed = partial(self._redo.backward, run.state.backpropagator(True))
            surrogate = SurrogateLoss(graph, run.autocast, replayed)
            noting = surrogate.noting(loss, scale.value, scale.lowest < 1 and scale.is_suspect)
        if is_audited:
            self._audit = self._audit or self._new_audit()
            watching = self._audit.watching(
                loss, graph.calls, surrogate, recording, self._unchecked.tape, scale.value
            )
        self._remember(loss, graph, surrogate)

        def work() -> Outcome:
            with noting, watching:
                root = scaled(loss, scale.value) if given is None else given.root
                run.state.backpropagator(False)(root, *args, **kwargs)
            return SOUND

        replayable = error_kinds.may_be_the_audits if is_audited else error_kinds.may_be_precision
        outcome = run_checked(run.tree, ALONE if stays_on_rank else run.ranks, work, replayable)
        if stays_on_rank:
            self._unchecked.error = self._unchecked.error or outcome.error
        return None if stays_on_rank or outcome.error is None else outcome

    def _remember(self, loss: Tensor, graph: LossGraph, surrogate: SurrogateLoss | None) -> None:
        unchecked, redo, calls = self._unchecked, self._redo, graph.calls
        # DDP averages once for each backward, so calls that share one cannot be redone apart.
        is_complete = graph.complete and (self._run.ranks.size == 1 or len(calls) == 1)
        if surrogate is not None and is_complete and redo.batches is not None:
            redo.batches += [surrogate.micro_batch(call, for_real=True) for call in calls]
            unchecked.is_linear &= not self._calls.loss_code.exists
        else:
            redo.batches = None
        unchecked.losses.append(loss.detach().sum())  # a copy, since the user may edit theirs
        unchecked.calls += calls
        unchecked.surrogates.append(surrogate)

    def _check(self, weights: list[Tensor], raised: Outcome | None, position: Position) -> bool:
        """Returns False if the verdict must wait for a later backward."""
        run = self._run
        outcome = raised or run_checked(
            run.tree, run.ranks, self._read, error_kinds.may_be_the_audits
        )
        is_ok = outcome.ok
        # Only its gradients can judge a loss, and DeepSpeed and FSDP keep the early ones hidden.
        is_in_doubt = not is_ok and outcome.gradients_ok and position is not Position.LAST
        if is_in_doubt and not run.state.gradients_survive_replays:
            return False
        if outcome.error is not None:
            outcome = self._after_error(outcome)
        unchecked, self._unchecked = self._unchecked, Unchecked()
        if self._audit is not None:
            outcome = self._end_audit(self._audit, weights, outcome)
        self.note(outcome, run.counters.scale.value)
        earlier, self._total = self._total, self._total + outcome.loss
        if self._news.any_healed_a_call and not self.is_lost:
            self.drop = confirm_promotions(self._redo, run.triage.step_healer) or self.drop
        self._act_on(unchecked, outcome, weights, earlier)
        return True

    def _act_on(
        self, unchecked: Unchecked, outcome: Outcome, weights: list[Tensor], earlier: float
    ) -> None:
        """`earlier` is the sum of the losses that were checked before these."""
        run = self._run
        if outcome.ok and self.drop is None:
            self._calls.excuse(unchecked.calls)  # the loss has masked whatever NaN they returned
        else:
            self._triage(unchecked, outcome, weights)
            if self.drop is None and self.healed_late and not outcome.ok:
                self._total = self.loss if self._redo.is_whole_step else earlier + self.loss
            if self.is_lost:
                return
        self.gradients.unscale(weights)
        self.gradients.take_note(weights, are_finite=self.drop is None)
        if self.drop is None:
            run.overflows.forget()
        else:
            run.overflows.note()

    def _read(self, with_gradients: bool = True) -> Outcome:
        """One wait for the device, and one collective."""
        run, unchecked, size = self._run, self._unchecked, self._run.ranks.size
        if (error := unchecked.error) is not None:
            unchecked.error = None
            raise error
        run.ranks.meet_before_reading()
        measured = self._redo.measured() if with_gradients else ()
        loss, norm = norms.read(ALONE, unchecked.losses, measured)
        if any(call.has_lost_graph for call in unchecked.calls):
            norm = math.nan
        norm *= self.gradients.to_scaled
        was_watched = self._audit is not None and self._audit.has_watched
        loss, squares, healed, watched = run.ranks.all_reduce_sum(
            loss, norm * norm, bool(run.promotions.provisional), was_watched
        )
        self._news = _News(healed > 0, watched == size) if healed or watched else _NO_NEWS
        return Outcome(loss / size, math.sqrt(squares / size))

    def _new_audit(self) -> BackwardAudit:
        return BackwardAudit(self._run.auditor, self._redo, self._calls.loss_code)

    def _after_error(self, failed: Outcome) -> Outcome:
        """A backward has raised, which may be our doing."""
        run = self._run
        failed.loss = self._read(with_gradients=False).loss
        # A checkpoint cannot recompute a forward whose dtypes a later call has changed.
        same_plan = run.ranks.all(run.regions.plan == self._plan)
        if str(failed.error).startswith("torch.utils.checkpoint: ") and not same_plan:
            self.drop = DroppedStep("skip", messages.PROMOTED_TOO_LATE)
            return failed
        audit = self._audit or self._new_audit()
        found = audit.after_error(failed, self._unchecked.surrogates[-1], self.backwards == 1)
        if isinstance(found, DroppedStep):
            self.drop = found
            return failed
        return found

    def _end_audit(self, audit: BackwardAudit, weights: list[Tensor], outcome: Outcome) -> Outcome:
        """If the gradients cannot be made again, a promotion counts from the next backward."""
        self._audit, counters = None, self._run.counters
        if self._news.any_healed_a_call or not (self._news.all_watched_a_backward and outcome.ok):
            audit.postpone()
            return outcome
        scale = counters.scale.value
        if (redone := audit.conclude(is_only_backward=self.backwards == 1)) is not None:
            self.gradients.are_scaled = True
            return replace(redone, loss=outcome.loss)
        rise = counters.scale.value / scale
        gradients.multiply(weights, rise if self.gradients.are_scaled else 1)
        return Outcome(outcome.loss, outcome.norm * rise)

    def _triage(self, unchecked: Unchecked, outcome: Outcome, weights: list[Tensor]) -> None:
        """Set `drop`, or have sound gradients in place. Those of a lost step are left as NaN."""
        run = self._run
        with_gradients = [weight for weight in weights if weight.grad is not None]
        triage = WindowTriage(run.triage, self._calls, self._faults, self._redo, unchecked, outcome)
        if not self.is_lost and triage.needs_replays(self):
            if triage.unhealed is not None and self.backwards == len(unchecked.calls) == 1:
                self.undo_rng = triage.unhealed.undo_rng
            found = triage.diagnose(is_only_backward=self.backwards == 1)
            if isinstance(found, Outcome):
                self.drop, self.gradients.are_scaled = None, True
                self.healed_late |= triage.is_late or not outcome.forward_ok
                self.note(found, run.counters.scale.value)
                return
            self.drop = found
            if found.is_overflow:
                run.state.discard_gradients()
                gradients.fill_with_nan(with_gradients)
        if self.is_lost:
            run.state.discard_gradients()
            protected = set(run.state.visible())
            gradients.fill_with_nan(weight for weight in with_gradients if weight in protected)
