"""Tell damaged weights from harder data, and from a precision fault. All three raise the loss.

The milder the damage, the longer it must have lasted: healthy runs stumble and recover.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from precision_plugin.diagnosis.replay import InputsChanged, Replay
from precision_plugin.diagnosis.rewind import Undo
from precision_plugin.numerics import gradients
from precision_plugin.parallel import local, pieces
from precision_plugin.recovery.copies import HostCopy
from precision_plugin.recovery.memory import Allocator
from precision_plugin.recovery.snapshots import Snapshot
from precision_plugin.recovery.state import TrainingState
from precision_plugin.recovery.watch import LONGEST, Watch

# For how many steps a loss has been high, and by how many margins it must then be.
_WITH_REPLAY = {1: 100, 5: 10, LONGEST: 1}
_WITHOUT_REPLAY = {2: 10_000, 5: 100, LONGEST: 10}

_SHRUNK = 0.01
_OUTGROWN = 100


def margins_needed(lasted: int, table: dict[int, int] = _WITH_REPLAY) -> float:
    return min((count for steps, count in table.items() if lasted >= steps), default=math.inf)


@dataclass(frozen=True)
class Examination:
    """Compares the weights in use with those of a good snapshot, and leaves them as they were."""

    state: TrainingState
    snapshot: Snapshot
    watch: Watch
    allocate: Allocator
    capture_effects: Callable[[], Undo]

    def by_replay(self, replay: Replay, margins: float) -> bool | None:
        """Whether the snapshot does far better, both on this batch and on its own.

        One batch is not enough: on wrong labels an early, unsure model beats a good one. None
        means that replay cannot tell, as when a GAN's critic has moved the loss since.
        """
        witness = self.snapshot.witness
        usable = witness is not None and all(each.inputs.untouched for each in witness.batches)
        if not self.state.ranks.all(usable) or witness is None:
            return None
        kept, margin = replace(replay, batches=witness.batches), self.watch.margin
        if (kept_now := self._loss(kept)) is None:
            return None
        if not _far_worse(kept_now, witness.loss, margins * margin):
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
        if not abs(kept_then - witness.loss) <= margin:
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
        watch, ranks = self.watch, self.state.ranks
        if watch.excess < margins_needed(watch.lasted, _WITHOUT_REPLAY) * max(watch.margin, 1):
            return False
        weights, rise = self._swapped(), 0.0
        for name, then in self.snapshot.copy.pieces("model"):
            if name in weights and (grad := weights[name].grad) is not None:
                now = local(weights[name]).detach()
                product = local(grad).conj() * (now - then.to(now.device))
                rise += float(torch.real(product.sum())) * pieces(grad)
        (rise,), (_, present) = ranks.total(rise), gradients.read(ranks, (), self.state.optimized())
        return rise / ranks.size * norm > present * watch.excess / 2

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


def _far_worse(loss: float, reference: float, gap: float) -> bool:
    return math.isfinite(reference) and (not math.isfinite(loss) or loss - reference > gap)
