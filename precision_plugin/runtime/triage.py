"""What to do about an attempt that was not finite. Every entry point comes here.

    weights or optimizer state are non-finite         roll back
    only gradients are, and a lower scale is finite   rescale, and redo the batch
    a snapshot does far better, on two batches        roll back
    it is finite with some modules in fp32            promote them, and redo the batch
    it raised, and does so in fp32 too                raise the user's own exception
    nothing helps                                     skip, naming the cause

A new scale or promotion is kept only once the redo has come out finite.
"""

import traceback
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from precision_plugin.diagnosis import error_kinds
from precision_plugin.diagnosis.origin import Origin
from precision_plugin.diagnosis.replay import InputsChanged, Outcome, Replay
from precision_plugin.diagnosis.search import NoRepair, Repair, Why, find_repair, is_the_users_own
from precision_plugin.model import ROOT
from precision_plugin.numerics.regions import Scope
from precision_plugin.recovery.dropped_step import DroppedStep
from precision_plugin.reporting import messages
from precision_plugin.runtime.promotions import Promotion
from precision_plugin.runtime.runtime import Runtime


def _batch_redone(outcome: Outcome) -> str:
    return f", and the batch was redone: loss {outcome.loss:.4g}"


def triage(
    runtime: Runtime,
    replay: Replay,
    failed: Outcome,
    *,
    backward: bool = True,
    provisional: bool = False,
    sequel: Callable[[Outcome], str] = _batch_redone,
) -> Outcome | DroppedStep:
    """Return the finite outcome of a redo, whose gradients are in place, or why there is none.

    An exception that no promotion cures is the user's own, and is raised again. A
    `provisional` promotion is announced later, by a caller that will check the weights first.
    """
    as_it_raised = runtime.isolation.capture_everything() if failed.error else None
    if failed.error is not None:
        # Its frames hold its activations. They are kept for a debugger while there is room.
        replay.make_room.append(partial(traceback.clear_frames, failed.error.__traceback__))
    replay.reset()  # the attempt itself may have put a NaN in a running statistic
    if (damage := runtime.drops.find_nonfinite_state(replay.ranks)) is not None:
        return damage
    alone = replay.ranks.size < runtime.ranks.size
    if runtime.ranks.size > 1 and not alone:
        runtime.promotions.share()
    plan, scale = runtime.regions.plan, runtime.run.scale
    blamed: dict[str, Origin] = {}
    verdict = None
    try:
        floor = scale.floor if backward else None
        if failed.error is not None and is_the_users_own(replay, runtime.regions, floor, failed):
            raise failed.error
        verdict = _redo(runtime, replay, failed, backward, blamed)
    except InputsChanged:
        verdict = DroppedStep("skip", messages.INPUTS_CHANGED)
    finally:
        if not isinstance(verdict, Outcome):
            runtime.run.restore_scale(scale)
            runtime.regions.apply(plan)
        if isinstance(verdict, DroppedStep):
            replay.reset()
        elif verdict is None and as_it_raised is not None:
            as_it_raised.restore()
    if blamed or isinstance(verdict, DroppedStep):
        runtime.log.keep_batch(runtime.run.step, [batch.inputs for batch in replay.batches])
    if isinstance(verdict, Outcome):
        if failed.error is not None:
            failed.error.__traceback__ = None  # or its cycle with our frames would keep the batch
        scopes, ending = runtime.regions.plan, sequel(verdict)
        note = messages.not_put_back(runtime.isolation.missed) if runtime.isolation.missed else ""
        promotions = [
            Promotion(
                messages.promoted(name, origin, ending, runtime.tree, scopes[name]) + note,
                replace(origin, module=name),
            )
            for name, origin in blamed.items()
        ]
        if provisional:
            runtime.promotions.provisional += promotions
        else:
            runtime.promotions.announce(promotions, alone)
        if runtime.run.scale.value != scale.value:
            text = messages.rescaled(scale.value, runtime.run.scale.value, sequel(verdict))
            runtime.log.record(runtime.run.step, "rescale", text)
    return verdict


