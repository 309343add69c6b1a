"""When each part of a run is audited."""

from collections.abc import Collection, Hashable
from dataclasses import dataclass, field

_SECOND_AT = 100
_THEN_EVERY = 1000
_LARGE_FALL = 16
_RETRIES = 8


@dataclass
class _Appointment:
    """When one unit is next audited, and what brings that forward."""

    step: int = 0
    is_retry: bool = False
    retries: int = 0
    """How many audits in a row have been retries."""
    highest_scale: float = 0.0
    promoted: set[str] = field(default_factory=set)


class AuditSchedule:
    """A unit is the loss function, or one kind of model call. It is due:

    - at its first step, at step 100, and at every 1,000th
    - at the next step if an audit was cut short, up to eight times in a row
    - once a rollback has dropped a promotion that its audits made
    - once the loss scale has fallen to a sixteenth, since gradients may then underflow
    """

    def __init__(self) -> None:
        self._next: dict[Hashable, _Appointment] = {}

    def is_due(self, unit: Hashable, step: int, scale: float, promoted: Collection[str]) -> bool:
        if (due := self._next.get(unit)) is None:
            return True
        due.highest_scale = max(due.highest_scale, scale)
        has_fallen = scale * _LARGE_FALL <= due.highest_scale
        return step >= due.step or has_fallen or any(each not in promoted for each in due.promoted)

    def note_audit(self, unit: Hashable, step: int, promoted: Collection[str]) -> None:
        """An audit begins."""
        due = self._next.setdefault(unit, _Appointment())
        due.retries = due.retries + 1 if due.is_retry else 0
        due.step = _SECOND_AT if step < _SECOND_AT else (step // _THEN_EVERY + 1) * _THEN_EVERY
        due.is_retry, due.highest_scale = False, 0.0
        due.promoted.intersection_update(promoted)

    def note_promotions(self, unit: Hashable, names: Collection[str]) -> None:
        self._next[unit].promoted.update(names)

    def retry(self, unit: Hashable, step: int) -> None:
        """The latest audit did not see a finite forward and backward."""
        due = self._next[unit]
        if due.retries < _RETRIES:
            due.step, due.is_retry = step + 1, True
