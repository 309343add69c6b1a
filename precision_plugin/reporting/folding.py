"""Tell one cause from another, so that a thousand repeats of it take five messages."""

from collections.abc import Hashable, Mapping
from typing import Any

_NO_FIGURES = str.maketrans("", "", "0123456789.,")
_REMEMBERED = 1000


def cause_of(incident: Mapping[str, Any]) -> Hashable:
    """Return what repeats have in common. `incident` is a row of the journal."""
    place = incident["module"], incident["op"], incident["location"], incident["field"]
    return incident["action"], *place, incident["message"].translate(_NO_FIGURES)


class Repeats:
    """Counts the incidents of each cause, to decide which are worth a message."""

    def __init__(self) -> None:
        self._seen: dict[Hashable, tuple[int, int]] = {}
        """The first step and the count of each cause, least recently seen first."""

    def fold(self, incident: Mapping[str, Any]) -> str | None:
        """Return what to say: all at first, then a line at the 2nd, 10th, 100th time and so on."""
        message: str = incident["message"]
        if incident["action"] not in ("skip", "rescale"):  # the others change the model
            return message
        cause = cause_of(incident)
        first, count = self._seen.pop(cause, (incident["step"], 0))
        count += 1
        self._seen[cause] = first, count
        if len(self._seen) > _REMEMBERED:
            del self._seen[next(iter(self._seen))]
        if count == 1:
            return message
        following = 10 ** len(str(count))
        if count not in (2, following // 10):
            return None
        headline = message.partition("\n")[0]
        return (
            f"{headline}\n  That makes {count:,} such {incident['action']}s since step {first}. "
            f"The next message is at {following:,}."
        )
