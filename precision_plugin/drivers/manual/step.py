"""A training step that does its own backwards and optimizer steps, in a function that we can call.

A backward that overflows the loss scale only costs the step of its optimizer, as in stock. One that
needs a diagnosis unwinds the function, which is then run again: see [Note: unwinding].
"""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from precision_plugin.base import error_kinds
from precision_plugin.base.patches import NO_CONTEXT
from precision_plugin.drivers.manual.later_evaluation import evaluate_again
from precision_plugin.drivers.manual.unwinding import (
    Dropped,
    Failed,
    Progress,
    Suspected,
    capture_requires_grad,
)
from precision_plugin.healing.auditor import AuditedPass
from precision_plugin.healing.failsafe import Means
from precision_plugin.numerics import gradients, norms
from precision_plugin.replay.inputs import Inputs
from precision_plugin.replay.outcome import SOUND, Outcome, run_checked
from precision_plugin.replay.replay import MicroBatch, Replay, scaled
from precision_plugin.replay.replaying import catch_up, replaying
from precision_plugin.replay.undo import Undo, chain_undo
from precision_plugin.reporting import messages
from precision_plugin.rollback.dropped_step import DroppedStep
from precision_plugin.training.overflows import OVERFLOW
from precision_plugin.training.run import Run
from precision_plugin.training.step import Step
from precision_plugin.training.step_healer import Verdict
from precision_plugin.training.triage import UNDIAGNOSED
from precision_plugin.training.update import ClosureUpdate


class _Updates(Enum):
    """What has become of the function's optimizer steps so far."""

    NONE = auto()
    ONLY_OVERFLOWS = auto()
    SOME_APPLIED = auto()


class _Owed(NamedTuple):
    """The backward that the function was unwound from, until it has been made again."""

    outcome: Outcome
    as_stock: bool = False
    """Whether its diagnosis was to leave it as stock would."""


