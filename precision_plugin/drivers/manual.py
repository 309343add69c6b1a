"""A training step that does its own backwards and optimizer steps, in a function that we can call.

A backward that overflows the loss scale only costs the step of its optimizer, as in stock. When
one needs a diagnosis, the function is unwound, diagnosed by running it up to that backward, and
then run again. On the way back, optimizer steps that were already taken are not taken twice.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

from torch import Tensor

from precision_plugin.base import error_kinds
from precision_plugin.drivers.later_evaluation import evaluate_again
from precision_plugin.drivers.unwinding import (
    Dropped,
    Failed,
    Reached,
    Suspected,
    capture_requires_grad,
)
from precision_plugin.healing.failsafe import Means
from precision_plugin.numerics import gradients
from precision_plugin.replay.inputs import Inputs
from precision_plugin.replay.replay import MicroBatch, Outcome, Replay, scaled
from precision_plugin.replay.replaying import catch_up, replaying
from precision_plugin.replay.undo import Undo, chain_undo
from precision_plugin.reporting import messages
from precision_plugin.rollback.dropped_step import DroppedStep
from precision_plugin.training.auditor import AuditedPass
from precision_plugin.training.closure_update import ClosureUpdate
from precision_plugin.training.overflows import OVERFLOW
from precision_plugin.training.run import Runtime
from precision_plugin.training.step import Attempt
from precision_plugin.training.triage import UNDIAGNOSED, as_stock, triage, without_replay


class ManualStep:
    """The adapter routes the function's backwards to `backward`, and its steps to `step`."""

    def __init__(
        self,
        runtime: Runtime,
        function: Callable[[], Any],
        values: Mapping[str, Any],
        capture_progress: Callable[[], Undo],
    ) -> None:
        """`capture_progress` covers what follows an optimizer step: schedulers and counters."""
        self.runtime, self._attempt = runtime, Attempt(runtime)
        self._function, self._values = function, values
        self._inputs = Inputs(values, runtime.edit_tracker)
        self._capture_progress = capture_progress
        self._undo_progress = capture_progress()
        self._point = self._attempt.begin(stepped=runtime.state.optimized())
        self._undo_flags = capture_requires_grad(runtime)
        self._undo_effects = chain_undo(self._point.restore, self._undo_flags)
        self._done = 0
        """How many backwards and optimizer steps have taken effect."""
        self._seen = 0
        """How many the present run of the function has reached."""
        self._held: gradients.Stash | None = None
        """The gradients as they were when the function was unwound."""
        self._probing = self._stepped = self._applied = False
        self._owed: Outcome | None = None
        """The backward that the function was unwound from, until it has been made again."""
        self._takes_its_course = False
        """Whether the diagnosis of that backward was to leave it as stock would."""
        self._raised_under_audit: Exception | None = None
        self._unjudged = False
        """Whether there has been a backward since the last optimizer step."""
        self._evaluating_again = False
        """Whether an optimizer has called its closure once already, in the present update."""
        self._result: Any = None
        self._audit: AuditedPass | None = None
        """Watches the function up to the end of its first backward."""

    @property
    def live(self) -> bool:
        """Whether what the function does now counts."""
        return not self._probing and self._seen >= self._done

    def execute(self) -> tuple[Any, bool]:
        """Return the function's result, and whether it ran to its end."""
        runtime = self.runtime
        with runtime.on_error(self._attempt.undo_effects, self._undo_flags):
            self._audit = self._attempt.begin_audit(self._replay)
            for earlier_runs in itertools.count():
                try:
                    with replaying() if earlier_runs else nullcontext():
                        outcome = self._attempt.run(self._run_function, self._may_be_ours)
                except Suspected as suspected:
                    self._settle(suspected)
                    continue
                except Dropped:
                    self._attempt.count(self._undo_effects)
                    return None, False
                finally:
                    self._point.seal()
                if outcome.ok:
                    break
                if not self._recover(outcome):
                    return None, False
        self._inputs.note_edits()
        if self._stepped:
            self._attempt.drop = None if self._applied else OVERFLOW
            self._attempt.count()
        return self._result, True

    def backward(self, loss: Tensor, backpropagate: Callable[[Tensor], object]) -> None:
        """Add the unscaled gradients of `loss`, unless they need a diagnosis."""
        if self._probing and self._seen >= self._done:
            raise Reached(loss)
        runtime = self.runtime
        weights, scale = runtime.unscaled_weights(), runtime.run.scale.value
        runtime.ranks.sync()
        runtime.overflows.discard_leftovers()
        earlier = gradients.copy(weights)
        try:
            gradients.multiply(weights, scale)
            with runtime.precision.outside_autocast(), self._auditing_backward(loss, scale):
                backpropagate(scaled(loss, scale))
            outcome = Outcome(*gradients.read(runtime.ranks, [loss.detach().sum()], weights))
            if self.live:
                self._check(outcome)
                catch_up()
            gradients.multiply(weights, 1 / scale)
        except BaseException:
            runtime.state.discard_gradients()
            gradients.put_back(earlier)
            raise
        if self._evaluating_again:
            return
        if self.live:
            self._attempt.note(outcome)
            self._unjudged = True
        self._advance()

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
        first = [] if self.live else [closure()]  # it may hold the backward that failed
        if not self.live:
            self._advance()
            return first[0]
        runtime, under_way = self.runtime, ClosureUpdate(self.runtime)

        def evaluate() -> Any:
            try:
                if self._evaluating_again:
                    result = evaluate_again(runtime, closure)
                else:
                    result = first.pop() if first else closure()
            except Failed:
                if not (self._evaluating_again or under_way.has_begun):
                    raise
                # No replay can get back to the middle of an update.
                under_way.abandon(DroppedStep("skip", messages.LATER_EVALUATION))
            self._judge(optimizer, under_way)
            self._evaluating_again = True
            before_update()
            if runtime.overflows.spoils(optimizer):
                under_way.abandon(runtime.drops.escalate(OVERFLOW))
            under_way.proceed()
            return result

        try:
            result = under_way.run(lambda: update(evaluate))
        finally:
            self._evaluating_again = False
        if under_way.drop is None:
            runtime.run.update_scale(overflowed=False)
            self._applied = True
        elif under_way.drop.is_overflow:
            runtime.overflows.drop_step(optimizer)
        else:
            self._attempt.drop = under_way.drop
            raise Dropped
        self._stepped = True
        self._advance()
        return result

    def _check(self, outcome: Outcome) -> None:
        """Note what a backward means for the optimizers' steps, or unwind the function."""
        runtime, takes_its_course = self.runtime, self._takes_its_course
        self._owed, self._takes_its_course = None, False
        if (error := self._raised_under_audit) is not None:
            self._raised_under_audit = None
            runtime.auditor.note_failure(error, runtime.ranks)
        # An infinite loss has probably overflowed. A NaN is not worth unwinding a sound step for.
        is_settled = takes_its_course or not math.isinf(outcome.loss)
        if outcome.gradients_ok and (is_settled or without_replay(runtime, outcome) is outcome):
            if not outcome.ok:
                runtime.harmless_losses.add(runtime.run.step, outcome.loss)
            runtime.overflows.forget()
            return
        verdict = (as_stock if takes_its_course else without_replay)(runtime, outcome)
        if not isinstance(verdict, DroppedStep):
            raise Failed(outcome)
        if not verdict.is_overflow:
            self._attempt.drop = verdict
            raise Dropped
        runtime.overflows.note()

    def _judge(self, optimizer: Hashable, under_way: ClosureUpdate) -> None:
        if self._unjudged:
            self._unjudged = False
            self._attempt.check_divergence(optimizer)
        if self._attempt.drop is not None:
            under_way.abandon(self._attempt.drop)

    def _may_be_ours(self, error: Exception) -> bool:
        """Whether an exception may come from half precision, an audit or running it again."""
        if self._owed is not None:
            return error_kinds.is_survivable(error)
        is_audits = self._raised_under_audit is not None and error_kinds.is_out_of_memory(error)
        return is_audits or error_kinds.may_be_precision(error)

    def _run_function(self) -> Outcome:
        self._seen = 0
        self._resume_if_caught_up()
        try:
            with self._audit.watching() if self._audit else nullcontext():
                self._result = self._function()
        except Failed as failure:
            return failure.outcome
        except Exception as error:
            self._raised_under_audit = error if self._audit is not None else None
            raise
        finally:
            if self._audit is not None:  # it got to no backward
                self.runtime.auditor.postpone(self._audit)
                self._audit = None
        self.runtime.ranks.sync()
        return Outcome(0.0, 0.0)

    @contextmanager
    def _auditing_backward(self, loss: Tensor, scale: float) -> Iterator[None]:
        if (audit := self._audit) is None:
            yield
            return
        audit.note_result(loss)
        with audit.watching(scale):
            yield
        self._audit, measurement = None, audit.measurement()
        audit.close()
        if self.runtime.auditor.needs_replays(audit, measurement, self.runtime.ranks):
            raise Suspected(audit, measurement)

    def _settle(self, suspected: Suspected) -> None:
        """Test the suspects, and get ready to run the function again."""
        self._hold_gradients()
        replay = self._replay()
        self.runtime.auditor.settle(suspected.audit, suspected.measurement, replay, backward=True)
        self._owed = Outcome(0.0, 0.0)
        self._start_again(replay)

    def _advance(self) -> None:
        self._done += self.live
        self._seen += 1
        self._resume_if_caught_up()

    def _resume_if_caught_up(self) -> None:
        if self._held is not None and self.live:
            self.runtime.state.discard_gradients()
            gradients.put_back(self._held)
            self._held = None

    def _recover(self, outcome: Outcome) -> bool:
        """Triage, and get ready to run the function again. Returns False if the step is lost."""
        runtime = self.runtime
        self._hold_gradients()
        keep_progress = self._capture_progress() if self._stepped else self._undo_progress
        replay = self._replay()
        verdict = self._after_error(outcome, replay) if outcome.error else None
        if verdict is None:
            verdict = triage(runtime, replay, outcome)
            self._owed = None if outcome.error else outcome
            self._takes_its_course = verdict is outcome or verdict == OVERFLOW
        if isinstance(verdict, DroppedStep) and not self._takes_its_course:
            if verdict.is_overflow:  # the function cannot be run again, so all of it is dropped
                chain_undo(self._attempt.undo, self._undo_effects, keep_progress)()
                runtime.overflows.drop_step()
            self._attempt.drop = verdict
            self._attempt.count(self._undo_effects, keep_progress)
            return False
        self._start_again(replay)
        return True

    def _after_error(self, failed: Outcome, replay: Replay) -> Outcome | DroppedStep | None:
        """Deal with an exception that may be our doing. An outcome means "run it again"."""
        runtime, error = self.runtime, failed.error
        assert error is not None
        was_watched = not runtime.ranks.all(self._raised_under_audit is None)
        self._raised_under_audit = error
        if was_watched and runtime.auditor.may_have_caused(error, replay, backward=True):
            return Outcome()
        self._raised_under_audit = None
        if (owed := self._owed) is None:
            return None
        # The first run got further than this, so it is running it again that has failed.
        if owed.ok and runtime.auditor.withdraw_cure(error, runtime.ranks):
            return Outcome()
        runtime.failsafe.note_failure(Means.REPLAY, error)
        self._takes_its_course = False
        return UNDIAGNOSED if owed.gradients_ok else as_stock(runtime, owed)

    def _hold_gradients(self) -> None:
        if self._held is None:
            self._held = gradients.copy(self.runtime.unscaled_weights())

    def _replay(self) -> Replay:
        runtime = self.runtime
        rewind = chain_undo(
            runtime.state.discard_gradients, self._undo_effects, self._undo_progress
        )
        batch = MicroBatch(self._run_to_failure, self._inputs, self._attempt.undo_rng)
        return runtime.replay([batch], rewind)

    def _start_again(self, replay: Replay) -> None:
        chain_undo(replay.rewind, self._attempt.undo_rng)()
        self._inputs.restore()

    def _run_to_failure(self) -> Tensor | None:
        try:
            return self._run_to_backward()
        finally:
            self.runtime.state.discard_gradients()

    def _run_to_backward(self) -> Tensor | None:
        """Run up to the first backward that has not taken effect, and return its loss."""
        self._seen, self._probing = 0, True
        try:
            self._function()
        except Reached as reached:
            return reached.loss.sum()
        finally:
            self._probing = False
        return None
