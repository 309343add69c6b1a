"""What a window remembers of its backwards: those that await a check, and how to redo them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from torch import Tensor

from precision_plugin.drivers.user_loop.call import Call
from precision_plugin.drivers.user_loop.surrogate import SurrogateLoss
from precision_plugin.numerics import gradients
from precision_plugin.replay.replay import MicroBatch, Replay
from precision_plugin.replay.undo import Undo
from precision_plugin.training.run import Runtime


@dataclass
class Unchecked:
    """What has been backpropagated since the last check."""

    losses: list[Tensor] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    surrogates: list[SurrogateLoss | None] = field(default_factory=list)
    is_linear: bool = True
    """Whether the gradients for the calls' outputs hold whatever those outputs are."""
    error: Exception | None = None
    """Raised on this rank while the others were out of reach."""


@dataclass
class Redo:
    """What would make the present gradients again."""

    runtime: Runtime
    undo_effects: Undo
    batches: list[MicroBatch] | None = field(default_factory=list)
    """None if nothing can."""
    is_whole: bool = True
    """Whether they go back to the first backward."""
    carried: gradients.Stash = field(default_factory=list)
    """The gradients that were there before them."""

    def rewind(self) -> None:
        self.runtime.state.discard_gradients()
        self.undo_effects()

    def measured(self) -> list[gradients.HasGradient]:
        state, outside = self.runtime.state, self.runtime.outside_optimizers()
        return [*state.measured(), *(outside if outside and state.visible() else ())]

    def on_all_ranks(self) -> Replay | None:
        counts = set(self.runtime.ranks.gather(len(self.batches or ())))
        if not self.batches or len(counts) > 1:
            self.batches = None
            return None
        return self.of(self.batches)

    def of(self, batches: Sequence[MicroBatch]) -> Replay:
        replay = self.runtime.replay(batches, self.rewind, self.measured)
        return replace(replay, carried=self.carried)
