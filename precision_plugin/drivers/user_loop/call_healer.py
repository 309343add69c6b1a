"""Make one model call, and heal it before its output is returned."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import nn

from precision_plugin.base import error_kinds, nested, parallel
from precision_plugin.base.ranks import ALONE
from precision_plugin.diagnosis.sites import next_node_number
from precision_plugin.drivers.user_loop.call import Call
from precision_plugin.drivers.user_loop.call_triage import CallTriage
from precision_plugin.drivers.user_loop.output_check import OutputCheck
from precision_plugin.healing.failsafe import Means
from precision_plugin.numerics import gradients
from precision_plugin.numerics.finite import is_finite
from precision_plugin.replay.call_inputs import CallInputs
from precision_plugin.replay.inputs import InplaceEditTracker, Inputs
from precision_plugin.replay.replay import (
    InputsChanged,
    Outcome,
    run_checked,
)
from precision_plugin.replay.undo import chain_undo, unless_drawn_from
from precision_plugin.reporting import messages
from precision_plugin.reporting.incidents import logger
from precision_plugin.rollback.dropped_step import DroppedStep
from precision_plugin.training.auditor import AuditedPass, Conclusion
from precision_plugin.training.run import Runtime
from precision_plugin.training.triage import UNDIAGNOSED


class CallHealer:
    """Checks the output of each call, and remembers what it has learned of each module."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self._edit_trackers: dict[Hashable, InplaceEditTracker] = defaultdict(InplaceEditTracker)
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
        (inputs, tracker), ddp = self._save_inputs(module, values), parallel.ddp_around(module)
        call = Call(
            runtime,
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
            output, outcome = self._attempt(call)
            point.seal()
            inputs.note_edits()
            if isinstance(inputs, CallInputs):
                tracker.note(inputs.were_edited)
            if call.audit is not None:
                output, outcome = self._conclude_audit(call, call.audit, output, outcome)
            if not outcome.ok:
                failed_output, output = [output], None
                output = self._recover(call, failed_output, outcome)
            elif not call.is_checked:
                call.restore = point.restore_attributes
        return call, self._as_on_other_ranks(call, output)

    def _save_inputs(
        self, module: nn.Module, values: dict[str, Any]
    ) -> tuple[Inputs, InplaceEditTracker]:
        if torch.is_grad_enabled():
            tracker = self._edit_trackers[module]
            return Inputs(values, tracker), tracker
        # A prompt and a next token differ in how many tensors the cache holds.
        inputs = CallInputs(values)
        tracker = self._edit_trackers[module, len(inputs.fields).bit_length()]
        if tracker.edits_inputs is not False:
            inputs.keep_tensors(to_compare=tracker.edits_inputs is None)
        return inputs, tracker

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
                outcome = call.replay_for_output(self._check_of(call))[0].attempt(None)
            except InputsChanged:
                return DroppedStep("skip", messages.INPUTS_CHANGED)
            if outcome.error is not None:
                raise outcome.error  # the first run did not
            return outcome

        found = self.runtime.failsafe.attempt(Means.REPLAY, again, call.ranks) or UNDIAGNOSED
        if isinstance(found, DroppedStep):
            return found
        if found.ok:
            return None
        verdict = CallTriage(call, found, held=[], sequel="").run(self._check_of(call))
        return verdict.drop or DroppedStep("skip", messages.PROMOTED_TOO_LATE)

    def _attempt(self, call: Call) -> tuple[Any, Outcome]:
        """This sets `call.ranks`. Only a call that communicates is made by every rank."""
        runtime, output, raised = self.runtime, None, None
        before = parallel.collectives_so_far() if runtime.ranks.size > 1 else None
        replayable = error_kinds.may_be_the_audits if call.audit else error_kinds.may_be_precision
        try:
            output = call.audit.forward(call.forward) if call.audit else call.forward()
        except Exception as error:
            if not replayable(error):
                raise
            raised = error
        joint = before is not None and (
            parallel.collectives_so_far() != before
            or runtime.tree.wrappers_in(call.module).forward_may_communicate
        )
        call.ranks = runtime.ranks if joint else ALONE

        def measure() -> Outcome:
            if raised is not None:
                raise raised
            if not call.is_checked:
                return Outcome(0.0, 0.0)
            return self._check_of(call).measure(call.ranks, output)

        return output, run_checked(runtime.tree, call.ranks, measure, replayable)

    def _check_of(self, call: Call) -> OutputCheck:
        return OutputCheck(masking=call.module in self._masking)

    def _begin_audit(self, call: Call, unit: Hashable) -> AuditedPass | None:
        runtime, tree = self.runtime, self.runtime.tree
        joint = tree.wrappers_in(call.module).forward_may_communicate
        replay = call.replay(runtime.ranks if joint else ALONE)
        return runtime.auditor.begin(unit, tree.subtree(call.module), replay, backward=False)

    def _conclude_audit(
        self, call: Call, audit: AuditedPass, output: Any, outcome: Outcome
    ) -> tuple[Any, Outcome]:
        """A call that was replayed is redone: a replay may edit what the first graph has saved."""
        auditor, call.audit = self.runtime.auditor, None
        redo, outputs = call.replay_for_output(self._check_of(call))
        if outcome.error is not None:
            auditor.postpone(audit)
            outcome = auditor.redo_unwatched(outcome, redo, backward=False)
            return None if outcome.error else outputs[0], _as_checked(call, outcome)
        conclusion = auditor.conclude(audit, call.replay(call.ranks), backward=False)
        if conclusion is Conclusion.NO_SUSPECT:
            if torch.is_grad_enabled():
                call.audit = audit
                audit.pause()
            else:
                audit.close()
            return output, outcome
        if torch.is_grad_enabled():
            auditor.postpone(audit)  # its backward is still to be seen
        outcome = _as_checked(call, auditor.redo_cured(redo, backward=False))
        self._note_dtypes(call, _dtypes(output))
        return outputs[0] if outputs else None, outcome

    def _recover(self, call: Call, held: list[Any], failed: Outcome) -> Any:
        """Return the healed output, or else the one that failed, with `call.drop` set.

        Only `held` has the failed output, so that its graph can make room for that of a redo.
        """
        runtime, dtypes = self.runtime, _dtypes(held[0])
        as_it_failed = [
            call.inputs.capture_containers(),
            runtime.isolation.capture_everything().restore,
        ]

        stand_in: list[Callable[[], Any]] = []

        def make_room() -> None:
            stand_in.extend(_kept_on_host(each) for each in held if _can_be_detached(each))
            held.clear()
            as_it_failed.clear()

        def failed_output() -> Any:
            if held or failed.error is not None:
                chain_undo(*as_it_failed)()
                return held[0] if held else None
            replay, outputs = call.replay_for_output(self._check_of(call))
            try:
                if (error := replay.attempt(None).error) is not None:
                    raise error
            except Exception as raised:
                if not (stand_in and error_kinds.is_survivable(raised)):
                    raise
            call.has_lost_graph = not outputs
            return outputs[0] if outputs else stand_in[0]()

        verdict = CallTriage(call, failed, held, make_room).run(self._check_of(call))
        if verdict.masks:
            self._masking.add(call.module)
        if verdict.drop is None:
            call.healed = True
            self._note_dtypes(call, dtypes)
            return verdict.output
        output = failed_output()
        if verdict.masks:  # its only fault is a -inf that fp32 has too
            return output
        # If the step turns out sound, what the call wrote must stand. If not, the step undoes it.
        # In an evaluation it stands if nothing was wrong with the input or with half precision.
        is_own_doing = verdict.drop.in_fp32_too and all(is_finite(t) for _, t in call.inputs.fields)
        stands = failed.error is None and (torch.is_grad_enabled() or is_own_doing)
        if not stands or not all(map(is_finite, call.module.buffers())):
            call.restore()
        call.drop = verdict.drop
        call.undo_rng = unless_drawn_from(call.restore_rng, runtime.tree.devices)
        self._warn(call, failed)
        if failed.error is not None:
            raise failed.error  # there is no output to return
        return output

    def _note_dtypes(self, call: Call, unhealed: list[torch.dtype]) -> None:
        if call.ranks.size < self.runtime.ranks.size and unhealed:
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
        if call.drop is None and not self._check_of(call).measure(ALONE, output).ok:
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


def _as_checked(call: Call, redone: Outcome) -> Outcome:
    """A redo is always measured, though the call's output may be for the step to judge."""
    return redone if call.is_checked or redone.error else Outcome(0.0, 0.0)


def _can_be_detached(output: Any) -> bool:
    """An object such as a KV cache cannot be copied apart from the graph, which it would keep."""
    plain = set(map(id, nested.tensors(output)))
    reachable = Inputs({"output": output}, InplaceEditTracker(edits_inputs=False)).fields
    return all(id(each) in plain or each.grad_fn is None for _, each in reachable)


def _kept_on_host(output: Any) -> Callable[[], Any]:
    """Return what makes an output with the same values, whose graph leads nowhere."""
    places = iter([(each.device, each.requires_grad) for each in nested.tensors(output)])
    values = nested.map_tensors(gradients.host_copy, output)

    def put_back(value: torch.Tensor) -> torch.Tensor:
        device, requires_grad = next(places)
        return value.to(device).requires_grad_(requires_grad).clone()

    return lambda: nested.map_tensors(put_back, values)


def _dtypes(output: Any) -> list[torch.dtype]:
    return [tensor.dtype for tensor in nested.tensors(output)]
