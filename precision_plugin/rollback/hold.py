"""Which checkpoint is kept because of a warning, among those that a framework saves."""

import os


class Hold:
    """Knows the step of each checkpoint that it was told of, and when the trouble began."""

    def __init__(self) -> None:
        self.before_step: int | None = None
        """The last checkpoint from before this step is held."""
        self._steps: dict[str, int] = {}

    def note_saved(self, path: str | os.PathLike[str], step: int) -> None:
        self._steps[os.fspath(path)] = step

    def note_removed(self, path: str | os.PathLike[str]) -> None:
        self._steps.pop(os.fspath(path), None)

    def holds(self, path: str | os.PathLike[str]) -> bool:
        """A checkpoint that was never noted is from before this process, and so the oldest."""
        if self.before_step is None:
            return False
        earlier = [step for step in self._steps.values() if step < self.before_step]
        return self._steps.get(os.fspath(path), -1) == max(earlier, default=-1)
