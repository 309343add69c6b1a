"""One optimizer step: what is known of it so far, and the ledger that judges and ends it."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor

from precision_plugin.base import error_kinds
from precision_plugin.errors import RecoveryError
from precision_plugin.replay.outcome import Outcome
from precision_plugin.replay.replay import MicroBatch, Replay
from precision_plugin.replay.save_point import Isolation
from precision_plugin.replay.undo import Undo, chain_undo, nothing
from precision_plugin.reporting.incidents import IncidentLog
from precision_plugin.rollback.dropped_step import DroppedStep
from precision_plugin.rollback.manager import RollbackManager
from precision_plugin.rollback.snapshots import ReferenceBatch
from precision_plugin.rollback.training_state import TrainingState
from precision_plugin.training.counters import Counters
from precision_plugin.training.drops import DropHandler
from precision_plugin.training.headroom import HeadroomWatch
from precision_plugin.training.overflows import Overflows
from precision_plugin.training.promotions import PromotionLog
from precision_plugin.training.update import Updater


class Step:
    """A driver fills this in as the step's forwards and backwards are made."""

    def __init__(self, scale: float) -> None:
        self.undo_effects: Undo = nothing
        """Takes the step out of the running statistics, the metrics and the logs."""
        self.undo_rng: Undo = nothing
        """Rewinds the generators, unless the user's code between the runs may have drawn data."""
        self.batches: list[MicroBatch] | None = []
        """What computes the step's loss again, or None if nothing can."""
        self.loss = math.nan
        self.norm = math.nan
        """That of the unscaled gradients, before any clipping."""
        self.torchs_norm: Tensor | None = None
        """That of the gradients as they are, if it was read in the way of torch's clipping."""
        self.scale = scale
        self.drop: DroppedStep | None = None
        """Why it will not be applied."""

    def note(self, outcome: Outcome, scale: float) -> None:
        """Take the figures of a run that was made at this loss scale."""
        self.loss, self.norm, self.scale = outcome.loss, outcome.norm / scale, scale
        self.torchs_norm = outcome.torchs_norm

    @property
    def has_overflowed(self) -> bool:
        return self.drop is not None and self.drop.is_overflow

    @property
    def is_lost(self) -> bool:
        """Whether the step is to be undone. One that has only overflowed takes its course."""
        return self.drop is not None and not self.drop.is_overflow


@dataclass(eq=False)
class Ledger:
    """Every step ends here, in one of three ways.

        applied     the optimizer steps, and the step counts towards trusting a snapshot
        overflowed  as in stock: no update and a lower scale, but all else takes its course
        lost        its traces are erased, and it is skipped or rolled back

    A driver calls `commit`. One whose framework does other things in between calls its parts.
    """

    counters: Counters
    state: TrainingState
    isolation: Isolation
    updater: Updater
    rollback: RollbackManager
    drops: DropHandler
    overflows: Overflows
    promotions: PromotionLog
    headroom: HeadroomWatch
    log: IncidentLog
    rescue_dir: str | None = None
    """Where to save if the device dies and no `checkpoint_dir` is set."""
    latest: Sequence[MicroBatch] | None = None
    """The batches of the last step that was applied, until the next begins."""

    def commit(
        self, step: Step, apply: Callable[[], object], factor: float | Tensor, key: Hashable = None
    ) -> bool:
        """Call `apply` with the gradients multiplied by `factor`, unless the step is dropped."""
        self.check_divergence(step, key)
        if step.drop is None:
            try:
                self.updater.update(apply, factor)
            except BaseException as error:
                self.clean_up_after(error, self.state.discard_gradients)
                raise
        self.end(step, key)
        return step.drop is None

    def check_divergence(self, step: Step, key: Hashable = None) -> None:
        """Judge the loss before its update. `key` is its optimizer, if there may be several.

        A run that blows up overflows too, so the loss of an overflow is judged like any other.
        """
        if step.is_lost or not math.isfinite(step.loss):
            return
        evidence = partial(self.evidence, step.batches)
        try:
            found = self.rollback.check_divergence(
                self.counters.step, step.loss, step.norm, evidence, key
            )
        except BaseException as error:
            self.clean_up_after(error, partial(self.undo, step))
            raise
        if found is not None and (step.drop is None or found.action == "rollback"):
            step.drop = found  # a skip would gain nothing on an overflow, and the scale must fall

    def end(self, step: Step, optimizer: Hashable = None) -> None:
        """Move the scale for the step of one `optimizer`, or of all together, and count it."""
        if step.drop is None:
            self.counters.update_scale(overflowed=False)
        elif (drop := self.drops.escalate(step.drop)).is_overflow:
            self.overflows.drop_step(optimizer)
        else:
            step.drop = drop
        self.count(step)

    def count(self, step: Step, *after_undo: Undo) -> None:
        """Count a step that took its course, or else erase its traces and act on its `drop`."""
        counters, rollback = self.counters, self.rollback
        if step.drop is not None and not step.drop.is_overflow:
            self._erase(step, step.drop, after_undo)
            return
        self.promotions.share_if_any()
        if self.headroom.audited or self.state.ranks.heard_news:
            self.headroom.settle()
        batches = None
        if step.batches and math.isfinite(step.loss):
            batches = [each.from_any_state() for each in step.batches]
        rollback.note_applied(
            counters.step, ReferenceBatch(batches, step.loss) if batches else None
        )
        self.latest = None if rollback.snapshots.off else batches
        if step.drop is None:
            self.log.note_step(counters.step, step.loss, step.scale, step.norm)
            counters.count_applied()
        else:
            counters.count_dropped(undone=False)

    def undo(self, step: Step) -> None:
        """Discard the gradients, and put back what the forwards have changed."""
        self.state.discard_gradients()
        step.undo_effects()

    def evidence(self, batches: Sequence[MicroBatch] | None) -> Replay | None:
        """Return what computes the loss of some batches under whichever weights the model has."""
        if not batches:
            return None
        batches = [each.from_any_state() for each in batches]
        return Replay(self.isolation, self.state.ranks, batches, nothing, self.state.measured)

    def clean_up_after(self, error: BaseException, *clean_ups: Undo) -> None:
        """Call before letting an exception through, so that nothing is left half done.

        If it means that the device has died, what can still be saved is saved instead.
        """
        if self.log.is_observing:  # all stays as it does in stock
            return
        if error_kinds.is_fatal(error):
            self.rollback.save_after_device_error(self.counters.step, self.rescue_dir)
        elif not isinstance(error, RecoveryError):
            chain_undo(*clean_ups)()

    def _erase(self, step: Step, drop: DroppedStep, after_undo: Sequence[Undo]) -> None:
        self.undo(step)
        chain_undo(*after_undo, self.state.tree.wrappers.forget_step)()
        self.overflows.forget()
        if drop.action == "rollback":
            self.promotions.provisional.clear()
        self.promotions.share()
        # With any other cause, the same random numbers might bring the same fault.
        if drop.action == "rollback" or (drop.origin and drop.origin.field):
            step.undo_rng()
        self.drops.end_step(drop)
        self.counters.expect_a_fault()


@dataclass(frozen=True)
class StepResult:
    """How one call of `Guard.step` went."""

    applied: bool
    """Whether the optimizer stepped."""
    loss: float
    """With several ranks, their mean."""
    grad_norm: float
    """The norm of the unscaled gradients, before clipping. NaN if the step was not applied."""
    outputs: list[Any] = field(default_factory=list)
    """For each micro-batch, what `loss_fn` returned beside its loss, detached."""