class ManualStep(Step):
    """The adapter routes the function's backwards to `backward`, and its steps to `step`."""

    def __init__(
        self,
        run: Run,
        function: Callable[[], Any],
        values: Mapping[str, Any],
        capture_schedule: Callable[[], Undo],
    ) -> None:
        """`capture_schedule` covers what follows an optimizer step: schedulers and counters."""
        run.begin_step()
        super().__init__(run.counters.scale.value)
        self._run, self._function = run, function
        self._inputs = Inputs(values, run.batch_history)
        self._capture_schedule, self._undo_schedule = capture_schedule, capture_schedule()
        self._is_audited = run.audit_times.is_due(run.audit_times.of_loss_function)
        self._point = run.isolation.capture(learn=self._is_audited, stepped=run.state.optimized())
        self.undo_effects, self.undo_rng = (
            self._point.restore_statistics,
            run.isolation.capture_rng(),
        )
        self._undo_flags = capture_requires_grad(run.state.trained.values())
        self.progress = Progress(run.state, run.updater)
        self._updates = _Updates.NONE
        self._owed: _Owed | None = None
        self._audit: AuditedPass | None = None
        """Watches the function up to the end of its first backward."""
        self._raised_under_audit: Exception | None = None
        self._has_new_loss = False
        """Whether there has been a backward since the last optimizer step."""
        self._is_evaluating_again = False
        """Whether an optimizer has called its closure once already, in the present update."""
        self._result: Any = None

    def execute(self) -> tuple[Any, bool]:
        """Return the function's result, and whether it ran to its end."""
        try:
            if not self._run_to_the_end():
                return None, False
        except BaseException as error:
            self._run.ledger.clean_up_after(error, self.undo_effects, self._undo_flags)
            raise
        self._inputs.note_edits()
        if self._updates is not _Updates.NONE:
            self.drop = OVERFLOW if self._updates is _Updates.ONLY_OVERFLOWS else None
            self._run.ledger.count(self)
        return self._result, True

    def backward(self, loss: Tensor, backpropagate: Callable[[Tensor], object]) -> None:
        """Add the unscaled gradients of `loss`, unless they need a diagnosis."""
        self.progress.stop_a_probe_at(loss)
        run = self._run
        weights, scale = run.updater.unscaled_weights(), run.counters.scale.value
        run.ranks.sync()
        run.overflows.discard_leftovers()
        earlier = gradients.copy(weights)
        try:
            gradients.multiply(weights, scale)
            with run.precision.outside_autocast(), self._auditing_backward(loss, scale):
                backpropagate(scaled(loss, scale))
            run.ranks.meet_before_reading()
            outcome = Outcome(*norms.read(run.ranks, [loss.detach().sum()], weights))
            if self.progress.is_live:
                self._check(outcome)
                catch_up()
            gradients.multiply(weights, 1 / scale)
        except BaseException:
            run.state.discard_gradients()
            gradients.put_back(earlier)
            raise
        if self._is_evaluating_again:
            return
        if self.progress.is_live:
            self.note(outcome, run.counters.scale.value)
            self._has_new_loss = True
        self.progress.advance()

    def step(
        self,
        optimizer: Hashable,
        closure: Callable[[], Any],
        before_update: Callable[[], None],
        update: Callable[[Callable[[], Any]], Any],
    ) -> Any:
        """Have `update` step `optimizer`. It must call the function that it is given.

        That function runs `closure`, which may hold backwards, and then `before_update`.
        """
        run, progress = self._run, self.progress
        made = [] if progress.is_live else [closure()]  # it may hold the backward that failed
        if not progress.is_live:
            progress.advance()
            return made[0]
        under_way = run.updater.with_closure()

        def evaluate() -> Any:
            result = made.pop() if made else self._evaluate(closure, under_way)
            if self._has_new_loss:
                self._has_new_loss = False
                run.ledger.check_divergence(self, optimizer)
            if self.drop is not None:
                under_way.abandon(self.drop)
            self._is_evaluating_again = True
            before_update()
            if run.overflows.spoils(optimizer):
                under_way.abandon(run.drops.escalate(OVERFLOW))
            under_way.proceed()
            return result

        try:
            result = under_way.run(lambda: update(evaluate))
        finally:
            self._is_evaluating_again = False
        self._count_update(optimizer, under_way.drop)
        progress.advance()
        return result

    def _evaluate(self, closure: Callable[[], Any], under_way: ClosureUpdate) -> Any:
        run = self._run
        try:
            if not self._is_evaluating_again:
                return closure()
            weights = run.updater.unscaled_weights()
            return evaluate_again(closure, weights, run.state, run.isolation, run.counters, run.log)
        except Failed:
            if not (self._is_evaluating_again or under_way.has_begun):
                raise
            # No replay can get back to the middle of an update.
            under_way.abandon(DroppedStep("skip", messages.LATER_EVALUATION))

    def _count_update(self, optimizer: Hashable, drop: DroppedStep | None) -> None:
        if drop is None:
            self._run.counters.update_scale(overflowed=False)
            self._updates = _Updates.SOME_APPLIED
        elif drop.is_overflow:
            self._run.overflows.drop_step(optimizer)
            if self._updates is _Updates.NONE:
                self._updates = _Updates.ONLY_OVERFLOWS
        else:
            self.drop = drop
            raise Dropped

    def _check(self, outcome: Outcome) -> None:
        """Note what a backward means for the optimizers' steps, or unwind the function."""
        run, as_stock = self._run, self._owed is not None and self._owed.as_stock
        self._owed = None
        if (error := self._raised_under_audit) is not None:  # and unwatched it got this far
            self._raised_under_audit = None
            run.auditor.note_failure(error, run.ranks)
        # An infinite loss has probably overflowed. A NaN is not worth unwinding a sound step for.
        is_settled = as_stock or not math.isinf(outcome.loss)
        if outcome.gradients_ok and (is_settled or run.triage.without_replay(outcome) is outcome):
            if not outcome.ok:
                run.harmless_losses.add(run.counters.step, outcome.loss)
            run.overflows.forget()
            return
        verdict = run.triage.as_stock(outcome) if as_stock else run.triage.without_replay(outcome)
        if not isinstance(verdict, DroppedStep):
            raise Failed(outcome)
        if not verdict.is_overflow:
            self.drop = verdict
            raise Dropped
        run.overflows.note()

    # Running the function, as often as it takes.

    def _run_to_the_end(self) -> bool:
        """Returns False if the step is lost."""
        run, context = self._run, NO_CONTEXT
        if self._is_audited:
            self._audit = run.audit_times.begin_loss_function(self._replay())
        while True:
            try:
                with context:
                    outcome = run_checked(run.tree, run.ranks, self._run_once, self._may_be_ours)
            except Suspected as suspected:
                self._test_suspects(suspected)
            except Dropped:
                run.ledger.count(self, self._undo_state)
                return False
            else:
                if outcome.ok:
                    return True
                if not self._triage(outcome):
                    return False
            context = replaying()

    def _run_once(self) -> Outcome:
        self.progress.begin_run()
        try:
            with self._audit.watching() if self._audit else NO_CONTEXT:
                self._result = self._function()
        except Failed as failure:
            return failure.outcome
        except Exception as error:
            self._raised_under_audit = error if self._audit is not None else None
            raise
        finally:
            if self._audit is not None:  # it got to no backward
                self._run.auditor.postpone(self._audit)
                self._audit = None
            self._point.end_first_run()
        self._run.ranks.sync()
        return SOUND

    def _may_be_ours(self, error: Exception) -> bool:
        """Whether an exception may come from half precision, an audit or running it again."""
        if self._owed is not None:
            return error_kinds.is_survivable(error)
        is_audits = self._raised_under_audit is not None and error_kinds.is_out_of_memory(error)
        return is_audits or error_kinds.may_be_precision(error)

    @contextmanager
    def _auditing_backward(self, loss: Tensor, scale: float) -> Iterator[None]:
        if (audit := self._audit) is None:
            yield
            return
        audit.note_result(loss)
        with audit.watching(scale):
            yield
        self._run.ranks.meet_before_reading()
        self._audit, measurement = None, audit.measurement()
        audit.close()
        if self._run.auditor.needs_replays(audit, measurement, self._run.ranks):
            raise Suspected(audit, measurement)

    def _test_suspects(self, suspected: Suspected) -> None:
        self.progress.hold_gradients()
        replay, schedule = self._replay(), suspected.audit.schedule
        self._run.auditor.examine(schedule, suspected.measurement, replay, backward=True)
        self._owed = _Owed(SOUND)
        self._start_again(replay)

    def _triage(self, failed: Outcome) -> bool:
        """Get ready to run the function again, or else return False, with the step ended."""
        run, has_stepped = self._run, self._updates is not _Updates.NONE
        self.progress.hold_gradients()
        keep_schedule = self._capture_schedule() if has_stepped else self._undo_schedule
        replay = self._replay()
        verdict = self._after_error(failed, replay) if failed.error else None
        if verdict is None:
            verdict = run.triage.judge(replay, failed)
            as_stock = verdict is failed or verdict == OVERFLOW
            self._owed = None if failed.error else _Owed(failed, as_stock)
            verdict = SOUND if as_stock else verdict
        if isinstance(verdict, Outcome):
            self._start_again(replay)
            return True
        if verdict.is_overflow:  # the function cannot be run again, so all of it is dropped
            chain_undo(run.state.discard_gradients, self._undo_state, keep_schedule)()
            run.overflows.drop_step()
        self.drop = verdict
        run.ledger.count(self, self._undo_state, keep_schedule)
        return False

    def _after_error(self, failed: Outcome, replay: Replay) -> Verdict | None:
        """Deal with an exception that may be our doing. An outcome means "run it again"."""
        run, error = self._run, failed.error
        assert error is not None
        was_watched = not run.ranks.all(self._raised_under_audit is None)
        self._raised_under_audit = error
        if was_watched and run.auditor.may_have_caused(error, replay, backward=True):
            return SOUND
        self._raised_under_audit = None
        if self._owed is None:
            return None
        # The first run got further than this, so it is running it again that has failed.
        owed = self._owed.outcome
        if owed.ok and run.auditor.withdraw(error, run.ranks):
            return SOUND
        run.failsafe.note_failure(Means.REPLAY, error)
        return UNDIAGNOSED if owed.gradients_ok else run.triage.as_stock(owed)

    def _undo_state(self) -> None:
        self._point.restore()
        self._undo_flags()

    def _replay(self) -> Replay:
        rewind = chain_undo(
            self._run.state.discard_gradients, self._undo_state, self._undo_schedule
        )
        batch = MicroBatch(
            partial(self.progress.probe, self._function), self._inputs, self.undo_rng
        )
        return self._run.replay([batch], rewind)

    def _start_again(self, replay: Replay) -> None:
        chain_undo(replay.rewind, self.undo_rng)()
        self._inputs.restore()
