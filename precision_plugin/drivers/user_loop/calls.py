"""A run's use of the `CallChecker`: when a call is checked, and what a fault means for the step.

With `check="step"` these are still checked at once: a call under `no_grad`, a module's first call,
and those of the eight steps after a skip or a rollback. With several ranks, a call that uses no
collective is healed by its own rank, and the others take the promotion at the end of the step.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial
from typing import Any

import torch
from torch import nn

from precision_plugin.base import nested, parallel
from precision_plugin.base.ranks import ALONE
from precision_plugin.base.torch_internals import next_node_number
from precision_plugin.calls.call import Call, Checked, named_arguments, signature_of
from precision_plugin.calls.checker import CallChecker
from precision_plugin.drivers.user_loop.loss_code import LossCode, Recording
from precision_plugin.healing.auditor import AuditedPass
from precision_plugin.healing.failsafe import Means
from precision_plugin.numerics.finite import is_finite
from precision_plugin.policy.precision import Precision
from precision_plugin.replay.inputs import Inputs
from precision_plugin.replay.outcome import Outcome
from precision_plugin.replay.replay import InputsChanged, MicroBatch, Replay
from precision_plugin.replay.save_point import Isolation
from precision_plugin.replay.tape import MadeCall
from precision_plugin.replay.undo import Undo, nothing, unless_drawn_from
from precision_plugin.reporting import messages
from precision_plugin.reporting.incidents import logger
from precision_plugin.rollback.dropped_step import DroppedStep
from precision_plugin.training.audits import AuditTimes
from precision_plugin.training.counters import Counters
from precision_plugin.training.observed_drops import ObservedDrops
from precision_plugin.training.promotions import PromotionLog
from precision_plugin.training.step import Ledger
from precision_plugin.training.step_healer import Verdict
from precision_plugin.training.triage import UNDIAGNOSED, Triage


@dataclass(eq=False, kw_only=True)
class LoopCall(Call):
    """A call by the user's own code, which a backward may follow."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    first_node: int
    """Autograd nodes with this sequence number or a later one were made by the call."""
    ddp: nn.Module | None
    """The wrapper that made the call. Gradients are averaged only if a replay goes through it."""
    drop: DroppedStep | None = None
    """Why the output is not finite, if it could not be healed."""
    undo_rng: Undo = nothing
    """After a `drop`, gives back the random numbers that the call drew."""


class _Trust(Enum):
    """What a module's calls have shown so far. Its first is always checked, to see if it masks."""

    CHECKED = auto()
    EXCUSED = auto()
    """Its output has been NaN in fp32 too, and did no harm: the loss masked it, or it was a loss
    with sound gradients. From then on the step judges its calls."""


