"""A step made of micro-batches whose loss can be computed again.

A healthy one is: save the state, run each micro-batch, read the loss and the norm once, and update.
"""

import math
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import replace
from enum import Enum, auto
from functools import partial
from typing import Any

import torch
from torch import Tensor

from precision_plugin.auditing.replays import shadowed
from precision_plugin.base import error_kinds, parallel
from precision_plugin.base.ranks import ALONE
from precision_plugin.healing.auditor import AuditedPass, Conclusion
from precision_plugin.numerics import gradients, norms
from precision_plugin.replay.inputs import Inputs
from precision_plugin.replay.outcome import Outcome, run_checked
from precision_plugin.replay.replay import MicroBatch, Replay, scaled
from precision_plugin.replay.save_point import SavePoint
from precision_plugin.replay.undo import Undo, nothing
from precision_plugin.rollback.dropped_step import DroppedStep
from precision_plugin.training.run import Run
from precision_plugin.training.step import Step
from precision_plugin.training.update import Clipping


class Check(Enum):
    """What is read after a micro-batch. Each read is a wait for the device."""

    NOTHING = auto()
    """The next micro-batch comes straight after it."""
    LATER = auto()
    """Nothing yet, and the user's code runs before the next."""
    LOSS = auto()
    """It is an early one, whose loss a framework will show to the user."""
    GRADIENTS = auto()
    """It is the last."""


_PUT_OFF = (Check.NOTHING, Check.LATER)


