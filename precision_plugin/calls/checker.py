"""Make one call of a module, and see that its output is sound before it is returned.

    save       the arguments, the generators, and what the model may write
    run        the user's code, once, and under an audit if one is due
    measure    the output, with one wait for the device
    conclude   the audit, which may promote modules and redo the call
    heal       an output that is not finite, or an exception (`failed_call.py`)

Training and serving both come here. Each decides for itself when an audit is due, and what becomes
of a call that could not be healed.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes

from precision_plugin.base import error_kinds, parallel
from precision_plugin.base.ranks import ALONE, Ranks
from precision_plugin.base.torch_internals import ops_as_under_no_grad
from precision_plugin.calls.call import Call, CallKind, Checked, F, Heal, Masks
from precision_plugin.calls.failed_call import FailedCall
from precision_plugin.calls.output_check import MASKED, STRICT, OutputCheck, tensors_of
from precision_plugin.healing.auditor import AuditedPass, Auditor, Conclusion
from precision_plugin.healing.failsafe import Failsafe
from precision_plugin.numerics.finite import can_overflow
from precision_plugin.policy.precision import Precision
from precision_plugin.replay.inputs import Edits
from precision_plugin.replay.outcome import SOUND, Outcome, run_checked
from precision_plugin.replay.save_point import Isolation, SavePoint
from precision_plugin.replay.undo import Undo, nothing


class CallChecker:
    """Remembers each kind of call, and which modules mask."""

    def __init__(
        self,
        precision: Precision,
        isolation: Isolation,
        auditor: Auditor,
        failsafe: Failsafe,
        ranks: Ranks = ALONE,
        trains: bool = False,
    ) -> None:
        """If the client `trains`, a step will judge each call that is made with gradients on."""
        self._isolation, self._tree, self._auditor = isolation, isolation.tree, auditor
        self._failsafe, self._ranks, self._trains = failsafe, ranks, trains
        self._precision = precision
        self._kinds: dict[Hashable, CallKind] = {}
        self._masks: dict[nn.Module, Masks] = {}
        self._is_observing = precision.is_observing
        self.has_let_one_through = False
        """Whether an observed call has failed, and its output has gone on with no `fault`."""

    def kind_of(self, module: nn.Module, detail: Hashable = None) -> CallKind:
        key = module, module.training, torch.is_grad_enabled(), detail
        return self._kinds.get(key) or self._kinds.setdefault(key, CallKind())

    def forget(self) -> None:
        """The model has other parts than it had."""
        self._kinds, self._masks = {}, {}

    def forget_let_through(self) -> None:
        """A new step begins, so the next NaN in an input is not from that call."""
        self.has_let_one_through = False

    def check_of(self, call: Call) -> OutputCheck:
        return MASKED if self._masks and self._masks.get(call.module) is Masks.MAKES else STRICT

    def run(
        self,
        call: Call,
        heal: Heal[F],
        audit_at: int | None = None,
        *,
        statistics: Undo | None = None,
        watched_by: AuditedPass | None = None,
        compiled_by: nn.Module | None = None,
        after_first_run: Callable[[SavePoint], None] | None = None,
    ) -> Checked[F]:
        """Make the call, with a save point.

        Args:
            audit_at: The time by its kind's schedule, if an audit is due.
            statistics: A capture of the model's that is still current.
            watched_by: An audit of more than this call, which the client will conclude.
            compiled_by: The wrapper that the call came through, if `call.module` is not that.
            after_first_run: For a client that would know what the run has written.
        """
        is_due = audit_at is not None
        point = self._isolation.capture(call.module, is_due, statistics=statistics)
        call.restore, call.restore_statistics = point.restore, point.restore_statistics
        self._save_inputs(call, is_due)
        audit = watched_by
        if audit is None and audit_at is not None:
            audit = self._begin_audit(call, audit_at, compiled_by)
        checked: Checked[F] = self._first_run(call, audit)
        point.end_first_run()
        call.inputs.note_edits()
        if after_first_run is not None:
            after_first_run(point)
        if watched_by is not None and checked.outcome.ok:
            call.audit = watched_by
        elif audit is not None:
            with _replaying_unseen():
                self._conclude_audit(call, audit, checked)
        if not checked.outcome.ok:
            self.heal(call, checked, heal)
        elif self._is_observing and call.is_checked:
            call.kind.recurrence.note_success()
        elif not call.is_checked:
            call.restore = point.restore_attributes  # the step will see to the statistics
        return checked

    def run_unsaved(self, call: Call) -> Checked[Any]:
        """Make a call that writes nothing in the model. If it fails, the client calls `heal`."""
        self._save_inputs(call, is_due=False)
        return self._first_run(call, None)

    def heal(self, call: Call, checked: Checked[F], heal: Heal[F]) -> None:
        """Put a finite output in `checked`, or else leave the one that failed, with a `fault`."""
        if self._hands_on_a_mask(call, checked):
            checked.outcome = SOUND
            return
        as_drawn = self._keep_draws(checked)
        with _replaying_unseen():
            act = self._observe if self._is_observing else self._heal
            if act(call, checked, heal):
                self._masks[call.module] = (
                    Masks.HANDS_ON if self._may_hand_on(call) else Masks.MAKES
                )
        as_drawn()

    def heal_for_later(self, call: Call, failed: Outcome, heal: Heal[F]) -> F | None:
        """Heal a call whose output has been used already, so that the next one will be sound."""
        with _replaying_unseen():
            checked: Checked[F] = Checked(None, failed)
            return self._failed(call, checked).diagnose(
                self.check_of(call), heal, has_output=False
            )[0]

    def audit_again(self, call: Call, checked: Checked[F], heal: Heal[F]) -> None:
        """Audit a healed call by a replay. It has become finite, but may still be wrong."""
        if self._auditor.is_on:
            with _replaying_unseen():
                replay = call.replay(self._isolation)
                conclusion = self._auditor.examine(call.kind.schedule, None, replay, backward=False)
                self._redo_if_need_be(call, checked, conclusion)
            if not checked.outcome.ok:
                self.heal(call, checked, heal)

    def _heal(self, call: Call, checked: Checked[F], heal: Heal[F]) -> bool:
        return self._failed(call, checked).heal(self.check_of(call), heal)

    def _observe(self, call: Call, checked: Checked[F], heal: Heal[F]) -> bool:
        """The output stays the one that failed. It has a `fault` only if a diagnosis found one."""
        recurrence, known, masks = call.kind.recurrence, self._precision.withheld, False
        was_handed_it = self.has_let_one_through and not call.inputs_are_finite()
        # The ranks' counts may differ: under DDP, only some of a step's calls are made together.
        if call.ranks.all(not was_handed_it) and not call.ranks.all(not recurrence.note_failure()):
            with self._precision.trial():
                masks = self._failed(call, checked).observe(self.check_of(call), heal)
            recurrence.note_look(not call.ranks.all(self._precision.withheld == known))
        self.has_let_one_through |= checked.fault is None and not checked.outcome.ok
        return masks

    def _failed(self, call: Call, checked: Checked[F]) -> FailedCall[F]:
        return FailedCall(call, checked, self._isolation, self._precision.regions, self._failsafe)

    def _save_inputs(self, call: Call, is_due: bool) -> None:
        # Without a graph, nothing but a checksum may show that a cache was written.
        is_learning = is_due or call.kind.history.edits is Edits.UNKNOWN
        call.inputs.keep_copies(call.kind.history, is_learning and not torch.is_grad_enabled())
        call.restore_rng = self._isolation.capture_rng()

    def _first_run(self, call: Call, audit: AuditedPass | None) -> Checked[Any]:
        """This sets `call.ranks`. Only a call that communicates is made by every rank."""
        output, raised = None, None
        collectives = parallel.collectives_so_far() if self._ranks.size > 1 else None
        replayable = error_kinds.may_be_the_audits if audit else error_kinds.may_be_precision
        try:
            output = call.forward() if audit is None else _watch(call, audit)
        except Exception as error:
            if not replayable(error):
                raise
            raised = error
        if collectives is not None:
            has_communicated = parallel.collectives_so_far() != collectives
            kind = call.kind
            if raised is None and kind.always_communicates is not False:
                kind.always_communicates = has_communicated
            # A call that has raised may have stopped short of a collective that the others began.
            is_joint = has_communicated or kind.always_communicates
            call.ranks = self._ranks if is_joint else self._ranks_expected(call)

        def measure() -> Outcome:
            if raised is not None:
                raise raised
            return self.check_of(call).measure(call.ranks, output) if call.is_checked else SOUND

        return Checked(output, run_checked(self._tree, call.ranks, measure, replayable))

    def _ranks_expected(self, call: Call) -> Ranks:
        may_communicate = self._tree.wrappers_in(call.module).forward_may_communicate
        return self._ranks if may_communicate else ALONE

    def _begin_audit(self, call: Call, now: int, wrapper: nn.Module | None) -> AuditedPass | None:
        replay = call.replay(self._isolation, self._ranks_expected(call))
        modules = self._tree.subtree(call.module if wrapper is None else wrapper)
        with _replaying_unseen():
            return self._auditor.begin(call.kind.schedule, now, modules, replay, backward=False)

    def _conclude_audit(self, call: Call, audit: AuditedPass, checked: Checked[Any]) -> None:
        auditor, failed = self._auditor, checked.outcome
        if not failed.ok:
            auditor.postpone(audit)
            if failed.error is not None:
                replay, outputs = call.checked_replay(self._isolation, self.check_of(call))
                _take(call, checked, auditor.redo_unwatched(failed, replay, False), outputs)
            return
        conclusion = auditor.conclude(audit, call.replay(self._isolation), backward=False)
        awaits_backward = self._step_follows()
        if conclusion is Conclusion.NO_SUSPECT and awaits_backward:
            call.audit = audit
            audit.pause()
            return
        audit.close()
        if awaits_backward:
            audit.schedule.retry()  # its backward is still to be seen
        self._redo_if_need_be(call, checked, conclusion)

    def _redo_if_need_be(self, call: Call, checked: Checked[Any], conclusion: Conclusion) -> None:
        """An output that has a graph is redone after any replay, which may edit what it saved."""
        has_graph = torch.is_grad_enabled()
        if conclusion is Conclusion.NO_SUSPECT or (
            conclusion is Conclusion.REPLAYED and not has_graph
        ):
            return
        if conclusion is Conclusion.HEALED:
            call.kind.schedule.retry()  # one fault can hide another
        replay, outputs = call.checked_replay(self._isolation, self.check_of(call))
        as_drawn = self._keep_draws(checked)
        checked.first_dtypes = checked.first_dtypes or checked.dtypes()
        _take(call, checked, self._auditor.redo(replay, backward=False), outputs)
        as_drawn()

    def _hands_on_a_mask(self, call: Call, checked: Checked[Any]) -> bool:
        """Whether its only fault is -inf, and it was given some, as others before it were."""
        if checked.outcome.error is not None or self._masks.get(call.module) is not Masks.HANDS_ON:
            return False
        return self._may_hand_on(call) and MASKED.measure(ALONE, checked.output).ok

    def _may_hand_on(self, call: Call) -> bool:
        """Telling takes more reads in each call, which is worth it where no step will judge it."""
        if call.ranks.size > 1 or self._step_follows():
            return False
        return any(can_overflow(t) and bool(t.isinf().any()) for _, t in call.inputs.fields)

    def _keep_draws(self, checked: Checked[Any]) -> Undo:
        """Outside a step, other threads may have drawn since the call began, and must not again."""
        if self._step_follows() or checked.outcome.error is not None:
            return nothing
        return self._isolation.capture_rng()

    def _step_follows(self) -> bool:
        return self._trains and torch.is_grad_enabled()


def _watch(call: Call, audit: AuditedPass) -> Any:
    with ops_as_under_no_grad():
        with audit.watching():
            output = call.forward()
        audit.note_result(tensors_of(output))
    return output


def _take(call: Call, checked: Checked[Any], redone: Outcome, outputs: list[Any]) -> None:
    """A redo is always measured, though the call's output may be for the step to judge."""
    checked.output = None if redone.error else outputs[0]
    checked.outcome = redone if call.is_checked or redone.error else SOUND


@contextmanager
def _replaying_unseen() -> Iterator[None]:
    """Whoever watches the call, such as another guard's audit, is not shown its replays."""
    with _disable_current_modes(), ops_as_under_no_grad():
        yield
