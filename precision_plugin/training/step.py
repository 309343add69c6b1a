"""One optimizer step in progress. All three drivers run their work through it."""

import math
from collections.abc import Callable, Collection, Hashable, Sequence

from torch import Tensor

from precision_plugin.base import error_kinds
from precision_plugin.numerics import gradients
from precision_plugin.replay.replay import MicroBatch, Outcome, Replay, run_checked
from precision_plugin.replay.save_point import SavePoint
from precision_plugin.replay.undo import Undo, chain_undo
from precision_plugin.rollback.dropped_step import DroppedStep
from precision_plugin.rollback.snapshots import ReferenceBatch
from precision_plugin.training.auditor import AuditedPass
from precision_plugin.training.run import Runtime


class Attempt:
    """How to undo a step, what of it can be run again, and how it ends.

    A driver calls `run` for each forward and backward, triages what fails, and calls `commit`.
    One whose framework does other things in between calls the parts of `commit` itself.
    """

    def __init__(self, runtime: Runtime) -> None:
        runtime.begin_step()
        self.runtime = runtime
        self.undo_effects = chain_undo()
        """Takes the step out of the running statistics, the metrics and the logs."""
        self.undo_rng = chain_undo()
        """Rewinds the generators, unless the user's code between the runs may have drawn data."""
        self.batches: list[MicroBatch] | None = []
        """What computes the step's loss again, or None if nothing can."""
        self.loss = math.nan
        self.norm = math.nan
        """That of the unscaled gradients, before any clipping."""
        self.drop: DroppedStep | None = None
        self._scale = runtime.run.scale.value
        self._is_audited = False

    def begin(self, stepped: Collection[Tensor] = ()) -> SavePoint:
        """Save the state before the first run. `stepped` are weights that the run may update."""
        runtime = self.runtime
        self._is_audited = runtime.auditor.is_due()
        point = runtime.isolation.capture(study=self._is_audited, stepped=stepped)
        self.undo_effects, self.undo_rng = point.restore_statistics, runtime.capture_rng()
        return point

    def begin_audit(self, replay: Callable[[], Replay]) -> AuditedPass | None:
        """If the loss function is due for an audit, return the pass that is to watch it."""
        if not self._is_audited:
            return None
        runtime = self.runtime
        return runtime.auditor.begin(None, runtime.tree.with_wrappers(), replay(), backward=True)

    def run(
        self,
        work: Callable[[], Outcome],
        replayable: Callable[[Exception], bool] = error_kinds.may_be_precision,
    ) -> Outcome:
        """Do `work` on all ranks. An exception that is worth a replay becomes the outcome."""
        return run_checked(self.runtime.tree, self.runtime.ranks, work, replayable)

    def note(self, outcome: Outcome) -> None:
        """Take the loss and the norm from a run made at the present loss scale."""
        self._scale = self.runtime.run.scale.value
        self.loss, self.norm = outcome.loss, outcome.norm / self._scale

    @property
    def has_overflowed(self) -> bool:
        return self.drop is not None and self.drop.is_overflow

    @property
    def is_lost(self) -> bool:
        """Whether the step is to be undone. One that has only overflowed takes its course."""
        return self.drop is not None and not self.drop.is_overflow

    def factor(self, max_norm: float | None = None) -> float | Tensor:
        """Return the one number that both unscales and clips the gradients."""
        runtime = self.runtime
        if max_norm is None or self.drop is not None:
            return 1 / runtime.run.scale.value
        weights = runtime.state.in_model_order()
        return gradients.unscale_and_clip_factor(
            weights, self.norm, max_norm, runtime.run.scale.value
        )

    def undo(self) -> None:
        """Discard the gradients, and put back what the forwards have changed."""
        self.runtime.state.discard_gradients()
        self.undo_effects()

    def commit(
        self, apply: Callable[[], object], factor: float | Tensor = 1.0, key: Hashable = None
    ) -> bool:
        """Call `apply` with the gradients multiplied by `factor`, unless the step is dropped."""
        self.check_divergence(key)
        if self.drop is None:
            with self.runtime.on_error(self.runtime.state.discard_gradients):
                self.runtime.update(apply, factor)
        self.end(key)
        return self.drop is None

    def check_divergence(self, key: Hashable = None) -> None:
        """Judge the loss before its update. `key` is its optimizer, if there may be several.

        A run that blows up overflows too, so the loss of an overflow is judged like any other.
        """
        runtime = self.runtime
        if self.is_lost or not math.isfinite(self.loss):
            return
        with runtime.on_error(self.undo):
            step, evidence = runtime.run.step, self._evidence()
            found = runtime.rollback.check_divergence(step, self.loss, self.norm, evidence, key)
        if found is not None and (self.drop is None or found.action == "rollback"):
            self.drop = found  # a skip would gain nothing on an overflow, and the scale must fall

    def end(self, optimizer: Hashable = None) -> None:
        """Move the scale for the step of one `optimizer`, or of all together, and count it."""
        runtime = self.runtime
        if self.drop is None:
            runtime.run.update_scale(overflowed=False)
        elif (drop := runtime.drops.escalate(self.drop)).is_overflow:
            runtime.overflows.drop_step(optimizer)
        else:
            self.drop = drop
        self.count()

    def count(self, *after_undo: Undo) -> None:
        """Count a step that took its course, or else erase its traces and act on its `drop`."""
        runtime, run, drop = self.runtime, self.runtime.run, self.drop
        if drop is not None and not drop.is_overflow:
            self._erase(drop, after_undo)
            return
        runtime.promotions.share_if_any()
        replay = self._evidence() if math.isfinite(self.loss) else None
        reference = ReferenceBatch(replay.batches, self.loss) if replay else None
        runtime.rollback.note_applied(run.step, reference)
        runtime.latest = None if runtime.rollback.snapshots.off else replay
        if drop is None:
            runtime.log.note_step(run.step, self.loss, self._scale, self.norm)
            run.count_applied()
        else:
            run.count_dropped(undone=False)

    def _erase(self, drop: DroppedStep, after_undo: Sequence[Undo]) -> None:
        runtime = self.runtime
        chain_undo(self.undo, *after_undo, runtime.tree.wrappers.forget_step)()
        runtime.overflows.forget()
        if drop.action == "rollback":
            runtime.promotions.provisional.clear()
        runtime.promotions.share()
        # With any other cause, the same random numbers might bring the same fault.
        if drop.action == "rollback" or (drop.origin and drop.origin.field):
            self.undo_rng()
        runtime.drops.end_step(drop)
        runtime.be_wary()

    def _evidence(self) -> Replay | None:
        """Return what computes the step's loss under whichever weights the model then has."""
        if not self.batches:
            return None
        return self.runtime.replay([each.from_any_state() for each in self.batches], chain_undo())
