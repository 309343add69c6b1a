"""How much failure a run may absorb before it stops."""

from dataclasses import dataclass, field, replace
from typing import Self

SKIP_WINDOW = 1000


@dataclass
class Budgets:
    """What has been spent. This is saved with the guard, so a restart does not refill it."""

    recent_skips: list[int] = field(default_factory=list)
    """The steps skipped within the last `SKIP_WINDOW`."""
    rollbacks: int = 0
    """Rollbacks since the last healthy stretch."""
    since_rollback: int = 0
    """Steps applied since the last rollback."""

    def copy(self) -> Self:
        return replace(self, recent_skips=list(self.recent_skips))

    def spend_skip(self, step: int) -> int:
        self.recent_skips = [s for s in self.recent_skips if s > step - SKIP_WINDOW] + [step]
        return len(self.recent_skips)

    def spend_rollback(self) -> int:
        self.rollbacks, self.since_rollback = self.rollbacks + 1, 0
        return self.rollbacks

    def note_applied(self, snapshot_every: int | None) -> None:
        # A run that fails again at the same point takes up to two intervals to get there.
        self.since_rollback += 1
        if self.since_rollback > max(100, 2 * (snapshot_every or 0)):
            self.rollbacks = 0
