"""A step made of micro-batches whose loss can be computed again."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

from precision_plugin.diagnosis import symptoms
from precision_plugin.diagnosis.inputs import Inputs
from precision_plugin.diagnosis.replay import MicroBatch, Outcome, Replay, in_step
from precision_plugin.diagnosis.rewind import together
from precision_plugin.numerics import gradients
from precision_plugin.stepping.supervisor import Supervisor
from precision_plugin.stepping.triage import triage
from precision_plugin.stepping.verdict import Drop


@dataclass(frozen=True)
class StepResult:
    applied: bool
    """Whether the optimizer stepped."""
    loss: float
    """With several ranks, their mean."""
    grad_norm: float
    """The norm of the unscaled gradients, before clipping. NaN if the step was not applied."""
    outputs: list[Any] = field(default_factory=list)
    """For each micro-batch, what `loss_fn` returned beside its loss, detached."""


class Step:
    """Runs micro-batches as they arrive, and triages them together."""

    def __init__(self, run: Supervisor) -> None:
        run.begin_step()
        self.run = run
        self.drop: Drop | None = None
        self.outcome = Outcome()
        self._batches: list[MicroBatch] = []
        self._losses: list[Tensor] = []
        self._undo_rng = run.capture_rng()
        self._undo_effects = run.capture_effects()
        self._published = False

    @property
    def has_loss(self) -> bool:
        return bool(self._losses)

    @property
    def norm(self) -> float:
        """That of the unscaled gradients."""
        return self.outcome.norm / self.run.scale.value

    def add(
        self,
        forward: Callable[[], Tensor | None],
        values: Mapping[str, Any],
        check: Literal["nothing", "loss", "gradients"],
        backward: Callable[[Tensor], object] = Tensor.backward,
    ) -> None:
        """Run one micro-batch, whose inputs are `values`.

        Check "gradients" after the last. Check the "loss" of an earlier one if the framework will
        show it to a logger before the step ends; each check costs a host read.
        """
        run = self.run
        if not self._batches and run.auditor.is_due():
            self._audit(forward, values)
        prepare = run.capture_rng() if self._batches else self._undo_rng
        if self._published:  # what earlier micro-batches logged stands, and is not logged twice
            prepare = together(prepare, run.capture_records())
        batch = MicroBatch(forward, Inputs(values, run.habit), prepare, backward)
        self._batches.append(batch)
        self._published = check == "loss"
        with run.on_error(self.abandon):
            outcome = self._attempt(batch, check)
            batch.inputs.note_edits()
            if outcome is not None and self.drop is None:
                self.outcome = outcome
                if not outcome.ok:
                    self._triage()

    @property
    def replay(self) -> Replay:
        return self.run.replay(self._batches, self.abandon)

    def judge(self) -> None:
        """Call after the last micro-batch. If the loss is high, the forwards may be run again."""
        if self.drop is None and self.has_loss:
            with self.run.on_error(self.abandon):
                self.drop = self.run.recourse.judge(self.outcome.loss, self.norm, self.replay)

    def factor(self, max_norm: float | None = None) -> float:
        """Return the one number that both unscales and clips the gradients."""
        return gradients.clip_factor(self.norm, max_norm) / self.run.scale.value

    def end(self) -> None:
        """Call once the optimizer has stepped, or instead of that if there is a `drop`."""
        if self.drop is None:
            self.run.end_applied(self.outcome.loss, self.norm, self._batches)
        else:
            self.run.end_dropped(self.drop, self._undo_effects, self._undo_rng)

    def abandon(self) -> None:
        """Undo the micro-batches run so far."""
        self.run.discard_gradients()
        self._undo_effects()

    def _audit(self, forward: Callable[[], Tensor | None], values: Mapping[str, Any]) -> None:
        with self.run.on_error(self.abandon):
            if self.run.auditor.before_step(forward, values):
                self.run.discard_gradients()  # an adapter may do so on its first call only

    def _attempt(self, batch: MicroBatch, check: str) -> Outcome | None:
        run = self.run
        try:
            with in_step(run.tree, run.ranks):
                loss = batch.run(run.ranks, run.scale.value if self.drop is None else None)
                self._losses += [] if loss is None else [loss]
                if check == "nothing":
                    run.ranks.total()
                    return None
                measured = run.state.optimized() if check == "gradients" else ()
                return Outcome(*gradients.read(run.ranks, self._losses, measured))
        except Exception as error:
            if not symptoms.may_be_precision(error):
                raise
            return Outcome(error=error)

    def _triage(self) -> None:
        verdict = triage(self.run, self.replay, self.outcome)
        if isinstance(verdict, Drop):
            self.drop, self.outcome = verdict, Outcome(self.outcome.loss, math.nan)
            self.abandon()
        else:
            self.outcome, self._losses = verdict, [torch.tensor(verdict.loss)]
