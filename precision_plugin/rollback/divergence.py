"""Tell damaged weights from harder data, and from a precision fault. All three raise the loss."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from precision_plugin.base.parallel import local
from precision_plugin.base.signals import signals_deferred
from precision_plugin.numerics import norms
from precision_plugin.replay.replay import InputsChanged, Replay
from precision_plugin.replay.undo import Undo
from precision_plugin.rollback.copies import HostCopy
from precision_plugin.rollback.loss_monitor import LossMonitor
from precision_plugin.rollback.memory import Allocator
from precision_plugin.rollback.snapshots import Snapshot
from precision_plugin.rollback.training_state import TrainingState

_SHRUNK = 0.01


class ReplayVerdict(NamedTuple):
    """What replays made of a high loss. They run the user's code, so it is kept for that cause."""

    found: bool | None
    is_close: bool
    """The snapshot did better on both batches, though not by enough. The next batch may decide."""
    snapshot_step: int
    margins: float
    excess: float
    step: int


class _Losses(NamedTuple):
    """Each pair is the loss of the weights in use, and then that of the snapshot."""

    kept: tuple[float, float]
    """On the batch that the snapshot met first."""
    latest: tuple[float, float]
    untrained: float | None


@dataclass(frozen=True)
class DivergenceTest:
    """Compares the weights in use with those of a good snapshot, and leaves them as they were."""

    state: TrainingState
    snapshot: Snapshot
    monitor: LossMonitor
    allocate: Allocator
    capture_effects: Callable[[], Undo]

    def by_replay(self, replay: Replay, margins: float) -> bool | None:
        """Whether the snapshot does far better, both on this batch and on its own.

        One batch is not enough: on wrong labels an early, unsure model beats a good one. None
        means that replay cannot tell, as when a GAN's critic has moved the loss since.

        For each of the two batches::

            learned = abs(loss(snapshot * 0.01) - loss(snapshot))  # on the snapshot's own batch
            margin = max(monitor.margin, learned / 2, loss(snapshot))
            damaged = loss(weights) - loss(snapshot) > margins * margin
        """
        margin = self.monitor.margin
        if not isinstance(losses := self._compare(replay, margins * margin, margin), _Losses):
            return losses
        # A loss near zero grows a hundredfold with little harm done. So measure the damage against
        # what was learned, which a model with next to no weights shows.
        if losses.untrained is not None and math.isfinite(losses.untrained):
            margin = max(margin, abs(losses.untrained - losses.kept[1]) / 2)
        pairs = losses.kept, losses.latest
        return all(_far_worse(new, old, margins * max(margin, old)) for new, old in pairs)

    def judge(self, replay: Replay, margins: float, earlier: ReplayVerdict | None) -> ReplayVerdict:
        """As `by_replay`. An `earlier` verdict stands until the loss falls back or doubles.

        One from the first high step does not, since that step's own update may do the damage.
        """
        monitor = self.monitor
        if (
            earlier is not None
            and (earlier.snapshot_step, earlier.margins) == (self.snapshot.step, margins)
            and monitor.step - earlier.step < monitor.lasted - 1
            and monitor.excess < 2 * earlier.excess
        ):
            if not earlier.is_close:
                return earlier
            return earlier._replace(found=self.by_replay(replay, margins))
        found = self.by_replay(replay, margins)
        is_close = found is False and self.is_not_refuted(replay, monitor.margin)
        return ReplayVerdict(
            found, is_close, self.snapshot.step, margins, monitor.excess, monitor.step
        )

    def is_not_refuted(self, replay: Replay | None, gap: float) -> bool:
        """False if a replay shows that the snapshot is not better by `gap` on both batches."""
        losses = None if replay is None else self._compare(replay, gap, tolerance=gap)
        if not isinstance(losses, _Losses):
            return losses is None
        return all(_far_worse(new, old, gap) for new, old in (losses.kept, losses.latest))

    def updates_explain(self, excess: float, norm: float) -> bool:
        """Whether the updates since the snapshot caused half of a rise in loss."""
        return self.rise_from_updates(norm) > excess / 2

    def rise_from_updates(self, norm: float) -> float:
        """Return what the updates since the snapshot added to this batch's loss, to first order::

            dot(gradient, weights - snapshot)

        On harder data those updates have lowered the loss. `norm` is that of the true gradients,
        which may have been scaled or clipped since.
        """
        ranks = self.state.ranks
        weights, grads = self.state.weights(), dict(self.state.named_gradients())
        rise = self.snapshot.moved_along(weights, grads)
        for name, then in self.snapshot.copy.pieces("model"):
            if name in grads and (now := local(weights[name]).detach()).shape == then.shape:
                product = grads[name].grad.conj() * (now - then.to(now.device))
                rise += float(torch.real(product.sum())) * grads[name].pieces
        (rise,) = ranks.all_reduce_sum(rise)
        _, present = norms.read(ranks, (), grads.values())
        return rise / ranks.size * norm / present if present else 0.0

    def _compare(self, replay: Replay, gap: float, tolerance: float) -> _Losses | bool | None:
        with signals_deferred(self.state.ranks):  # the model will hold the snapshot's weights
            return self._compare_by_replays(replay, gap, tolerance)

    def _compare_by_replays(
        self, replay: Replay, gap: float, tolerance: float
    ) -> _Losses | bool | None:
        """Return None if replay cannot tell, and False if the old batch is not `gap` worse now.

        The snapshot must still get its old loss, within `tolerance`.
        """
        reference = self.snapshot.reference
        usable = reference is not None and all(each.inputs.untouched for each in reference.batches)
        if not self.state.ranks.all(usable) or reference is None:
            return None
        kept = replace(replay, batches=reference.batches)
        if (kept_now := self._loss(kept)) is None:
            return None
        if not _far_worse(kept_now, reference.loss, gap):
            return False
        now, weights = self._loss(replay), self._swapped()
        try:
            aside = HostCopy.take({"model": weights}, self.state.ranks, self.allocate)
        except OSError:
            return None
        try:
            self.snapshot.copy.copy_into("model", weights)
            kept_then, then = self._loss(kept), self._loss(replay)
            for weight in filter(Tensor.is_floating_point, self.state.optimized()):
                local(weight).data.mul_(_SHRUNK)
            untrained = self._loss(kept)
        finally:
            aside.copy_into("model", weights)
        if now is None or then is None or kept_then is None:
            return None
        if not abs(kept_then - reference.loss) <= tolerance:
            return None
        return _Losses((kept_now, kept_then), (now, then), untrained)

    def _swapped(self) -> dict[str, Tensor]:
        """What our own optimizers train, and running statistics.

        Another's weights are part of the task, and so is a buffer such as a loss weight.
        """
        ours, writes = set(self.state.optimized()), self.state.buffer_writes
        return {
            name: tensor
            for name, tensor in self.state.weights().items()
            if tensor in ours or (tensor.numel() > 1 and writes.is_statistic(name))
        }

    def _loss(self, replay: Replay) -> float | None:
        undo = self.capture_effects()
        try:
            outcome = replace(replay, rewind=undo).probe(None)
        except InputsChanged:
            return None
        finally:
            undo()
            self.state.tree.wrappers.reshard()
        return outcome.loss if outcome.error is None else None


def _far_worse(loss: float, baseline: float, gap: float) -> bool:
    return math.isfinite(baseline) and (not math.isfinite(loss) or loss - baseline > gap)
