"""Make a call while no other thread is in the model: with a save point, a study or a repair."""

from collections.abc import Hashable, Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes

from precision_plugin.auditing.measurement import Measurement
from precision_plugin.auditing.shadow_pass import ShadowPass
from precision_plugin.base import error_kinds
from precision_plugin.healing.failsafe import Failsafe, Means
from precision_plugin.policy.precision import Precision
from precision_plugin.replay.call_inputs import CallInputs
from precision_plugin.replay.replay import Outcome
from precision_plugin.replay.save_point import Isolation, SavePoint
from precision_plugin.replay.undo import capture_rng
from precision_plugin.serving.call import ServedCall
from precision_plugin.serving.call_kinds import CallKind, kind_key
from precision_plugin.serving.contexts import ops_as_under_no_grad
from precision_plugin.serving.repairs import Record, Repairer
from precision_plugin.serving.writes import WriteDetector
from precision_plugin.settings import Settings


class Checker:
    """Remembers each kind of call, and does whatever takes more than one read of the output."""

    def __init__(
        self, precision: Precision, settings: Settings, record: Record, failsafe: Failsafe
    ) -> None:
        self._precision, self._settings, self._failsafe = precision, settings, failsafe
        self._isolation = Isolation(precision.tree)
        self._repairer = Repairer(precision, self._isolation, settings, record, failsafe)
        self._kinds: dict[Hashable, CallKind] = {}

    @property
    def _audits(self) -> bool:
        return self._settings.audit and not self._failsafe.has_given_up(Means.AUDIT)

    def kind_of(
        self, module: nn.Module, dtype: torch.dtype, values: Mapping[str, Any], inputs: CallInputs
    ) -> CallKind:
        key = dtype, kind_key(module, values, inputs)
        return self._kinds.get(key) or self._kinds.setdefault(key, CallKind())

    def forget(self) -> None:
        """The model has other parts than it had."""
        self._isolation.rescan()
        self._kinds = {}

    def run_with_save_point(self, call: ServedCall) -> None:
        point = self._save(call, study=False)
        outcome = call.first_run(call.run)
        point.seal()
        if not outcome.ok:
            self.repair(call, outcome, is_stale=False)

    def study(self, call: ServedCall, is_compiled: bool) -> None:
        """Learn what the call writes, and audit it. Compiled code is audited by an eager replay."""
        tree, kind, inputs = self._precision.tree, call.kind, call.inputs
        inputs.keep_tensors(to_compare=True)
        point = self._save(call, study=True)
        writes = WriteDetector(point.holders, tree.devices)
        shadowed = self._audits and not is_compiled
        outcome, seen = self._first_run(call, shadowed)
        point.seal()
        inputs.note_edits()
        kind.edits_inputs |= inputs.were_edited
        kind.note_study(inputs.size, wrote=bool(point.learn_writes()) or writes.saw_a_write())
        raised_under_audit = shadowed and outcome.error is not None
        if raised_under_audit:
            with _replays():
                outcome = self._repairer.redo_unwatched(call, outcome)
        if not outcome.ok:
            self.repair(call, outcome, is_stale=False)
        elif self._audits and not raised_under_audit:
            with _replays():
                self._repairer.audit(call, seen)

    def repair(self, call: ServedCall, failed: Outcome, is_stale: bool) -> None:
        """A call that has become finite may still be wrong, so it is audited too."""
        if call.hands_on_a_mask(failed):
            return
        try:
            with _replays():
                if self._repairer.heal(call, failed, is_stale) and self._audits:
                    self._repairer.audit(call, None)
        finally:
            call.kind.edits_inputs |= call.inputs.were_edited
            call.kind.writes_state |= bool(self._isolation.missed)
            self._isolation.missed = []

    def _save(self, call: ServedCall, study: bool) -> SavePoint:
        point = self._isolation.capture(call.module, study)
        call.restore_state = point.restore
        call.restore_rng = capture_rng(self._precision.tree.devices)
        return point

    def _first_run(self, call: ServedCall, shadowed: bool) -> tuple[Outcome, Measurement | None]:
        if not shadowed:
            return call.first_run(call.run), None
        with closing(ShadowPass(self._precision.tree, self._precision.dtype)) as shadow:

            def run() -> list[torch.Tensor]:
                with ops_as_under_no_grad():
                    return shadow.forward(call.run)

            outcome, seen = call.first_run(run, error_kinds.may_be_the_audits), shadow.measurement()
        return outcome, None if seen.ran_compiled_code else seen


@contextmanager
def _replays() -> Iterator[None]:
    """Whoever watches the call, such as the audit of a training step, is not shown its replays."""
    with _disable_current_modes(), ops_as_under_no_grad():
        yield
