"""Diagnose an attempt by replay, and repair it. The first line that applies is the verdict.

    weights or optimizer state are non-finite         roll back
    it raised, and does so in fp32 too                raise the user's own exception
    a snapshot does far better, on two batches        roll back
    only gradients fail, and a lower scale is finite  drop the step, as stock does
    it is finite with some modules in fp32            promote them, and redo the batch
    nothing helps, but the gradients are sound        apply the step, as stock does
    nothing helps                                     skip, naming the cause

A promotion is kept only once the redo has come out finite.
"""

import math
import traceback
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NoReturn

from precision_plugin.base import error_kinds
from precision_plugin.base.model import ROOT
from precision_plugin.diagnosis.falling_scale import find_finite_scale, highest_finite
from precision_plugin.diagnosis.search import (
    NoRepair,
    Repair,
    Why,
    find_repair,
    is_the_users_own,
    probe_in_fp32,
)
from precision_plugin.numerics.regions import Scope
from precision_plugin.replay.origin import Origin
from precision_plugin.replay.replay import InputsChanged, Outcome, Replay
from precision_plugin.reporting import messages
from precision_plugin.reporting.failure_messages import GuardFailure
from precision_plugin.rollback.dropped_step import DroppedStep
from precision_plugin.training.overflows import OVERFLOW
from precision_plugin.training.promotions import Promotion
from precision_plugin.training.run import Runtime

Verdict = Outcome | DroppedStep


