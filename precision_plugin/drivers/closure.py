"""A step made of micro-batches whose loss can be computed again."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from precision_plugin.diagnosis.replay import MicroBatch, Outcome
from precision_plugin.isolation.inputs import Inputs
from precision_plugin.isolation.save_point import SavePoint
from precision_plugin.isolation.undo import chain_undo
from precision_plugin.numerics import gradients
from precision_plugin.recovery.dropped_step import DroppedStep
from precision_plugin.runtime.attempt import Attempt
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
        backward: Callable[[Tensor], object] = Tensor.backward,
    ) -> None:
        """Run one micro-batch, whose inputs are `values`.

        Check "gradients" after the last. Check the "loss" of an earlier one if the framework will
        show it to a logger before the step ends; each check costs a host read.
        """
        runtime, attempt = self.runtime, self.attempt
        with runtime.on_error(attempt.undo):
            if not self._batches and runtime.auditor.before_step(forward, values):
                runtime.state.discard_gradients()  # an adapter may do so on its first call only
            batch = MicroBatch(
                forward, Inputs(values, runtime.edit_tracker), chain_undo(), backward
            )
            self._save_state(batch)
            self._batches.append(batch)
            self._follows_on = check == "nothing"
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

    def _triage(self, failed: Outcome) -> Outcome:
        replay = self.runtime.replay(self._batches, self.attempt.undo)
        replay.carried = self.carried
        verdict = triage(self.runtime, replay, failed)
        if isinstance(verdict, DroppedStep):
            self.attempt.drop = verdict
            self._points[-1].restore()
            self.attempt.undo()
            return Outcome(failed.loss, math.nan)
        self._losses = [torch.tensor(verdict.loss)]
        return verdict