def _redo(
    runtime: Runtime, replay: Replay, outcome: Outcome, backward: bool, blamed: dict[str, Origin]
) -> Outcome | DroppedStep:
    """Each round lowers the scale or promotes more, since one fault can hide another."""

    def attempt(scale: float) -> Outcome:
        return replay.attempt(scale if backward else None, same_draws=bool(blamed))

    while not outcome.ok:
        if outcome.forward_ok and (
            lower := _highest_finite(runtime.run.scale.lower_values(), attempt)
        ):
            runtime.run.set_scale(lower[0])
            return lower[1]
        if outcome.error is not None and error_kinds.is_out_of_memory(outcome.error):
            origin = next(iter(blamed.values()), None)
            return _skip(runtime, NoRepair(Why.OUT_OF_MEMORY, origin))
        # A forward fault is searched without the backward, which is quicker and smaller.
        needs_backward = backward and (outcome.forward_ok or outcome.error is not None)
        finding = find_repair(
            replay, runtime.regions, runtime.run.scale.floor if needs_backward else None, outcome
        )
        suspect_weights = backward and not blamed and _may_be_weights(finding)
        if suspect_weights and (blow_up := check_weights(runtime, replay)):
            return blow_up
        if isinstance(finding, NoRepair):
            if outcome.error is not None and not (
                finding.origin and finding.origin.refused_by_torch
            ):
                raise outcome.error
            return _skip(runtime, finding)
        if not runtime.settings.heal:
            name, origin = next(iter(finding.blamed.items()))
            return DroppedStep(
                "skip", messages.not_healed(finding, runtime.tree), replace(origin, module=name)
            )
        blamed |= finding.blamed
        if outcome.error is not None:
            traceback.clear_frames(outcome.error.__traceback__)  # they hold its activations
        runtime.regions.apply(finding.plan)
        outcome = attempt(runtime.run.scale.value)
    return outcome


def _highest_finite(
    scales: list[float], attempt: Callable[[float], Outcome]
) -> tuple[float, Outcome] | None:
    """Search descending scales, and end with the gradients of the best one in place.

    One or two halvings are nearly always enough. If not, the floor says whether any scale will
    do, and bisection finds the highest.
    """
    too_high, good = -1, len(scales)
    index, outcome = 0, Outcome()
    while good - too_high > 1:
        outcome = attempt(scales[index])
        too_high, good = (too_high, index) if outcome.ok else (index, good)
        if good < len(scales):
            index = (too_high + good) // 2
        else:
            index = 1 if index == 0 else len(scales) - 1
    if good == len(scales):
        return None
    outcome = outcome if outcome.ok else attempt(scales[good])
    return (scales[good], outcome) if outcome.ok else None


def check_weights(runtime: Runtime, replay: Replay | None) -> DroppedStep | None:
    """Return a rollback if an overflow comes from weights that have blown up."""
    if runtime.rollback.snapshots.good is None:
        return None
    if replay is not None:
        replay.reset()
        replay = replace(replay, batches=[each.from_any_state() for each in replay.batches])
    with runtime.regions.trying({**runtime.regions.plan, ROOT: Scope.TREE}):
        return runtime.rollback.check_overflow(runtime.run.step, replay)


def _may_be_weights(finding: Repair | NoRepair) -> bool:
    if isinstance(finding, Repair):
        return True
    return finding.origin is not None and finding.origin.field is None


def _skip(runtime: Runtime, finding: NoRepair) -> DroppedStep:
    in_fp32_too = finding.why in (Why.FAILS_IN_FP32, Why.FAILS_AROUND_HALF_ONLY)
    cause = messages.no_repair(finding, runtime.isolation.missed)
    return DroppedStep("skip", cause, finding.origin, in_fp32_too)
