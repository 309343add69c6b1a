"""How much failure a run may absorb before it stops."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

SKIP_WINDOW = 1000

_STRETCHES_TO_RECOVER = 5


@dataclass
class Budgets:
    """What has been spent. This is saved with the guard, so a restart does not refill it."""

    recent_skips: list[int] = field(default_factory=list)
    """The steps skipped within the last `SKIP_WINDOW`."""
    rollbacks: int = 0
    """Rollbacks since the last healthy stretch."""
    since_rollback: int = 0
    """Steps applied since the last rollback."""
    lr_ceiling: float = 1.0
    """The learning-rate factor never rises past this, since the back-offs to it are permanent."""
    lr_on_trial: bool = False
    """Whether a back-off was undone, and the run has yet to show that it can do without it."""

    def copy(self) -> Self:
        return replace(self, recent_skips=list(self.recent_skips))

    def to_dict(self) -> dict[str, Any]:
        """Leave out the learning-rate fields at their defaults, as earlier releases stored it."""
        unused = [("lr_ceiling", 1.0), ("lr_on_trial", False)]
        return dict(item for item in asdict(self).items() if item not in unused)

    def spend_skip(self, step: int) -> int:
        self.recent_skips = [s for s in self.recent_skips if s > step - SKIP_WINDOW] + [step]
        return len(self.recent_skips)

    def spend_rollback(self) -> int:
        self.rollbacks, self.since_rollback = self.rollbacks + 1, 0
        return self.rollbacks

    def note_applied(self, snapshot_every: int | None) -> bool:
        """Returns whether another five healthy stretches have just been completed."""
        # A run that fails again at the same point takes up to two intervals to get there.
        stretch = max(100, 2 * (snapshot_every or 0))
        self.since_rollback += 1
        if self.since_rollback > stretch:
            self.rollbacks = 0
        return self.since_rollback % (_STRETCHES_TO_RECOVER * stretch) == 0
