"""What a rollback needs to know of a good state, whether it is in memory or in a file.

[Note: restore points]
A run keeps two snapshots where they fit, then one, then none. Whatever it keeps, it also knows the
checkpoints that it wrote or resumed from. `restorer.py` chooses among them all, and loads one.

The loss is judged against `Snapshots.good`, which is there even when no state fits: it is then a
*sketch*, which describes the weights and cannot put them back.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field

from precision_plugin.rollback.copies import HostCopy
from precision_plugin.rollback.guard_state import GuardState
from precision_plugin.rollback.loss_rise import Baseline


@dataclass(kw_only=True, eq=False)
class RestorePoint:
    """The training state before one step, and the guard's own state at that time."""

    guard: GuardState
    baselines: dict[Hashable, Baseline] = field(default_factory=dict)
    """The level of each loss around that step."""
    in_doubt: bool = False
    """It was taken when something looked wrong, because a checkpoint was due."""
    is_proven: bool = False
    """Whether the steps that followed it were healthy."""
    restored_at: int | None = None
    """The step of the latest rollback to it."""
    extras: list[HostCopy] = field(default_factory=list)
    """Weights and objects that it lacks, such as those that joined the run later."""

    @property
    def step(self) -> int:
        return self.guard.step
