"""What a window remembers of its backwards: those that await a check, and how to redo them."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from precision_plugin.base.patches import NO_CONTEXT
from precision_plugin.drivers.user_loop.calls import LoopCall
from precision_plugin.drivers.user_loop.surrogate import SurrogateLoss
from precision_plugin.numerics import gradients
from precision_plugin.policy.precision import Precision
from precision_plugin.replay.replay import MicroBatch, Replay
from precision_plugin.replay.save_point import Isolation
from precision_plugin.replay.tape import Tape
from precision_plugin.replay.undo import Undo, chain_undo, nothing
from precision_plugin.rollback.training_state import TrainingState
from precision_plugin.training.update import Updater


class Scaled(NamedTuple):
    """A backward just as the user asked for it, with any scale of their own."""

    root: Tensor
    scale: float
    """They expect it in the gradients."""


class Options(NamedTuple):
    """The other arguments of a backward."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Unchecked:
    """What has been backpropagated since the last check."""

    def __init__(self) -> None:
        self.losses: list[Tensor] = []
        self.calls: list[LoopCall] = []
        self.surrogates: list[SurrogateLoss | None] = []
        self.tape: Tape | None = None
        """That of the forward, if there has been just one backward, and it can be played."""
        self.is_linear = True
        """Whether the gradients for the calls' outputs hold whatever those outputs are."""
        self.error: Exception | None = None
        """Raised on this rank while the others were out of reach."""


class Redo:
    """What would make the present gradients again."""

    def __init__(
        self, state: TrainingState, updater: Updater, isolation: Isolation, precision: Precision
    ) -> None:
        self.state, self._updater, self.isolation = state, updater, isolation
        self._precision = precision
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

    def backward(self, backpropagate: Callable[..., object], loss: Tensor) -> None:
        """As the loop's would be: any autocast around it stays on, until there is a promotion."""
        precision = self._precision
        with precision.outside_autocast() if precision.regions.in_force else NO_CONTEXT:
            backpropagate(loss)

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

    def of_tape(self, tape: Tape | None) -> Replay | None:
        """Return a replay of a whole forward, if all the ranks have tapes that are alike."""
        calls = self.state.ranks.gather(None if tape is None else tape.calls)
        if tape is None or len(set(calls)) > 1:
            return None
        return self.of([tape.micro_batch(partial(self.backward, self.state.backpropagator(True)))])

    def can_take_gradients_from(self, tape: Tape | None, is_only_backward: bool) -> bool:
        """A tape has its calls inside DDP, and so its gradients stay on their rank."""
        is_whole = tape is not None and tape.gives_every_gradient and is_only_backward
        return is_whole and self.state.ranks.size == 1 and self.state.gradients_survive_replays

    def of_surrogate(self, surrogate: SurrogateLoss, calls: Iterable[LoopCall]) -> Replay:
        """Return a replay of some calls, which also measures the gradients of their inputs."""
        return Replay(
            self.isolation,
            self.state.ranks,
            [surrogate.micro_batch(call) for call in calls],
            chain_undo(self.rewind, surrogate.leaves.clear),
            lambda: [*self.state.measured(), *surrogate.leaves],
        )
