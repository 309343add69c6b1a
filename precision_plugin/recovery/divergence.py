"""Tell damaged weights from harder data, and from a precision fault. All three raise the loss.

The milder the damage, the longer it must have lasted: healthy runs stumble and recover.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from precision_plugin.diagnosis.replay import InputsChanged, Replay
from precision_plugin.isolation.undo import Undo
from precision_plugin.numerics import gradients
from precision_plugin.parallel import local
from precision_plugin.recovery.copies import HostCopy
from precision_plugin.recovery.loss_monitor import LONGEST, LossMonitor
from precision_plugin.recovery.memory import Allocator
from precision_plugin.recovery.snapshots import Snapshot
from precision_plugin.recovery.training_state import TrainingState

# For how many steps a loss has been high, and by how many margins it must then be.
_WITH_REPLAY = {1: 100, 5: 10, LONGEST: 1}
_WITHOUT_REPLAY = {2: 10_000, 5: 100, LONGEST: 10}

_SHRUNK = 0.01
_OUTGROWN = 100


def margins_needed(lasted: int, table: dict[int, int] = _WITH_REPLAY) -> float:
    return min((count for steps, count in table.items() if lasted >= steps), default=math.inf)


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
        reference = self.snapshot.reference
        usable = reference is not None and all(each.inputs.untouched for each in reference.batches)
        if not self.state.ranks.all(usable) or reference is None:
            return None
        kept, margin = replace(replay, batches=reference.batches), self.monitor.margin
        if (kept_now := self._loss(kept)) is None:
            return None
        if not _far_worse(kept_now, reference.loss, margins * margin):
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
        if not abs(kept_then - reference.loss) <= margin:
            return None
        # A loss near zero grows a hundredfold with little harm done. So measure the damage against
        # what was learned, which a model with next to no weights shows.
        if untrained is not None and math.isfinite(untrained):
            margin = max(margin, abs(untrained - kept_then) / 2)
        pairs = (kept_now, kept_then), (now, then)
        return all(_far_worse(new, old, margins * max(margin, old)) for new, old in pairs)

    def by_gradient(self, norm: float) -> bool:
        """Whether a lasting blow-up is, to first order, the work of the updates since the snapshot.

        On harder data those updates have lowered the loss. `norm` is that of the true gradients,
        which may have been scaled or clipped since.
        """
        monitor, ranks = self.monitor, self.state.ranks
        if monitor.excess < margins_needed(monitor.lasted, _WITHOUT_REPLAY) * max(
            monitor.margin, 1
        ):
            return False
        weights, rise, grads = self._swapped(), 0.0, dict(self.state.named_gradients())
        for name, then in self.snapshot.copy.pieces("model"):
            if name in grads:
                now = local(weights[name]).detach()
                product = grads[name].grad.conj() * (now - then.to(now.device))
                rise += float(torch.real(product.sum())) * grads[name].pieces
        (rise,), (_, present) = (
            ranks.all_reduce_sum(rise),
            gradients.read(ranks, (), grads.values()),
        )
        return rise / ranks.size * norm > present * monitor.excess / 2

    def outgrown(self) -> bool:
        """Whether the weights are far larger than they were. Alone, this proves nothing."""
        return self.state.largest_weight() > _OUTGROWN * max(self.snapshot.largest_weight, 1)

    def _swapped(self) -> dict[str, Tensor]:
        """Buffers, and what our own optimizers train. Another's weights are part of the task."""
        ours, trained = set(self.state.optimized()), self.state.trained
        return {n: t for n, t in self.state.weights().items() if t in ours or n not in trained}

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
