"""What to do about a run of a step that was not finite. Every entry point comes here.

The gradients decide, and most verdicts are stock's own and need no replay:

    only the loss is not finite, as it was before     apply the step
    only gradients are, and the scale is believable   drop the step, and lower the scale

Anything else is diagnosed, as `step_healer.py` describes. If that cannot be done, the step ends as
it would in stock, except that a gradient which is not finite is never applied.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from precision_plugin.healing.failsafe import Failsafe, Means
from precision_plugin.numerics import norms
from precision_plugin.replay.first_run import FirstRun
from precision_plugin.replay.outcome import Outcome
from precision_plugin.replay.replay import Replay
from precision_plugin.reporting import messages
from precision_plugin.rollback.dropped_step import DroppedStep
from precision_plugin.rollback.training_state import TrainingState
from precision_plugin.training.counters import Counters
from precision_plugin.training.drops import DropHandler
from precision_plugin.training.overflows import OVERFLOW, HarmlessLosses, Overflows
from precision_plugin.training.step_healer import StepHealer, Verdict

UNDIAGNOSED = DroppedStep("skip", messages.UNDIAGNOSED)


def _batch_redone(outcome: Outcome) -> str:
    return f", and the batch was redone: loss {outcome.loss:.4g}"


@dataclass(frozen=True)
class Triage:
    """All of a replay's ranks call it together."""

    step_healer: StepHealer
    counters: Counters
    state: TrainingState
    drops: DropHandler
    overflows: Overflows
    harmless_losses: HarmlessLosses
    failsafe: Failsafe

    def without_replay(self, failed: Outcome) -> Verdict | None:
        """Return the verdict on a backward, or None if it takes a replay. `failed` may stand."""
        if failed.error is not None:
            return None
        if self.failsafe.has_given_up(Means.REPLAY):
            return self.as_stock(failed)
        if not (math.isfinite(failed.loss) or self.harmless_losses.includes(failed.loss)):
            return None
        if failed.gradients_ok:
            return failed
        return self.as_stock(failed) if self.overflows.are_routine else None

    def as_stock(self, failed: Outcome) -> Verdict:
        """Return the verdict on a backward whose fault cannot be diagnosed."""
        if failed.gradients_ok:
            return failed
        # No scale falls for ever: a run that only drops steps must come to an end, and say why.
        if not self.counters.scale.can_fall:
            return UNDIAGNOSED
        if math.isfinite(failed.loss):
            return OVERFLOW
        return self.drops.find_nonfinite_state(self.state.ranks) or OVERFLOW

    def judge(
        self,
        replay: Replay,
        failed: Outcome,
        *,
        backward: bool = True,
        provisional: bool = False,
        sequel: Callable[[Outcome], str] = _batch_redone,
    ) -> Verdict:
        """Return an outcome whose sound gradients are in place, or why there is none.

        That outcome is a redo's, or `failed` itself. With `failed`, or an overflow, the model is as
        the first run left it. An exception that no promotion ends is the user's, and is raised.

        Args:
            provisional: Leave promotions unannounced, for a caller that will check the weights.
            sequel: Returns the end of their message, given the redo.
        """
        if backward and (verdict := self.without_replay(failed)) is not None:
            return verdict
        first_run: FirstRun | None = None

        def diagnose() -> Verdict:
            nonlocal first_run
            may_stand = backward and failed.gradients_ok
            first_run = FirstRun.of(replay, self.state.trained.values() if may_stand else ())
            return self.step_healer.heal(replay, failed, backward, provisional, sequel)

        verdict = self.failsafe.attempt(Means.REPLAY, diagnose, replay.ranks)
        is_overflow = isinstance(verdict, DroppedStep) and verdict.is_overflow
        if first_run is not None and (verdict is None or verdict is failed or is_overflow):
            first_run.restore()
        if verdict is None:
            verdict = self._after_our_failure(replay, failed, backward)
        if isinstance(verdict, Outcome) and verdict.error is not None:
            raise verdict.error
        return verdict

    def _after_our_failure(self, replay: Replay, failed: Outcome, backward: bool) -> Verdict:
        if failed.error is not None:
            return failed
        if not backward:
            return UNDIAGNOSED
        if failed.gradients_ok:
            # DDP's buckets and FSDP's buffers are reused, so a replay may have written over them.
            norm = norms.read(replay.ranks, (), replay.measured())[1]
            if not math.isclose(norm, failed.norm, rel_tol=1e-4):
                return UNDIAGNOSED
        return self.as_stock(failed)
