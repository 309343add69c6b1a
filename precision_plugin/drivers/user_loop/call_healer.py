"""Make one model call, and heal it before its output is returned."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from precision_plugin import nested, parallel
from precision_plugin.diagnosis import error_kinds
from precision_plugin.diagnosis.replay import (
    InputsChanged,
    MicroBatch,
    Outcome,
    Replay,
    run_checked,
)
from precision_plugin.diagnosis.search import all_in_fp32
from precision_plugin.diagnosis.sites import next_node_number
from precision_plugin.drivers.user_loop.output_check import OutputCheck, gaps_in
from precision_plugin.isolation.inputs import InplaceEditTracker, Inputs
from precision_plugin.isolation.undo import Undo, chain_undo, unless_drawn_from
from precision_plugin.numerics import gradients
from precision_plugin.numerics.finite import is_finite
from precision_plugin.ranks import ALONE, Ranks
from precision_plugin.recovery.dropped_step import DroppedStep
from precision_plugin.recovery.failsafe import Means
from precision_plugin.reporting import messages
from precision_plugin.reporting.incidents import logger
from precision_plugin.runtime.auditor import AuditedPass, Conclusion
from precision_plugin.runtime.runtime import Runtime
from precision_plugin.runtime.triage import UNDIAGNOSED, triage


@dataclass(eq=False)
class Call:
    """One outermost call of a module, with what it takes to make it again."""

    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    inputs: Inputs
    restore_rng: Undo
    restore: Undo
    """Puts the model as it was before the call."""
    first_node: int
    """Autograd nodes with this sequence number or a later one were made by the call."""
    ddp: nn.Module | None
    """The wrapper that made the call. Gradients are averaged only if a replay goes through it."""
    drop: DroppedStep | None = None
    """Why the output is not finite, if it could not be healed."""
    healed: bool = False
    is_checked: bool = True
    """False if nobody has looked at the output yet."""
    ranks: Ranks = ALONE
    """Those that made the call together."""
    undo_rng: Undo = field(default_factory=chain_undo)
    """After a `drop`, gives back the random numbers that the call drew."""
    audit: AuditedPass | None = None
    """The pass that watched the call, and is waiting for its backward."""


class CallHealer:
    """Checks the output of each call, and remembers what it has learned of each module."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self._edit_trackers: dict[nn.Module, InplaceEditTracker] = defaultdict(InplaceEditTracker)
        self._masking: set[nn.Module] = set()
        """Modules whose output holds -inf on purpose, as masked logits do."""
        self._excused: set[nn.Module] = set()
        """Modules whose output has been NaN in fp32 too, and did no harm: the loss masked it, or
        it was a loss with sound gradients. Their calls are judged by the step."""
        self._checked_once: set[nn.Module] = set()
        """The first call of a module is always checked, to learn whether it masks."""
        self._warned: set[tuple[nn.Module, str]] = set()
        self._dtypes_elsewhere: dict[nn.Module, list[torch.dtype]] = {}
        """What a module returns on the other ranks, until they have this rank's promotions."""

    def run(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Call, Any]:
        runtime = self.runtime
        values = {f"argument {i}": value for i, value in enumerate(args)} | kwargs
        unit = module, module.training, torch.is_grad_enabled()
        is_audited = runtime.auditor.is_due(unit)
        point = runtime.isolation.capture(module, study=is_audited)
        inputs, ddp = Inputs(values, self._edit_trackers[module]), parallel.ddp_around(module)
        call = Call(
            module,
            args,
            kwargs,
            inputs,
            runtime.capture_rng(),
            point.restore,
            next_node_number(),
            ddp,
        )
        # No step follows a call that needs no gradient, so that cannot be left for the step.
        can_wait = torch.is_grad_enabled() and module in self._checked_once and not is_audited
        call.is_checked = (runtime.checks_each_call or not can_wait) and not self._is_excused(call)
        self._checked_once.add(module)
        with runtime.on_error(point.restore_statistics):
            call.audit = self._begin_audit(call, unit) if is_audited else None
            output, outcome, ranks = self._attempt(call)
            point.seal()
            inputs.note_edits()
            if call.audit is not None:
                output, outcome = self._conclude_audit(call, call.audit, output, outcome, ranks)
            if not outcome.ok:
                failed_output, output = [output], None
                output = self._recover(call, failed_output, outcome, ranks)
            elif not call.is_checked:
                call.restore, call.ranks = point.restore_attributes, ranks
        return call, self._as_on_other_ranks(call, output)

    def excuse(self, calls: list[Call]) -> None:
        """What these calls returned has done no harm."""
        for call in calls:
            if call.drop is not None and call.drop.in_fp32_too:
                self._excused.add(call.module)
                call.drop = None

    def _is_excused(self, call: Call) -> bool:
        """No step will judge an evaluation, so there the input must have gaps to hand on."""
        if call.module not in self._excused:
            return False
        return torch.is_grad_enabled() or not all(is_finite(t) for _, t in call.inputs.fields)

    def heal_late(self, calls: list[Call]) -> DroppedStep | None:
        """Repeat unchecked calls, and heal the first that fails. Its step is lost in any case."""
        drop = None
        for call in calls:
            if not call.is_checked and (drop is None or call.ranks.size > 1):
                found = self._repeat(call)  # the other ranks need this one, whatever was found
                drop = drop or found
        for call in calls[:1] if drop else ():
            call.restore()
        return drop

    def _repeat(self, call: Call) -> DroppedStep | None:
        def again() -> Outcome | DroppedStep:
            try:
                outcome = self._replay_for_output(call, call.ranks)[0].attempt(None)
            except InputsChanged:
                return DroppedStep("skip", messages.INPUTS_CHANGED)
            if outcome.error is not None:
                raise outcome.error  # the first run did not
            return outcome

        found = self.runtime.failsafe.attempt(Means.REPLAY, again, call.ranks) or UNDIAGNOSED
        if isinstance(found, DroppedStep) or found.ok:
            return found if isinstance(found, DroppedStep) else None
        verdict, _ = self._heal(call, call.ranks, found, [], sequel="")
        too_late = DroppedStep("skip", messages.PROMOTED_TOO_LATE)
        return verdict if isinstance(verdict, DroppedStep) else too_late

    def _attempt(self, call: Call) -> tuple[Any, Outcome, Ranks]:
        """Also return who takes part. Only a call that communicates is made by every rank."""
        runtime, output, raised = self.runtime, None, None
        before = parallel.collectives_so_far() if runtime.ranks.size > 1 else None
        replayable = error_kinds.may_be_the_audits if call.audit else error_kinds.may_be_precision
        try:
            forward = partial(self._forward, call)
            output = call.audit.forward(forward) if call.audit else forward()
        except Exception as error:
            if not replayable(error):
                raise
            raised = error
        joint = before is not None and (
            parallel.collectives_so_far() != before
            or runtime.tree.wrappers_in(call.module).forward_may_communicate
        )
        ranks = runtime.ranks if joint else ALONE

        def measure() -> Outcome:
            if raised is not None:
                raise raised
            if not call.is_checked:
                return Outcome(0.0, 0.0)
            return _measure(ranks, output, self._check_of(call))

        return output, run_checked(runtime.tree, ranks, measure, replayable), ranks

    def _forward(self, call: Call) -> Any:
        with self.runtime.autocast():  # the one outside may date from before a promotion
            return call.module(*call.args, **call.kwargs)

    def _begin_audit(self, call: Call, unit: Hashable) -> AuditedPass | None:
        runtime, tree = self.runtime, self.runtime.tree
        joint = tree.wrappers_in(call.module).forward_may_communicate
        replay = self._replay(call, runtime.ranks if joint else ALONE, partial(self._forward, call))
        return runtime.auditor.begin(unit, tree.subtree(call.module), replay, backward=False)

    def _conclude_audit(
        self, call: Call, audit: AuditedPass, output: Any, outcome: Outcome, ranks: Ranks
    ) -> tuple[Any, Outcome]:
        """A call that was replayed is redone: a replay may edit what the first graph has saved."""
        auditor, call.audit = self.runtime.auditor, None
        if outcome.error is not None:
            auditor.postpone(audit)
            replay, outputs = self._replay_for_output(call, ranks)
            outcome = auditor.redo_unwatched(outcome, replay, backward=False)
            return None if outcome.error else outputs[0], _as_checked(call, outcome)
        replay = self._replay(call, ranks, partial(self._forward, call))
        conclusion = auditor.conclude(audit, replay, backward=False)
        if conclusion is Conclusion.NO_SUSPECT:
            if torch.is_grad_enabled():
                call.audit = audit
                audit.pause()
            else:
                audit.close()
            return output, outcome
        if torch.is_grad_enabled():
            auditor.postpone(audit)  # its backward is still to be seen
        replay, outputs = self._replay_for_output(call, ranks)
        outcome = _as_checked(call, auditor.redo_cured(replay, backward=False))
        self._note_dtypes(call, _dtypes(output), ranks)
        return outputs[0] if outputs else None, outcome

    def _check_of(self, call: Call) -> OutputCheck:
        return OutputCheck(masking=call.module in self._masking)

    def _replay(self, call: Call, ranks: Ranks, forward: Callable[[], Any]) -> Replay:
        batch = MicroBatch(forward, call.inputs, call.restore_rng, restore_state=call.restore)
        return Replay(self.runtime.isolation, ranks, [batch], chain_undo(), list)

    def _replay_for_output(
        self, call: Call, ranks: Ranks, check: OutputCheck | None = None
    ) -> tuple[Replay, list[Any]]:
        """Also return a list that holds the output of the latest run, unless that raised."""
        outputs: list[Any] = []

        def forward() -> Tensor:
            outputs.clear()
            outputs.append(self._forward(call))
            return (check or self._check_of(call)).peak(outputs[0])

        return self._replay(call, ranks, forward), outputs

    def _recover(self, call: Call, held: list[Any], failed: Outcome, ranks: Ranks) -> Any:
        """Return the healed output, or else the one that failed, with `call.drop` set.

        Only `held` has the failed output, so that its graph can make room for that of a redo.
        """
        runtime, dtypes = self.runtime, _dtypes(held[0])
        as_it_failed = [
            call.inputs.capture_containers(),
            runtime.isolation.capture_everything().restore,
        ]

        def make_room() -> None:
            held.clear()
            as_it_failed.clear()

        def failed_output() -> Any:
            if held or failed.error is not None:
                chain_undo(*as_it_failed)()
                return held[0] if held else None
            replay, outputs = self._replay_for_output(call, ranks)
            if (error := replay.attempt(None).error) is not None:
                raise error
            return outputs[0]

        was_masking = call.module in self._masking
        verdict, healed = self._heal(call, ranks, failed, held, make_room)
        if isinstance(verdict, Outcome):
            call.healed = True
            self._note_dtypes(call, dtypes, ranks)
            return healed
        output = failed_output()
        if call.module in self._masking and not was_masking and failed.error is None:
            if _measure(ranks, output, self._check_of(call)).ok:
                return output  # its only fault is a -inf that fp32 has too
        # If the step turns out sound, what the call wrote must stand. Else the step undoes it.
        awaits_step = failed.error is None and torch.is_grad_enabled()
        if not awaits_step or not all(map(is_finite, call.module.buffers())):
            call.restore()
        call.drop = verdict
        call.undo_rng = unless_drawn_from(call.restore_rng, runtime.tree.devices)
        self._warn(call, failed)
        if failed.error is not None:
            raise failed.error  # there is no output to return
        return output

    def _heal(
        self,
        call: Call,
        ranks: Ranks,
        failed: Outcome,
        held: list[Any],
        make_room: Callable[[], object] | None = None,
        sequel: str = ", and the call was redone",
    ) -> tuple[Outcome | DroppedStep, Any]:
        """An output that is not finite in fp32 either may still have a fault besides."""
        triage_with = partial(self._triage, call, ranks, failed, make_room, sequel)
        verdict, healed = triage_with(self._check_of(call))
        if isinstance(verdict, Outcome) or not verdict.in_fp32_too:
            return verdict, healed
        masked, has_output = OutputCheck(masking=True), bool(held) and failed.error is None
        if has_output and _measure(ranks, held[0], masked).ok:
            self._masking.add(call.module)
            return verdict, None
        look = partial(self._check_from_fp32, call, ranks)
        check = self.runtime.failsafe.attempt(Means.REPLAY, look, ranks)
        if check is None or (has_output and held and _measure(ranks, held[0], check).ok):
            return verdict, None
        second, healed = triage_with(check)
        if isinstance(second, DroppedStep):
            return verdict, None
        if check.masking:
            self._masking.add(call.module)
        return second, healed

    def _check_from_fp32(self, call: Call, ranks: Ranks) -> OutputCheck | None:
        """Return what lets through all that the call returns in fp32, unless it raises there."""
        masked = OutputCheck(masking=True)
        replay, outputs = self._replay_for_output(call, ranks, masked)
        with self.runtime.regions.trying(all_in_fp32(self.runtime.regions)):
            outcome = replay.probe(None)
        if outcome.error is not None:
            return None
        return masked if outcome.ok else OutputCheck(gaps=gaps_in(outputs[0]))

    def _triage(
        self,
        call: Call,
        ranks: Ranks,
        failed: Outcome,
        make_room: Callable[[], object] | None,
        sequel: str,
        check: OutputCheck,
    ) -> tuple[Outcome | DroppedStep, Any]:
        runtime = self.runtime
        replay, outputs = self._replay_for_output(call, ranks, check)
        replay.make_room = [make_room] if make_room else []
        good = runtime.rollback.snapshots.good
        weights_have_changed = good is not None and good.step < runtime.run.step
        verdict = triage(
            runtime,
            replay,
            failed,
            backward=False,
            provisional=weights_have_changed and torch.is_grad_enabled(),
            sequel=lambda _: sequel,
        )
        return verdict, outputs[0] if isinstance(verdict, Outcome) else None

    def _note_dtypes(self, call: Call, unhealed: list[torch.dtype], ranks: Ranks) -> None:
        if ranks.size < self.runtime.ranks.size and unhealed:
            self._dtypes_elsewhere.setdefault(call.module, unhealed)

    def _as_on_other_ranks(self, call: Call, output: Any) -> Any:
        """The user may hand the output to a collective, which needs one dtype on all ranks."""
        if self._dtypes_elsewhere and not self.runtime.promotions.has_unshared:
            self._dtypes_elsewhere.clear()
        if (dtypes := self._dtypes_elsewhere.get(call.module)) is None:
            return output
        own = _dtypes(output)
        if own == dtypes or len(own) != len(dtypes):
            return output
        remaining = iter(dtypes)
        output = nested.map_tensors(lambda tensor: tensor.to(next(remaining)), output)
        if call.drop is None and not _measure(ALONE, output, self._check_of(call)).ok:
            call.drop = DroppedStep("skip", messages.UNFIT_FOR_OTHER_RANKS)
            self._warn(call, Outcome())
        return output

    def _warn(self, call: Call, outcome: Outcome) -> None:
        """In training the skip says why. In evaluation there is no step, so say it here, once."""
        assert call.drop is not None
        key = call.module, call.drop.cause
        if (outcome.error is not None or not torch.is_grad_enabled()) and key not in self._warned:
            self._warned.add(key)
            logger.warning(
                "A model call could not be healed: %s", call.drop.cause, extra={"own": True}
            )


def _measure(ranks: Ranks, output: Any, check: OutputCheck) -> Outcome:
    return Outcome(*gradients.read(ranks, [check.peak(output)]))


def _as_checked(call: Call, redone: Outcome) -> Outcome:
    """A redo is always measured, though the call's output may be for the step to judge."""
    return redone if call.is_checked or redone.error else Outcome(0.0, 0.0)


def _dtypes(output: Any) -> list[torch.dtype]:
    return [tensor.dtype for tensor in nested.tensors(output)]
