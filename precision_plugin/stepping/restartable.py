"""A training step that does its own backwards and optimizer steps, in a function that we can call.

When a backward fails, the function is unwound, diagnosed by running it up to that backward, and
then run again. On the way back to where it failed, optimizer steps that were already taken are
not taken twice.
"""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

from torch import Tensor

from precision_plugin.diagnosis import symptoms
from precision_plugin.diagnosis.inputs import Inputs
from precision_plugin.diagnosis.replay import MicroBatch, Outcome, in_step, scaled
from precision_plugin.diagnosis.rewind import Undo, together
from precision_plugin.numerics import gradients
from precision_plugin.stepping.supervisor import Supervisor
from precision_plugin.stepping.triage import triage
from precision_plugin.stepping.verdict import Drop


class Unwind(BaseException):
    """Leaves the user's function. It is no Exception, so that their handlers let it pass."""


class _Failed(Unwind):
    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


class _Diverged(Unwind):
    def __init__(self, drop: Drop) -> None:
        self.drop = drop


class _Reached(Unwind):
    def __init__(self, loss: Tensor) -> None:
        self.loss = loss


class RestartableStep:
    """The adapter routes the function's backwards to `backward`, and its steps to `step`."""

    def __init__(
        self,
        run: Supervisor,
        function: Callable[[], Any],
        values: Mapping[str, Any],
        capture_progress: Callable[[], Undo],
    ) -> None:
        """`capture_progress` covers what follows an optimizer step: schedulers and counters."""
        run.begin_step()
        self.run = run
        self._function, self._values = function, values
        self._inputs = Inputs(values, run.habit)
        self._capture_progress = capture_progress
        self._undo_progress = capture_progress()
        self._undo_rng = run.capture_rng()
        self._undo_effects = together(run.capture_effects(), _capture_requires_grad(run))
        self._done = 0
        """How many backwards and optimizer steps have taken effect."""
        self._seen = 0
        """How many the present run of the function has reached."""
        self._held: gradients.Stash | None = None
        """The gradients as they were when the function was unwound."""
        self._probing = self._stepped = False
        self._last = Outcome()
        self._measured: Outcome | None = None
        """The loss and true gradient norm of the latest backward, until an optimizer uses them."""

    @property
    def live(self) -> bool:
        """Whether what the function does now counts."""
        return not self._probing and self._seen >= self._done

    def execute(self) -> tuple[Any, bool]:
        """Return the function's result, and whether it ran to its end."""
        run = self.run
        with run.on_error(self._undo_effects):
            run.auditor.before_step(
                self._run_to_backward, self._values, self._undo_effects, self._undo_progress
            )
            while True:
                self._seen = 0
                self._resume_if_caught_up()
                try:
                    with in_step(run.tree, run.ranks):
                        result = self._function()
                        run.ranks.total()
                    break
                except _Diverged as divergence:
                    self._drop(divergence.drop, together())
                    return None, False
                except _Failed as failure:
                    outcome = failure.outcome
                except Exception as error:
                    if not symptoms.may_be_precision(error):
                        raise
                    outcome = Outcome(error=error)
                if not self._recover(outcome):
                    return None, False
        self._inputs.note_edits()
        if self._stepped:
            run.end_applied(self._last.loss, self._last.norm)
        return result, True

    def backward(self, loss: Tensor, backpropagate: Callable[[Tensor], object]) -> None:
        """Add the unscaled gradients of `loss`, if they are finite."""
        if self._probing and self._seen >= self._done:
            raise _Reached(loss)
        run = self.run
        weights, scale = run.state.optimized(), run.scale.value
        run.ranks.total()
        earlier = gradients.copy(weights)
        try:
            gradients.multiply(weights, scale)
            with run.outside_autocast():
                backpropagate(scaled(loss, scale))
            outcome = Outcome(*gradients.read(run.ranks, [loss.detach().sum()], weights))
            if self.live and not outcome.ok:
                raise _Failed(outcome)
            gradients.multiply(weights, 1 / scale)
        except BaseException:
            run.discard_gradients()
            gradients.put_back(earlier)
            raise
        if self.live:
            self._measured = self._last = Outcome(outcome.loss, outcome.norm / scale)
        self._advance()

    def step(self, optimizer: Hashable, apply: Callable[[], Any]) -> Any:
        result = None
        if self.live:
            measured, self._measured = self._measured, None
            judge = self.run.recourse.judge
            if measured and (drop := judge(measured.loss, measured.norm, None, optimizer)):
                raise _Diverged(drop)
            result, self._stepped = self.run.update(apply), True
        self._advance()
        return result

    def _advance(self) -> None:
        self._done += self.live
        self._seen += 1
        self._resume_if_caught_up()

    def _resume_if_caught_up(self) -> None:
        if self._held is not None and self.live:
            self.run.discard_gradients()
            gradients.put_back(self._held)
            self._held = None

    def _recover(self, outcome: Outcome) -> bool:
        """Triage, and get ready to run the function again. Returns False if the step is lost."""
        run = self.run
        if self._held is None:
            self._held = gradients.copy(run.state.optimized())
        keep_progress = self._capture_progress() if self._stepped else self._undo_progress
        rewind = together(run.discard_gradients, self._undo_effects, self._undo_progress)
        batch = MicroBatch(self._run_to_failure, self._inputs, self._undo_rng)
        verdict = triage(run, run.replay([batch], rewind), outcome)
        if isinstance(verdict, Drop):
            self._drop(verdict, keep_progress)
            return False
        together(rewind, self._undo_rng)()
        self._inputs.restore()
        return True

    def _drop(self, drop: Drop, keep_progress: Undo) -> None:
        self.run.end_dropped(drop, together(self._undo_effects, keep_progress), self._undo_rng)

    def _run_to_failure(self) -> Tensor | None:
        try:
            return self._run_to_backward()
        finally:
            self.run.discard_gradients()

    def _run_to_backward(self) -> Tensor | None:
        """Run up to the first backward that has not taken effect, and return its loss."""
        self._seen, self._probing = 0, True
        try:
            self._function()
        except _Reached as reached:
            return reached.loss.sum()
        finally:
            self._probing = False
        return None


def _capture_requires_grad(run: Supervisor) -> Undo:
    """A function unwound between toggling an optimizer and untoggling it leaves weights frozen."""
    flags = [(weight, weight.requires_grad) for weight in run.state.trained.values()]

    def undo() -> None:
        for weight, flag in flags:
            weight.requires_grad = flag

    return undo
