"""What to do about an attempt that was not finite. Every entry point comes here.

The gradients decide, and most verdicts are stock's own and need no replay:

    only the loss is not finite, as it was before     apply the step
    only gradients are, and the scale is believable   drop the step, and lower the scale

Anything else is diagnosed, as `repair.py` describes. If that cannot be done, the step ends as it
would in stock, except that a gradient which is not finite is never applied.
"""

import math
from collections.abc import Callable

from precision_plugin.healing.failsafe import Means
from precision_plugin.numerics import gradients
from precision_plugin.replay.first_run import FirstRun
from precision_plugin.replay.replay import Outcome, Replay
from precision_plugin.reporting import messages
from precision_plugin.rollback.dropped_step import DroppedStep
from precision_plugin.training.overflows import OVERFLOW
from precision_plugin.training.repair import Repairer
from precision_plugin.training.run import Runtime

UNDIAGNOSED = DroppedStep("skip", messages.UNDIAGNOSED)


def _batch_redone(outcome: Outcome) -> str:
    return f", and the batch was redone: loss {outcome.loss:.4g}"


def without_replay(runtime: Runtime, failed: Outcome) -> Outcome | DroppedStep | None:
    """Return the verdict on a backward, or None if it takes a replay. `failed` itself stands."""
    if failed.error is not None:
        return None
    if runtime.failsafe.has_given_up(Means.REPLAY):
        return as_stock(runtime, failed)
    if not (math.isfinite(failed.loss) or runtime.harmless_losses.includes(failed.loss)):
        return None
    if failed.gradients_ok:
        return failed
    return as_stock(runtime, failed) if runtime.overflows.are_routine else None


def as_stock(runtime: Runtime, failed: Outcome) -> Outcome | DroppedStep:
    """Return the verdict on a backward whose fault cannot be diagnosed."""
    if failed.gradients_ok:
        return failed
    # No scale falls for ever: a run that only drops steps must come to an end, and say why.
    if not runtime.run.scale.can_fall:
        return UNDIAGNOSED
    if math.isfinite(failed.loss):
        return OVERFLOW
    return runtime.drops.find_nonfinite_state(runtime.ranks) or OVERFLOW


def triage(
    runtime: Runtime,
    replay: Replay,
    failed: Outcome,
    *,
    backward: bool = True,
    provisional: bool = False,
    sequel: Callable[[Outcome], str] = _batch_redone,
) -> Outcome | DroppedStep:
    """Return an outcome whose sound gradients are in place, or why there is none.

    That outcome is a redo's, or `failed` itself. With `failed`, or an overflow, the model is as the
    first run left it. An exception that no promotion cures is the user's own, and is raised again.
    A `provisional` promotion is announced later, by a caller that will check the weights first.
    """
    if backward and (verdict := without_replay(runtime, failed)) is not None:
        return verdict
    may_stand = backward and failed.gradients_ok
    first_run: list[FirstRun] = []

    def diagnose() -> Outcome | DroppedStep:
        first_run.append(FirstRun(replay, runtime.state.trained.values() if may_stand else ()))
        return Repairer(runtime, replay, backward).run(failed, provisional, sequel)

    verdict = runtime.failsafe.attempt(Means.REPLAY, diagnose, replay.ranks)
    is_overflow = isinstance(verdict, DroppedStep) and verdict.is_overflow
    for each in first_run if verdict is None or verdict is failed or is_overflow else ():
        each.restore()
    if verdict is None:
        verdict = _after_failure(runtime, replay, failed, backward)
    if isinstance(verdict, Outcome) and verdict.error is not None:
        raise verdict.error
    return verdict


def _after_failure(
    runtime: Runtime, replay: Replay, failed: Outcome, backward: bool
) -> Outcome | DroppedStep:
    if failed.error is not None:
        return failed
    if not backward:
        return UNDIAGNOSED
    if failed.gradients_ok:
        # DDP's buckets and FSDP's buffers are reused, so a replay may have written over them.
        norm = gradients.read(replay.ranks, (), replay.measured())[1]
        if not math.isclose(norm, failed.norm, rel_tol=1e-4):
            return UNDIAGNOSED
    return as_stock(runtime, failed)
