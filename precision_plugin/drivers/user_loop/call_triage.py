"""Diagnose one model call whose output is not finite, and make it again if that can be mended."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from precision_plugin.diagnosis.search import all_in_fp32
from precision_plugin.drivers.user_loop.call import Call
from precision_plugin.drivers.user_loop.output_check import MASKED, OutputCheck, gaps_in
from precision_plugin.healing.failsafe import Means
from precision_plugin.replay.replay import Outcome
from precision_plugin.rollback.dropped_step import DroppedStep
from precision_plugin.training.triage import triage


class CallVerdict(NamedTuple):
    """How the diagnosis of a call ended."""

    drop: DroppedStep | None
    """Why it could not be healed."""
    output: Any = None
    """The healed one."""
    masks: bool = False
    """Whether the module turned out to return -inf on purpose."""


@dataclass
class CallTriage:
    """One diagnosis, made by the ranks that made the call."""

    call: Call
    failed: Outcome
    held: list[Any]
    """The output that failed, until `make_room` lets go of it."""
    make_room: Callable[[], object] | None = None
    sequel: str = ", and the call was redone"

    def run(self, check: OutputCheck) -> CallVerdict:
        """An output that is not finite in fp32 either may still have a fault besides."""
        first = self._triage(check)
        if first.drop is None or not first.drop.in_fp32_too:
            return first
        if self._passes(MASKED):
            return first._replace(masks=True)
        failsafe = self.call.runtime.failsafe
        lenient = failsafe.attempt(Means.REPLAY, self._check_from_fp32, self.call.ranks)
        if lenient is None or self._passes(lenient):
            return first
        second = self._triage(lenient)
        return first if second.drop else second._replace(masks=lenient.masking)

    def _passes(self, check: OutputCheck) -> bool:
        has_output = self.call.ranks.all(bool(self.held)) and self.failed.error is None
        return has_output and check.measure(self.call.ranks, self.held[0]).ok

    def _check_from_fp32(self) -> OutputCheck | None:
        """Return what lets through all that the call returns in fp32, unless it raises there."""
        regions = self.call.runtime.regions
        replay, outputs = self.call.replay_for_output(MASKED)
        with regions.trying(all_in_fp32(regions)):
            outcome = replay.probe(None)
        if outcome.error is not None:
            return None
        return MASKED if outcome.ok else OutputCheck(gaps=gaps_in(outputs[0]))

    def _triage(self, check: OutputCheck) -> CallVerdict:
        runtime = self.call.runtime
        replay, outputs = self.call.replay_for_output(check)
        replay.make_room = [self.make_room] if self.make_room else []
        good = runtime.rollback.snapshots.good
        weights_have_changed = good is not None and good.step < runtime.run.step
        verdict = triage(
            runtime,
            replay,
            self.failed,
            backward=False,
            provisional=weights_have_changed and torch.is_grad_enabled(),
            sequel=lambda _: self.sequel,
        )
        if isinstance(verdict, DroppedStep):
            return CallVerdict(verdict)
        return CallVerdict(None, outputs[0])
