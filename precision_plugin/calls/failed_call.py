"""Heal one call that raised, or whose output is not finite.

Not all that is not finite is a fault. So if the output fails in fp32 too, two more things are
tried:

    its only flaw is -inf                 it is a mask, and the output stands
    half has flaws that fp32 has not      those are healed, and the others let through
"""

from collections.abc import Callable
from typing import Any, Generic

import torch
from torch import Tensor

from precision_plugin.base import error_kinds, nested
from precision_plugin.calls.call import Call, Checked, F, Heal
from precision_plugin.calls.output_check import MASKED, OutputCheck, gaps_in
from precision_plugin.diagnosis.search import probe_in_fp32
from precision_plugin.healing.failsafe import Failsafe, Means
from precision_plugin.numerics import gradients
from precision_plugin.numerics.regions import Regions
from precision_plugin.replay.first_run import FirstRun
from precision_plugin.replay.outcome import SOUND, Outcome
from precision_plugin.replay.save_point import Isolation
from precision_plugin.replay.state import FROM_A_BATCH, SavedState


class FailedCall(Generic[F]):
    """One diagnosis, made by the ranks that made the call."""

    def __init__(
        self,
        call: Call,
        checked: Checked[F],
        isolation: Isolation,
        regions: Regions,
        failsafe: Failsafe,
    ) -> None:
        self._call, self._checked, self._failed = call, checked, checked.outcome
        self._isolation, self._regions, self._failsafe = isolation, regions, failsafe
        self._first_run: FirstRun | None = FirstRun(isolation, [call.inputs])
        """None once that, and its output, have been let go of to make room for a redo."""
        self._stand_in: Callable[[], Any] | None = None
        """Makes an output with the values of the one that was let go of."""
        self._may_let_go = torch.is_grad_enabled()

    def heal(self, check: OutputCheck, heal: Heal[F]) -> bool:
        """Returns whether the module has turned out to return -inf on purpose."""
        checked, dtypes = self._checked, self._checked.dtypes()
        try:
            fault, masks = self.diagnose(check, heal, has_output=self._failed.error is None)
        except BaseException as error:
            if self._first_run is not None and not error_kinds.is_fatal(error):
                self._first_run.restore()
            raise
        if fault is not None:
            self._go_back_to_first_run(check)
            checked.outcome, checked.fault = (SOUND, None) if masks else (self._failed, fault)
            return masks
        self._call.healed, checked.first_dtypes = True, checked.first_dtypes or dtypes
        return masks

    def observe(self, check: OutputCheck, heal: Heal[F]) -> bool:
        """As `heal`, but the first run stands in any case, with its output or its exception."""
        checked, first_run, error = self._checked, self._first_run, self._failed.error
        assert first_run is not None
        output, frames = checked.output, error.__traceback__ if error else None
        self._may_let_go = False
        fault, masks = None, False
        with first_run.standing():
            try:
                fault, masks = self.diagnose(check, heal, has_output=error is None)
            except Exception as raised:
                if not error_kinds.is_survivable(raised):
                    raise
                if error is None:  # or this is the user's own exception, which is to come
                    self._failsafe.note_failure(Means.REPLAY, raised, self._call.ranks)
        if error is not None:
            error.__traceback__ = frames
        is_only_a_mask = masks and fault is not None
        checked.output = output
        checked.outcome, checked.fault = (SOUND, None) if is_only_a_mask else (self._failed, fault)
        return masks

    def diagnose(
        self, check: OutputCheck, heal: Heal[F], has_output: bool
    ) -> tuple[F | None, bool]:
        """Return why it was not healed, and whether it masks."""
        fault = self._redo(check, heal)
        if fault is None or not fault.in_fp32_too:
            return fault, False
        if has_output and self._passes(MASKED):
            return fault, True
        lenient = self._failsafe.attempt(Means.REPLAY, self._check_from_fp32, self._call.ranks)
        if lenient is None or (has_output and self._passes(lenient)):
            return fault, False
        return (fault, False) if self._redo(lenient, heal) else (None, lenient.masking)

    def _redo(self, check: OutputCheck, heal: Heal[F]) -> F | None:
        replay, outputs = self._call.checked_replay(self._isolation, check)
        if self._may_let_go:
            replay.make_room = [self._let_go_of_first_run]
        result = heal(replay, self._failed)
        if not isinstance(result, Outcome):
            return result
        self._checked.output, self._checked.outcome = outputs[0], result
        return None

    def _passes(self, check: OutputCheck) -> bool:
        ranks = self._call.ranks
        return (
            ranks.all(self._first_run is not None) and check.measure(ranks, self._checked.output).ok
        )

    def _check_from_fp32(self) -> OutputCheck | None:
        """Return what lets through all that the call returns in fp32, unless it raises there."""
        replay, outputs = self._call.checked_replay(self._isolation, MASKED)
        outcome = probe_in_fp32(replay, self._regions, None)
        if outcome.error is not None:
            return None
        return MASKED if outcome.ok else OutputCheck(gaps=gaps_in(outputs[0]))

    def _let_go_of_first_run(self) -> None:
        """Its graph holds as much memory as that of a redo will need."""
        checked = self._checked
        if self._first_run is not None and _can_be_detached(checked.output):
            self._stand_in = _kept_on_host(checked.output)
        self._first_run = checked.output = None

    def _go_back_to_first_run(self, check: OutputCheck) -> None:
        """Leave the model and the output as stock would have, making them again if need be."""
        if self._first_run is not None:
            self._first_run.restore()
        elif self._failed.error is None:
            replay, outputs = self._call.checked_replay(self._isolation, check)
            try:
                if (error := replay.attempt(None).error) is not None:
                    raise error
            except Exception as raised:
                if self._stand_in is None or not error_kinds.is_survivable(raised):
                    raise
                outputs[:] = [self._stand_in()]
                self._call.has_lost_graph = True
            self._checked.output = outputs[0]


def _can_be_detached(output: Any) -> bool:
    """An object such as a KV cache cannot be copied apart from the graph, which it would keep."""
    plain = set(map(id, nested.tensors(output)))
    reachable = SavedState({"output": output}, FROM_A_BATCH, set()).fields
    return all(id(each) in plain or each.grad_fn is None for _, each in reachable)


def _kept_on_host(output: Any) -> Callable[[], Any]:
    """Return what makes an output with the same values, whose graph leads nowhere."""
    places = iter([(each.device, each.requires_grad) for each in nested.tensors(output)])
    values = nested.map_tensors(gradients.host_copy, output)

    def put_back(value: Tensor) -> Tensor:
        device, requires_grad = next(places)
        return value.to(device).requires_grad_(requires_grad).clone()

    return lambda: nested.map_tensors(put_back, values)