class Repairer:
    """The state of one diagnosis. It raises if a replay cannot be made."""

    def __init__(self, runtime: Runtime, replay: Replay, backward: bool) -> None:
        self._runtime, self._replay, self._backward = runtime, replay, backward
        self._blamed: dict[str, Origin] = {}
        self._scale = runtime.run.scale
        """The scale that the run goes on with, unless a redo needs a lower one."""

    def run(self, failed: Outcome, provisional: bool, sequel: Callable[[Outcome], str]) -> Verdict:
        """An outcome with an `error` is for the caller to raise."""
        runtime, replay = self._runtime, self._replay
        if failed.error is not None:
            # Its frames hold its activations. They are kept for a debugger while there is room.
            replay.make_room.append(partial(traceback.clear_frames, failed.error.__traceback__))
        replay.reset()  # the attempt itself may have put a NaN in a running statistic
        if (damage := runtime.drops.find_nonfinite_state(replay.ranks)) is not None:
            return damage
        alone = replay.ranks.size < runtime.ranks.size
        if runtime.ranks.size > 1 and not alone:
            runtime.promotions.share()
        verdict = self._undoing_what_is_not_proven(failed)
        if isinstance(verdict, Outcome) and verdict.error is not None and failed.error is None:
            raise verdict.error  # stock would not have met it
        if isinstance(verdict, DroppedStep):
            if verdict.action == "skip" and self._backward and failed.gradients_ok:
                runtime.harmless_losses.add(runtime.run.step, failed.loss, verdict)
                return self._make_again(verdict)
            replay.reset()
        is_lost = isinstance(verdict, DroppedStep) and not verdict.is_overflow
        if self._blamed or is_lost:
            runtime.log.keep_batch(runtime.run.step, [batch.inputs for batch in replay.batches])
        if isinstance(verdict, Outcome) and verdict.ok:
            if failed.error is not None:
                failed.error.__traceback__ = None  # its cycle with our frames would keep the batch
            self._announce(sequel(verdict), provisional, alone)
        return verdict

    def _undoing_what_is_not_proven(self, failed: Outcome) -> Verdict:
        runtime, verdict = self._runtime, None
        plan, scale = runtime.regions.plan, runtime.run.scale
        try:
            verdict = self._diagnose(failed)
        except InputsChanged:
            may_be_scale = self._backward and failed.forward_ok and scale.can_fall
            verdict = OVERFLOW if may_be_scale else DroppedStep("skip", messages.INPUTS_CHANGED)
        finally:
            if not (isinstance(verdict, Outcome) and verdict.ok):
                runtime.run.replace_scale(scale if verdict is None else self._scale)
                runtime.regions.apply(plan)
        return verdict

    def _diagnose(self, failed: Outcome) -> Verdict:
        runtime, replay, regions = self._runtime, self._replay, self._runtime.regions
        floor = self._scale.floor if self._backward else None
        if failed.error is not None:
            return (
                failed if is_the_users_own(replay, regions, floor, failed) else self._redo(failed)
            )
        if not self._backward or math.isfinite(failed.loss):
            return self._redo(failed)
        if failed.gradients_ok:
            in_fp32 = probe_in_fp32(replay, regions, None)
            if in_fp32.error is not None or in_fp32.ok:
                return self._redo(failed)
            runtime.harmless_losses.add(runtime.run.step, failed.loss)
            return failed if runtime.gradients_survive_replays else self._make_again(OVERFLOW)
        if not runtime.harmless_losses.includes(failed.loss):
            verdict = self._redo(failed)
            may_be_harmless = isinstance(verdict, DroppedStep) and verdict.may_be_harmless
            if not (may_be_harmless and probe_in_fp32(replay, regions, floor).gradients_ok):
                return verdict
            runtime.harmless_losses.add(runtime.run.step, failed.loss)
            if runtime.overflows.are_routine:
                return OVERFLOW
        # Two things have met: a loss that does no harm, and something that spoils the gradients.
        replay.excuses_loss = True
        return self._redo(replace(failed, loss_is_excused=True))

    def _redo(self, outcome: Outcome) -> Verdict:
        """Each round lowers the scale or promotes more, since one fault can hide another."""
        runtime = self._runtime
        while not outcome.ok:
            if outcome.forward_ok and (verdict := self._try_lower_scales()) is not None:
                return verdict
            finding = self._search(outcome)
            suspect_weights = self._backward and not self._blamed and _may_be_weights(finding)
            if suspect_weights and (blow_up := check_weights(runtime, self._replay)):
                return blow_up
            if isinstance(finding, NoRepair):
                refused = finding.origin is not None and finding.origin.refused_by_torch
                return outcome if outcome.error and not refused else self._skip(finding)
            if not runtime.settings.heal:
                name, origin = next(iter(finding.blamed.items()))
                cause = messages.not_healed(finding, runtime.tree)
                return DroppedStep("skip", cause, replace(origin, module=name))
            self._blamed |= finding.blamed
            if outcome.error is not None:
                traceback.clear_frames(outcome.error.__traceback__)  # they hold its activations
            runtime.regions.apply(finding.plan)
            outcome = self._attempt(runtime.run.scale.value)
        return outcome

    def _try_lower_scales(self) -> Verdict | None:
        """Return None if the scale is not what spoils the gradients."""
        runtime, run = self._runtime, self._runtime.run
        if self._blamed or runtime.overflows.are_redone:
            # The batch is being run again in any case, so it may as well be learned from.
            if lower := highest_finite(run.scale.lower_values(), self._attempt):
                run.set_scale(lower[0])
            return lower and lower[1]
        if (finite_at := find_finite_scale(self._replay, runtime.regions, run.scale)) is None:
            self._scale = run.scale.put_back(runtime.settings.init_scale)
            run.replace_scale(self._scale)
            return None
        self._scale = run.scale.cleared(finite_at)
        return check_weights(runtime, self._replay) or OVERFLOW  # a blow-up overflows too

    def _search(self, outcome: Outcome) -> Repair | NoRepair:
        # A forward fault is searched without the backward, which is quicker and smaller.
        needs_backward = self._backward and (outcome.forward_ok or outcome.error is not None)
        scale = self._scale.floor if needs_backward else None
        finding = find_repair(self._replay, self._runtime.regions, scale, outcome)
        if isinstance(finding, NoRepair) and finding.error is not None:
            _fail(finding)
        return finding

    def _attempt(self, scale: float) -> Outcome:
        scaled_by = scale if self._backward else None
        outcome = self._replay.attempt(scaled_by, same_draws=bool(self._blamed))
        if outcome.error is not None and error_kinds.is_out_of_memory(outcome.error):
            origin = next(iter(self._blamed.values()), None)
            _fail(NoRepair(Why.OUT_OF_MEMORY, origin, outcome.error))
        return outcome

    def _make_again(self, otherwise: DroppedStep) -> Verdict:
        """The first run's gradients were sound, and replays have discarded them."""
        self._blamed.clear()
        outcome = self._attempt(self._runtime.run.scale.value)
        if outcome.error is not None:
            raise outcome.error
        return outcome if outcome.gradients_ok else otherwise

    def _skip(self, finding: NoRepair) -> DroppedStep:
        in_fp32_too = finding.why in (Why.FAILS_IN_FP32, Why.FAILS_AROUND_HALF_ONLY)
        cause = messages.no_repair(finding, self._runtime.isolation.missed)
        return DroppedStep("skip", cause, finding.origin, in_fp32_too)

    def _announce(self, ending: str, provisional: bool, alone: bool) -> None:
        runtime = self._runtime
        scopes, missed = runtime.regions.plan, runtime.isolation.missed
        note = messages.not_put_back(missed) if missed else ""
        promotions = [
            Promotion(
                messages.promoted(name, origin, ending, runtime.tree, scopes[name]) + note,
                replace(origin, module=name),
            )
            for name, origin in self._blamed.items()
        ]
        if provisional:
            runtime.promotions.provisional += promotions
        else:
            runtime.promotions.announce(promotions, alone)
        if (now := runtime.run.scale.value) != self._scale.value:
            text = messages.rescaled(self._scale.value, now, ending)
            runtime.log.record(runtime.run.step, "rescale", text)


def check_weights(runtime: Runtime, replay: Replay | None) -> DroppedStep | None:
    """Return a rollback if an overflow comes from weights that have blown up."""
    if runtime.rollback.snapshots.good is None:
        return None
    if replay is not None:
        replay.reset()
        replay = replace(replay, batches=[each.from_any_state() for each in replay.batches])
    with runtime.regions.trying({**runtime.regions.plan, ROOT: Scope.TREE}):
        return runtime.rollback.check_overflow(runtime.run.step, replay)


def _fail(finding: NoRepair) -> NoReturn:
    raise GuardFailure(messages.no_repair(finding)) from finding.error


def _may_be_weights(finding: Repair | NoRepair) -> bool:
    if isinstance(finding, Repair):
        return True
    return finding.origin is not None and finding.origin.field is None
