"""A step made of micro-batches whose loss can be computed again."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from precision_plugin.diagnosis.replay import MicroBatch, Outcome
from precision_plugin.isolation.inputs import Inputs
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
        self._published = False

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
            prepare = runtime.capture_rng() if self._batches else attempt.undo_rng
            if self._published:  # what earlier micro-batches logged stands, and is not logged twice
                prepare = chain_undo(prepare, runtime.capture_records())
            batch = MicroBatch(forward, Inputs(values, runtime.edit_tracker), prepare, backward)
            self._batches.append(batch)
            self._published = check == "loss"
            outcome = attempt.run(partial(self._run, batch, check))
            batch.inputs.note_edits()
            if attempt.drop is None and (check != "nothing" or outcome.error):
                attempt.note(outcome if outcome.ok else self._triage(outcome))

    def factor(self, max_norm: float | None = None) -> float:
        """Return the one number that both unscales and clips the gradients."""
        return gradients.clip_factor(self.attempt.norm, max_norm) / self.runtime.run.scale.value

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
        verdict = triage(
            self.runtime, self.runtime.replay(self._batches, self.attempt.undo), failed
        )
        if isinstance(verdict, DroppedStep):
            self.attempt.drop = verdict
            self.attempt.undo()
            return Outcome(failed.loss, math.nan)
        self._losses = [torch.tensor(verdict.loss)]
        return verdict
