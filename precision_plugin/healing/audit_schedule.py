"""When a loss function, or one kind of model call, is audited."""

from collections.abc import Collection

from precision_plugin.numerics.loss_scale import LARGE_FALL
from precision_plugin.numerics.regions import Plan

SECOND_AT = 100
THEN_EVERY = 1000
_RETRIES = 8
_LARGE_GROWTH = 8


def usual_audit_after(now: int) -> int:
    return SECOND_AT if now < SECOND_AT else (now // THEN_EVERY + 1) * THEN_EVERY


class AuditSchedule:
    """Time is counted in steps while training, and in calls while serving. An audit is due:

    - the first time, the 100th, and every 1,000th
    - the next time if an audit was cut short, up to eight times in a row
    - sooner while a module's headroom is running out
    - once a rollback has dropped a promotion that these audits made
    - once the loss scale has fallen to a sixteenth, since gradients may then underflow
    - when a served call's inputs are eight times as large as any that were audited
    """

    def __init__(self) -> None:
        self.last: int | None = None
        """When the latest audit began."""
        self.runs_compiled_code = False
        """If so it cannot be shadowed as it runs, and is audited by an eager replay."""
        self._next = 0
        self._is_retry = False
        self._retries_in_a_row = 0
        self._highest_scale = 0.0
        self._largest_size = 0
        self._promoted: set[str] = set()

    def is_due(self, now: int, plan: Plan, scale: float = 1.0) -> bool:
        if scale > self._highest_scale:
            self._highest_scale = scale
        has_fallen = scale * LARGE_FALL <= self._highest_scale
        return now >= self._next or has_fallen or not self._promoted <= plan.keys()

    @property
    def is_early(self) -> bool:
        return (self.last or 0) < SECOND_AT

    def has_grown(self, size: int) -> bool:
        return size > _LARGE_GROWTH * self._largest_size

    def note_size(self, size: int) -> None:
        self._largest_size = max(self._largest_size, size)

    def note_audit(self, now: int, plan: Plan) -> None:
        self._retries_in_a_row = self._retries_in_a_row + 1 if self._is_retry else 0
        self._next = usual_audit_after(now)
        self.last, self._is_retry, self._highest_scale = now, False, 0.0
        self._promoted.intersection_update(plan)

    def note_promotions(self, names: Collection[str]) -> None:
        self._promoted.update(names)

    def come_by(self, time: int) -> None:
        self._next = min(self._next, time)

    def retry(self) -> None:
        """The latest audit did not see all that it should have."""
        if self.last is not None and self._retries_in_a_row < _RETRIES:
            self._next, self._is_retry = self.last + 1, True