class ClosureStep(Step):
    """Runs micro-batches as they arrive, and triages them together. The run's ledger ends it."""

    def __init__(self, run: Run) -> None:
        """Call `run.begin_step()` first."""
        super().__init__(run.counters.scale.value)
        self._run = run
        self.clipping: Clipping | None = None
        """What `factor` is to do besides unscaling. Set it before the last micro-batch."""
        self._batches: list[MicroBatch] = []
        self.batches = self._batches
        self._losses: list[Tensor] = []
        self._points: list[SavePoint] = []
        self._last_check = Check.GRADIENTS
        """What was done after the latest micro-batch."""
        self._first_unchecked = 0
        """The save point after the latest check."""
        self._held: Exception | None = None
        """Raised on this rank in a micro-batch that the ranks ran apart."""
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
        bare_backward: Callable[[Tensor], object] = Tensor.backward,
    ) -> None:
        """Run one micro-batch, whose inputs are `values`.

        `capture_result` covers whatever else `forward` hands back, which replays must not replace.
        """
        run = self._run
        try:
            inputs = Inputs(values, run.batch_history)
            batch = MicroBatch(forward, inputs, nothing, backward, bare_backward)
            outcome = self._run_first_time(batch, check, capture_result)
            if self._last_check in _PUT_OFF and outcome.error is None:
                return
            if self._last_check is Check.LATER:  # it has raised, which is dealt with now
                self._last_check = Check.LOSS
            if self.is_lost:
                self._points[-1].restore()  # the step is lost already, and this may be why
                return
            if not (outcome.ok or (self.has_overflowed and outcome.error is None)):
                outcome = self._triage(outcome, capture_result())
            self.note(outcome, run.counters.scale.value)
        except BaseException as error:
            run.ledger.clean_up_after(error, self.undo)
            raise

    def factor(self) -> float | Tensor:
        """Return the one number that both unscales and clips the gradients."""
        if self.clipping is None or self.drop is not None:
            return 1 / self._run.counters.scale.value
        return self._run.updater.clip_factor(self.clipping, self.norm, self.torchs_norm)

    def undo(self) -> None:
        self._run.ledger.undo(self)

    def _run_first_time(
        self, batch: MicroBatch, check: Check, capture_result: Callable[[], Undo]
    ) -> Outcome:
        run, times = self._run, self._run.audit_times
        is_audited = not self._batches and times.is_due(times.of_loss_function)
        self._save_state(batch, learn=is_audited)
        self._batches.append(batch)
        self._last_check = check
        if is_audited and (audit := times.begin_loss_function(self._replay())):
            outcome = self._run_audited(batch, check, audit, capture_result)
        elif check in _PUT_OFF and run.micro_batches_communicate is False:
            # A rank that raises here can wait for the last micro-batch to say so.
            apart = run_checked(run.tree, ALONE, partial(self._run_batch, batch, check, False))
            self._held, outcome = self._held or apart.error, Outcome()
        else:
            meet = run.ranks.size > 1 and self._must_meet(check)
            outcome = run_checked(run.tree, run.ranks, partial(self._run_batch, batch, check, meet))
        batch.inputs.note_edits()
        if check is not Check.NOTHING or outcome.error:
            self._points[-1].end_first_run()
        # FSDP may be keeping the early gradients to itself, and only they can judge a loss.
        is_in_doubt = check is Check.LOSS and outcome.gradients_ok and not outcome.ok
        if is_in_doubt and not run.state.gradients_survive_replays:
            self._last_check = Check.LATER
        return outcome

    def _save_state(self, batch: MicroBatch, learn: bool) -> None:
        """A replay of a later micro-batch keeps what the user's code did just before it."""
        isolation, is_first = self._run.isolation, not self._batches
        batch.restore_rng = isolation.capture_rng()
        if self._last_check is Check.NOTHING:
            return
        self._points.append(point := isolation.capture(learn=learn))
        if self._last_check is Check.LATER:  # the statistics may hold a NaN that nobody has seen
            batch.restore_state = point.restore_attributes
        else:
            batch.restore_state, self._first_unchecked = point.restore, len(self._points) - 1
        if is_first:
            self.undo_effects = point.restore_statistics
        self.undo_rng = batch.restore_rng if is_first else nothing

    def _must_meet(self, check: Check) -> bool:
        """Whether the ranks meet before the backward, which would miss one that has raised."""
        communicate = self._run.micro_batches_communicate
        if check is Check.GRADIENTS or communicate is None:
            return True
        return communicate and self._run.counters.checks_each_call

    def _run_batch(self, batch: MicroBatch, check: Check, meet: bool) -> Outcome:
        run, ranks = self._run, self._run.ranks
        if ranks.size == 1:
            self._backpropagate(batch, batch.forward())
        else:
            self._run_beside_others(batch, check, meet)
        if check in _PUT_OFF:
            if meet:
                ranks.sync()
            return Outcome()
        ranks.meet_before_reading()
        if check is Check.LOSS and (outcome := Outcome(*norms.read(ranks, self._losses))).ok:
            return outcome
        if self.clipping is None or not run.updater.was_clipped:
            return Outcome(*norms.read(ranks, self._losses, run.state.optimized()))
        loss, norm, torchs = norms.read_for_clipping(ranks, self._losses, self.clipping.weights())
        return Outcome(loss, norm, torchs_norm=torchs)

    def _backpropagate(self, batch: MicroBatch, loss: Tensor | None) -> None:
        if loss is not None:
            if not self.is_lost:
                batch.backward(scaled(loss, self._run.counters.scale.value))
            self._losses.append(loss.detach())

    def _run_beside_others(self, batch: MicroBatch, check: Check, meet: bool) -> None:
        """Also learn whether the micro-batches need the other ranks."""
        before = parallel.collectives_so_far()
        loss = batch.forward()
        # DDP broadcasts buffers in the first forward, before any code of the user's can raise.
        self._communicated |= len(self._batches) > 1 and parallel.collectives_so_far() != before
        if meet:
            self._meet(check)
        before = parallel.collectives_so_far()
        self._backpropagate(batch, loss)
        self._communicated |= parallel.collectives_so_far() != before

    def _meet(self, check: Check) -> None:
        run = self._run
        if (error := self._held) is not None:
            self._held = None
            raise error
        (communicated,) = run.ranks.all_reduce_sum(self._communicated)
        if check is Check.GRADIENTS and len(self._batches) > 1 and not self.is_lost:
            run.micro_batches_communicate = communicated > 0 or run.tree.wrappers.shards_weights

    def _run_audited(
        self,
        batch: MicroBatch,
        check: Check,
        audit: AuditedPass,
        capture_result: Callable[[], Undo],
    ) -> Outcome:
        run, auditor = self._run, self._run.auditor
        with closing(audit):
            watched = shadowed(batch, audit, run.counters.scale.value)
            work = partial(self._run_batch, watched, check, True)
            outcome = run_checked(run.tree, run.ranks, work, error_kinds.may_be_the_audits)
            if outcome.error is not None or not self._losses:
                auditor.postpone(audit)
                return self._redo_unwatched(outcome) if outcome.error else outcome
            replay, keep_result = self._replay(), capture_result()
            conclusion = auditor.conclude(audit, replay, backward=True)
        lost = conclusion is Conclusion.REPLAYED and not run.state.gradients_survive_replays
        if conclusion is not Conclusion.HEALED and not lost:
            keep_result()
            return outcome
        return self._take(auditor.redo(replay, backward=True))

    def _redo_unwatched(self, failed: Outcome) -> Outcome:
        outcome = self._run.auditor.redo_unwatched(failed, self._replay(), backward=True)
        return outcome if outcome.error else self._take(outcome)

    def _take(self, redone: Outcome) -> Outcome:
        self._losses = [torch.tensor(redone.loss)]
        return redone

    def _replay(self) -> Replay:
        return replace(self._run.replay(self._batches, self.undo), carried=self.carried)

    def _triage(self, failed: Outcome, keep_result: Undo) -> Outcome:
        run = self._run
        with_gradients = [each for each in run.updater.unscaled_weights() if each.grad is not None]
        verdict = run.triage.without_replay(failed)
        if verdict is None:
            verdict = run.triage.judge(self._replay(), failed)
            if isinstance(verdict, DroppedStep) and verdict.is_overflow:
                run.state.discard_gradients()
                gradients.fill_with_nan(with_gradients)
        self.drop = verdict if isinstance(verdict, DroppedStep) else None
        if verdict is failed or self.has_overflowed:
            keep_result()
            return failed
        if isinstance(verdict, Outcome):
            return self._take(verdict)
        self._points[self._first_unchecked].restore()
        self.undo()
        return Outcome(failed.loss, math.nan)
