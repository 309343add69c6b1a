"""A step made of micro-batches whose loss can be computed again."""

import math
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from precision_plugin.auditing.replays import shadowed
from precision_plugin.diagnosis.replay import MicroBatch, Outcome, Replay
from precision_plugin.isolation.inputs import Inputs
from precision_plugin.isolation.save_point import SavePoint
from precision_plugin.isolation.undo import Undo, chain_undo
from precision_plugin.numerics import gradients
from precision_plugin.recovery.dropped_step import DroppedStep
from precision_plugin.runtime.attempt import Attempt
from precision_plugin.runtime.auditor import AuditedPass, Conclusion
from precision_plugin.runtime.runtime import Runtime
from precision_plugin.runtime.triage import triage

Check = Literal["nothing", "loss", "gradients"]


class ClosureStep:
    """Runs micro-batches as they arrive, and triages them together. Its `attempt` ends the step."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime, self.attempt = runtime, Attempt(runtime)
        self._batches: list[MicroBatch] = []
        self.attempt.batches = self._batches
        self._losses: list[Tensor] = []
        self._points: list[SavePoint] = []
        self._follows_on = False
        """Whether the next micro-batch comes straight after the last, with no user code between."""
        self.carried: gradients.Stash = []
        """Unscaled gradients from before the first micro-batch, which a redo must add to."""

    @property
    def has_loss(self) -> bool:
        return bool(self._losses)

    def add(
        self,
        forward: Callable[[], Tensor | None],
        values: Mapping[str, Any],
        check: Check,
        capture_result: Callable[[], Undo],
        backward: Callable[[Tensor], object] = Tensor.backward,
    ) -> None:
        """Run one micro-batch, whose inputs are `values`.

        Check "gradients" after the last. Check the "loss" of an earlier one if the framework will
        show it to a logger before the step ends; each check costs a host read. `capture_result`
        covers whatever else `forward` hands back, which the replays of an audit must not replace.
        """
        runtime, attempt = self.runtime, self.attempt
        with runtime.on_error(attempt.undo):
            batch = MicroBatch(
                forward, Inputs(values, runtime.edit_tracker), chain_undo(), backward
            )
            self._save_state(batch)
            self._batches.append(batch)
            self._follows_on = check == "nothing"
            if len(self._batches) == 1 and (audit := attempt.begin_audit(self._replay)):
                outcome = self._run_audited(batch, check, audit, capture_result)
            else:
                outcome = attempt.run(partial(self._run, batch, check))
            batch.inputs.note_edits()
            if not self._follows_on or outcome.error:
                self._points[-1].seal()
                if attempt.drop is None:
                    attempt.note(outcome if outcome.ok else self._triage(outcome))
                else:
                    self._points[-1].restore()  # the step is lost already, and this may be why

    def factor(self, max_norm: float | None = None) -> float:
        """Return the one number that both unscales and clips the gradients."""
        return gradients.clip_factor(self.attempt.norm, max_norm) / self.runtime.run.scale.value

    def _save_state(self, batch: MicroBatch) -> None:
        """A replay of a later micro-batch keeps what the user's code did just before it."""
        runtime, attempt = self.runtime, self.attempt
        if not self._batches:
            self._points.append(attempt.begin())
            batch.restore_state, batch.restore_rng = self._points[0].restore, attempt.undo_rng
            return
        batch.restore_rng = runtime.capture_rng()
        if not self._follows_on:
            self._points.append(runtime.isolation.capture())
            batch.restore_state, attempt.undo_rng = self._points[-1].restore, chain_undo()

    def _run(self, batch: MicroBatch, check: Check) -> Outcome:
        runtime = self.runtime
        scale = runtime.run.scale.value if self.attempt.drop is None else None
        if (loss := batch.run(runtime.ranks, scale)) is not None:
            self._losses.append(loss)
        if check == "nothing":
            runtime.ranks.sync()
            return Outcome()
        measured = runtime.state.optimized() if check == "gradients" else ()
        return Outcome(*gradients.read(runtime.ranks, self._losses, measured))

    def _run_audited(
        self,
        batch: MicroBatch,
        check: Check,
        audit: AuditedPass,
        capture_result: Callable[[], Undo],
    ) -> Outcome:
        runtime, scale = self.runtime, self.runtime.run.scale.value
        with closing(audit):
            outcome = self.attempt.run(partial(self._run, shadowed(batch, audit, scale), check))
            if outcome.error is not None or not self._losses:
                runtime.auditor.postpone(audit)
                return outcome
            replay, keep_result = self._replay(), capture_result()
            conclusion = runtime.auditor.conclude(audit, replay, backward=True)
        lost = conclusion is Conclusion.REPLAYED and not runtime.gradients_survive_replays
        if conclusion is not Conclusion.CURED and not lost:
            keep_result()
            return outcome
        outcome = replay.attempt(runtime.run.scale.value)
        self._losses = [torch.tensor(outcome.loss)]
        return outcome

    def _replay(self) -> Replay:
        return replace(self.runtime.replay(self._batches, self.attempt.undo), carried=self.carried)

    def _triage(self, failed: Outcome) -> Outcome:
        verdict = triage(self.runtime, self._replay(), failed)
        if isinstance(verdict, DroppedStep):
            self.attempt.drop = verdict
            self._points[-1].restore()
            self.attempt.undo()
            return Outcome(failed.loss, math.nan)
        self._losses = [torch.tensor(verdict.loss)]
        return verdict
