"""One call of a model by the user's own code, and how to make it again."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from precision_plugin.base.ranks import ALONE, Ranks
from precision_plugin.drivers.user_loop.output_check import OutputCheck
from precision_plugin.replay.inputs import Inputs
from precision_plugin.replay.replay import MicroBatch, Replay
from precision_plugin.replay.undo import Undo, chain_undo
from precision_plugin.rollback.dropped_step import DroppedStep
from precision_plugin.training.auditor import AuditedPass
from precision_plugin.training.run import Runtime


@dataclass(eq=False)
class Call:
    """One outermost call of a module, with what it takes to make it again."""

    runtime: Runtime
    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    inputs: Inputs
    restore_rng: Undo
    restore: Undo
    """Puts the model as it was before the call."""
    first_node: int
    """Autograd nodes with this sequence number or a later one were made by the call."""
    ddp: nn.Module | None
    """The wrapper that made the call. Gradients are averaged only if a replay goes through it."""
    drop: DroppedStep | None = None
    """Why the output is not finite, if it could not be healed."""
    has_lost_graph: bool = False
    """Whether the output that failed stands in for one whose graph could not be made again."""
    healed: bool = False
    is_checked: bool = True
    """False if nobody has looked at the output yet."""
    ranks: Ranks = ALONE
    """Those that made the call together."""
    undo_rng: Undo = field(default_factory=chain_undo)
    """After a `drop`, gives back the random numbers that the call drew."""
    audit: AuditedPass | None = None
    """The pass that watched the call, and is waiting for its backward."""

    def forward(self) -> Any:
        with self.runtime.autocast():  # the one outside may date from before a promotion
            return self.module(*self.args, **self.kwargs)

    def replay(self, ranks: Ranks, forward: Callable[[], Any] | None = None) -> Replay:
        run = forward or self.forward
        batch = MicroBatch(run, self.inputs, self.restore_rng, restore_state=self.restore)
        return Replay(self.runtime.isolation, ranks, [batch], chain_undo(), list)

    def replay_for_output(self, check: OutputCheck) -> tuple[Replay, list[Any]]:
        """Also return a list that holds the output of the latest run, unless that raised."""
        outputs: list[Any] = []

        def forward() -> Tensor:
            outputs.clear()
            outputs.append(self.forward())
            return check.peak(outputs[0])

        return self.replay(self.ranks, forward), outputs
