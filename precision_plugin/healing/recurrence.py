"""How often an observed run looks into a fault. Nothing is mended there, so a fault stays."""


class Recurrence:
    """Counts the failures in a row of one kind of call, or of the backwards.

    The first is diagnosed. The 2nd, 4th, 8th and so on are replayed with the promotions that were
    found, which shows whether another fault has joined it. If one has, the count begins again.
    """

    def __init__(self) -> None:
        self._in_a_row = 0
        self._next_look = 1

    def note_failure(self) -> bool:
        """Return whether it is time for a look."""
        self._in_a_row += 1
        return self._in_a_row >= self._next_look

    def note_look(self, found_something_new: bool) -> None:
        if found_something_new:
            self._in_a_row = 1
        self._next_look = 2 * self._in_a_row

    def note_success(self) -> None:
        self._in_a_row, self._next_look = 0, 1
