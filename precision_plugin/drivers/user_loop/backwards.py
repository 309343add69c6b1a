"""What a window remembers of its backwards: those that await a check, and how to redo them."""

from collections.abc import Iterable, Sequence

from torch import Tensor

from precision_plugin.drivers.user_loop.calls import LoopCall
from precision_plugin.drivers.user_loop.surrogate import SurrogateLoss
from precision_plugin.numerics import gradients
from precision_plugin.replay.replay import MicroBatch, Replay
from precision_plugin.replay.save_point import Isolation
from precision_plugin.replay.undo import Undo, chain_undo, nothing
from precision_plugin.rollback.training_state import TrainingState
from precision_plugin.training.update import Updater


class Unchecked:
    """What has been backpropagated since the last check."""

    def __init__(self) -> None:
        self.losses: list[Tensor] = []
        self.calls: list[LoopCall] = []
        self.surrogates: list[SurrogateLoss | None] = []
        self.is_linear = True
        """Whether the gradients for the calls' outputs hold whatever those outputs are."""
        self.error: Exception | None = None
        """Raised on this rank while the others were out of reach."""


class Redo:
    """What would make the present gradients again."""

    def __init__(self, state: TrainingState, updater: Updater, isolation: Isolation) -> None:
        self.state, self._updater, self.isolation = state, updater, isolation
        self.undo_effects: Undo = nothing
        self.batches: list[MicroBatch] | None = []
        """None if nothing can."""
        self.is_whole_step = True
        """False if the step has earlier backwards, whose gradients are in `carried`."""
        self.carried: gradients.Stash = []
        """The gradients that were there before the batches."""

    def rewind(self) -> None:
        self.state.discard_gradients()
        self.undo_effects()

    def measured(self) -> Sequence[gradients.HasGradient]:
        measured, outside = self.state.measured(), self._updater.outside_optimizers()
        return [*measured, *outside] if outside and self.state.visible() else measured

    def on_all_ranks(self) -> Replay | None:
        counts = set(self.state.ranks.gather(len(self.batches or ())))
        if not self.batches or len(counts) > 1:
            self.batches = None
            return None
        return self.of(self.batches)

    def of(self, batches: Sequence[MicroBatch]) -> Replay:
        ranks = self.state.ranks
        return Replay(self.isolation, ranks, batches, self.rewind, self.measured, self.carried)

    def of_surrogate(self, surrogate: SurrogateLoss, calls: Iterable[LoopCall]) -> Replay:
        """Return a replay of some calls, which also measures the gradients of their inputs."""
        return Replay(
            self.isolation,
            self.state.ranks,
            [surrogate.micro_batch(call) for call in calls],
            chain_undo(self.rewind, surrogate.leaves.clear),
            lambda: [*self.state.measured(), *surrogate.leaves],
        )