@dataclass(eq=False)
class LoopCalls:
    """Makes each outermost call, and remembers what it has learned of each module."""

    checker: CallChecker
    autocast: Callable[[], AbstractContextManager[None]]
    precision: Precision
    isolation: Isolation
    counters: Counters
    audit_times: AuditTimes
    triage: Triage
    promotions: PromotionLog
    ledger: Ledger
    loss_code: LossCode
    is_failing: bool = False
    """Whether an observed run's latest backward was not finite, so that audits must wait."""
    _trust: dict[nn.Module, _Trust] = field(default_factory=dict)
    _warned: set[tuple[nn.Module, str]] = field(default_factory=set)
    _dtypes_elsewhere: dict[nn.Module, list[torch.dtype]] = field(default_factory=dict)
    """What a module returns on the other ranks, until they have this rank's promotions."""

    def make(
        self, module: nn.Module, args: Any, kwargs: dict[str, Any], statistics: Undo | None = None
    ) -> tuple[LoopCall, Any]:
        """Return the call and its output. `statistics` is as for `CallChecker.run`."""
        inputs, trains = Inputs(named_arguments(args, kwargs)), torch.is_grad_enabled()
        call = LoopCall(
            module,
            partial(self._forward, module, args, kwargs),
            inputs,
            self.checker.kind_of(module, None if trains else signature_of(inputs)),
            args=args,
            kwargs=kwargs,
            first_node=next_node_number(),
            ddp=parallel.ddp_around(module),
        )
        is_audited = not self.is_failing and self.audit_times.is_due(call.kind.schedule)
        call.is_checked = self._needs_a_check(call, is_audited)
        if trains:
            self.loss_code.begin_if_wanted(is_audited)
        if (recording := self.loss_code.recording) is None:
            return call, self._check(call, is_audited, statistics)

        def make() -> MadeCall:
            output = self._check_on_tape(call, is_audited, statistics, recording)
            return output, MicroBatch(
                call.forward, inputs, call.restore_rng, restore_state=call.restore
            )

        return call, recording.tape.record_call(module, args, kwargs, make)

    def excuse(self, calls: list[LoopCall]) -> None:
        """What these calls returned has done no harm."""
        for call in calls:
            if call.drop is not None and call.drop.in_fp32_too:
                self._trust[call.module], call.drop = _Trust.EXCUSED, None

    def heal_late(self, calls: list[LoopCall]) -> DroppedStep | None:
        """Repeat unchecked calls, and heal the first that fails. Its step is lost in any case."""
        drop = None
        for call in calls:
            if not call.is_checked and (drop is None or call.ranks.size > 1):
                found = self._repeat(call)  # the other ranks need this one, whatever was found
                drop = drop or found
        if drop is not None:
            calls[0].restore()
        return drop

    def _check_on_tape(
        self, call: LoopCall, is_audited: bool, statistics: Undo | None, recording: Recording
    ) -> Any:
        """The audit of a forward's first call goes on through its later ones, to the loss."""
        audit = recording.audit if torch.is_grad_enabled() and recording.tape.is_playable else None
        if audit is not None and is_audited:
            call.kind.schedule.note_audit(self.counters.step, self.precision.regions.plan)
            recording.covered.append(call.kind.schedule)
        output = self._check(call, is_audited, statistics, audit)
        if audit is not None and call.audit is None:  # the call has failed, and ended it
            recording.give_up_audit()
        elif audit is not None:
            call.audit = None
            audit.pause()
        elif call.audit is not None and recording.audit is None and self.loss_code.can_be_audited:
            recording.go_on_with(call.audit)
        return output

    def _check(
        self,
        call: LoopCall,
        is_audited: bool,
        statistics: Undo | None,
        watched_by: AuditedPass | None = None,
    ) -> Any:
        try:
            audit_at = self.counters.step if is_audited else None
            checked = self.checker.run(
                call, self._heal, audit_at, statistics=statistics, watched_by=watched_by
            )
            if checked.fault is not None:
                self._note_unhealed(call, checked.fault, checked.outcome)
            if checked.outcome.error is not None:
                raise checked.outcome.error  # there is no output to return
        except BaseException as error:
            self.ledger.clean_up_after(error, call.restore_statistics)
            raise
        if checked.first_dtypes and call.ranks.size < self.triage.state.ranks.size:
            self._dtypes_elsewhere.setdefault(call.module, checked.first_dtypes)
        if self._dtypes_elsewhere:
            self._cast_as_on_other_ranks(call, checked)
        return checked.output

    def _forward(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        if self.precision.is_in_autocast():
            return module(*args, **kwargs)
        with self.autocast():  # any that is open may date from before a promotion
            return module(*args, **kwargs)

    def _needs_a_check(self, call: LoopCall, is_audited: bool) -> bool:
        """No step follows a call that needs no gradient, so that cannot be left for the step."""
        trust, trains = self._trust.get(call.module), torch.is_grad_enabled()
        if trust is None:
            self._trust[call.module] = _Trust.CHECKED
            return True
        if trust is _Trust.EXCUSED:  # in an evaluation, only if the input has gaps to hand on
            return not trains and call.inputs_are_finite()
        return self.counters.checks_each_call or is_audited or not trains

    def _heal(
        self, replay: Replay, failed: Outcome, ending: str = ", and the call was redone"
    ) -> Verdict:
        good = self.ledger.rollback.snapshots.good
        weights_have_changed = good is not None and good.step < self.counters.step
        provisional = weights_have_changed and torch.is_grad_enabled()
        return self.triage.judge(
            replay, failed, backward=False, provisional=provisional, sequel=lambda _: ending
        )

    def _note_unhealed(self, call: LoopCall, drop: DroppedStep, failed: Outcome) -> None:
        # If the step turns out sound, what the call wrote must stand. If not, the step undoes it.
        # In an evaluation it stands if nothing was wrong with the input or with half precision.
        is_own_doing = drop.in_fp32_too and call.inputs_are_finite()
        stands = failed.error is None and (torch.is_grad_enabled() or is_own_doing)
        must_go = not stands or not all(map(is_finite, call.module.buffers()))
        if must_go and not self.precision.is_observing:
            call.restore()
        call.drop = drop
        call.undo_rng = unless_drawn_from(call.restore_rng, self.precision.tree.devices)
        if failed.error is not None or not torch.is_grad_enabled():
            self._warn(call.module, drop)
        elif isinstance(self.ledger.drops, ObservedDrops) and self._is_sure_to_be_skipped(drop):
            self.ledger.drops.note(drop)  # now, since the loop may stop at the NaN

    def _is_sure_to_be_skipped(self, drop: DroppedStep) -> bool:
        is_alone = self.triage.state.ranks.size == 1
        return is_alone and drop.action == "skip" and not drop.may_be_harmless

    def _repeat(self, call: LoopCall) -> DroppedStep | None:
        def again() -> Verdict:
            replay, _ = call.checked_replay(self.isolation, self.checker.check_of(call))
            try:
                outcome = replay.attempt(None)
            except InputsChanged:
                return DroppedStep("skip", messages.INPUTS_CHANGED)
            if outcome.error is not None:
                raise outcome.error  # the first run did not
            return outcome

        found = self.triage.failsafe.attempt(Means.REPLAY, again, call.ranks) or UNDIAGNOSED
        if isinstance(found, DroppedStep):
            return found
        if found.ok:
            return None
        fault = self.checker.heal_for_later(call, found, partial(self._heal, ending=""))
        return fault or DroppedStep("skip", messages.PROMOTED_TOO_LATE)

    def _cast_as_on_other_ranks(self, call: LoopCall, checked: Checked[DroppedStep]) -> None:
        """The user may hand the output to a collective, which needs one dtype on all ranks."""
        if not self.promotions.has_unshared:
            self._dtypes_elsewhere.clear()
        dtypes, own = self._dtypes_elsewhere.get(call.module), checked.dtypes()
        if dtypes is None or own == dtypes or len(own) != len(dtypes):
            return
        remaining = iter(dtypes)
        checked.output = nested.map_tensors(lambda each: each.to(next(remaining)), checked.output)
        if call.drop is None and not self.checker.check_of(call).measure(ALONE, checked.output).ok:
            call.drop = DroppedStep("skip", messages.UNFIT_FOR_OTHER_RANKS)
            if not torch.is_grad_enabled():
                self._warn(call.module, call.drop)

    def _warn(self, module: nn.Module, drop: DroppedStep) -> None:
        """In training the skip says why. Where no step will, say it here, once."""
        if (module, drop.cause) not in self._warned:
            self._warned.add((module, drop.cause))
            tense = "would not have been" if self.precision.is_observing else "could not be"
            logger.warning("A model call %s healed: %s", tense, drop.cause, extra={"own": True})
