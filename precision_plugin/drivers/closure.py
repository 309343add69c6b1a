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
from precision_plugin.base import error_kinds, parallel
from precision_plugin.base.ranks import ALONE
from precision_plugin.numerics import gradients
from precision_plugin.replay.inputs import Inputs
from precision_plugin.replay.replay import MicroBatch, Outcome, Replay, run_checked, scaled
from precision_plugin.replay.save_point import SavePoint
from precision_plugin.replay.undo import Undo, chain_undo
from precision_plugin.rollback.dropped_step import DroppedStep
from precision_plugin.training.auditor import AuditedPass, Conclusion
from precision_plugin.training.run import Runtime
from precision_plugin.training.step import Attempt
from precision_plugin.training.triage import triage, without_replay

Check = Literal["nothing", "later", "loss", "gradients"]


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
        self._unchecked = False
        """Whether a micro-batch has run since the last check."""
        self._held: Exception | None = None
        """Raised on this rank in a micro-batch that the ranks ran apart."""
        self._first_doubtful = 0
        """The save point after the last check."""
        self._communicated = False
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
        show it to the user; each check costs a host read. Otherwise check "nothing" if the next
        comes straight after it, or "later" if the user's code runs between them. `capture_result`
        covers whatever else `forward` hands back, which the replays of an audit must not replace.
        """
        runtime, attempt = self.runtime, self.attempt
        with runtime.on_error(attempt.undo):
            batch = MicroBatch(
                forward, Inputs(values, runtime.edit_tracker), chain_undo(), backward
            )
            self._save_state(batch)
            if not self._unchecked:
                self._first_doubtful = len(self._points) - 1
            self._batches.append(batch)
            self._follows_on = check == "nothing"
            self._unchecked = check in ("nothing", "later")
            if len(self._batches) == 1 and (audit := attempt.begin_audit(self._replay)):
                outcome = self._run_audited(batch, check, audit, capture_result)
            elif self._unchecked and self._runs_apart:
                outcome = run_checked(runtime.tree, ALONE, partial(self._run, batch, check, False))
                self._held, outcome = self._held or outcome.error, Outcome()
            else:
                outcome = attempt.run(partial(self._run, batch, check, self._must_meet(check)))
            batch.inputs.note_edits()
            if not self._follows_on or outcome.error:
                self._points[-1].seal()
            # FSDP may be keeping the early gradients to itself, and only they can judge a loss.
            is_hidden = check == "loss" and not runtime.gradients_survive_replays
            self._unchecked |= is_hidden and outcome.gradients_ok and not outcome.ok
            if self._unchecked and outcome.error is None:
                return
            self._unchecked = False
            if attempt.is_lost:
                self._points[-1].restore()  # the step is lost already, and this may be why
            elif outcome.ok or (attempt.has_overflowed and outcome.error is None):
                attempt.note(outcome)
            else:
                attempt.note(self._triage(outcome, capture_result()))

    def _save_state(self, batch: MicroBatch) -> None:
        """A replay of a later micro-batch keeps what the user's code did just before it."""
        runtime, attempt = self.runtime, self.attempt
        if not self._batches:
            self._points.append(attempt.begin())
            batch.restore_state, batch.restore_rng = self._points[0].restore, attempt.undo_rng
            return
        batch.restore_rng = runtime.capture_rng()
        if not self._follows_on:
            self._points.append(point := runtime.isolation.capture())
            batch.restore_state = point.restore_attributes if self._unchecked else point.restore
            attempt.undo_rng = chain_undo()

    @property
    def _runs_apart(self) -> bool:
        """Whether a rank that raises in an early micro-batch can wait for the last to say so."""
        return self.runtime.micro_batches_communicate is False

    def _must_meet(self, check: Check) -> bool:
        """Whether the ranks meet before the backward, which would miss one that has raised."""
        if check == "gradients" or self.runtime.micro_batches_communicate is None:
            return True
        return self.runtime.checks_each_call and not self._runs_apart

    def _run(self, batch: MicroBatch, check: Check, meet: bool = True) -> Outcome:
        runtime, ranks = self.runtime, self.runtime.ranks
        before = self._collectives()
        loss = batch.forward()
        # DDP broadcasts buffers in the first forward, before any code of the user's can raise.
        self._communicated |= len(self._batches) > 1 and self._collectives() != before
        if meet and ranks.size > 1:
            self._meet(check)
        if loss is not None:
            before = self._collectives()
            if not self.attempt.is_lost:
                batch.backward(scaled(loss, runtime.run.scale.value))
            self._communicated |= self._collectives() != before
            self._losses.append(loss.detach())
        if check in ("nothing", "later"):
            if meet:
                ranks.sync()
            return Outcome()
        if check == "loss" and (outcome := Outcome(*gradients.read(ranks, self._losses))).ok:
            return outcome
        return Outcome(*gradients.read(ranks, self._losses, runtime.state.optimized()))

    def _meet(self, check: Check) -> None:
        runtime = self.runtime
        if (error := self._held) is not None:
            self._held = None
            raise error
        (communicated,) = runtime.ranks.all_reduce_sum(self._communicated)
        if check == "gradients" and len(self._batches) > 1 and not self.attempt.is_lost:
            sharded = runtime.tree.wrappers.shards_weights
            runtime.micro_batches_communicate = communicated > 0 or sharded

    def _collectives(self) -> int:
        return parallel.collectives_so_far() if self.runtime.ranks.size > 1 else 0

    def _run_audited(
        self,
        batch: MicroBatch,
        check: Check,
        audit: AuditedPass,
        capture_result: Callable[[], Undo],
    ) -> Outcome:
        runtime, scale = self.runtime, self.runtime.run.scale.value
        with closing(audit):
            work = partial(self._run, shadowed(batch, audit, scale), check)
            outcome = self.attempt.run(work, error_kinds.may_be_the_audits)
            if outcome.error is not None or not self._losses:
                runtime.auditor.postpone(audit)
                return self._redo_unwatched(outcome) if outcome.error else outcome
            replay, keep_result = self._replay(), capture_result()
            conclusion = runtime.auditor.conclude(audit, replay, backward=True)
        lost = conclusion is Conclusion.REPLAYED and not runtime.gradients_survive_replays
        if conclusion is not Conclusion.CURED and not lost:
            keep_result()
            return outcome
        return self._take(runtime.auditor.redo_cured(replay, backward=True))

    def _redo_unwatched(self, failed: Outcome) -> Outcome:
        outcome = self.runtime.auditor.redo_unwatched(failed, self._replay(), backward=True)
        return outcome if outcome.error else self._take(outcome)

    def _take(self, redone: Outcome) -> Outcome:
        self._losses = [torch.tensor(redone.loss)]
        return redone

    def _replay(self) -> Replay:
        return replace(self.runtime.replay(self._batches, self.attempt.undo), carried=self.carried)

    def _triage(self, failed: Outcome, keep_result: Undo) -> Outcome:
        runtime, attempt = self.runtime, self.attempt
        with_gradients = [each for each in runtime.unscaled_weights() if each.grad is not None]
        verdict = without_replay(runtime, failed)
        if verdict is None:
            verdict = triage(runtime, self._replay(), failed)
            if isinstance(verdict, DroppedStep) and verdict.is_overflow:
                runtime.state.discard_gradients()
                gradients.fill_with_nan(with_gradients)
        attempt.drop = verdict if isinstance(verdict, DroppedStep) else None
        if verdict is failed or attempt.has_overflowed:
            keep_result()
            return failed
        if isinstance(verdict, Outcome):
            return self._take(verdict)
        self._points[self._first_doubtful].restore()
        attempt.undo()
        return Outcome(failed.loss, math.nan)
