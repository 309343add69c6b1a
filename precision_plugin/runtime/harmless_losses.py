"""Losses that are not finite, though nothing is wrong with their gradients."""

from precision_plugin.reporting import messages
from precision_plugin.reporting.incidents import logger


class HarmlessLosses:
    """Remembers which of NaN, inf and -inf the run has had, so that each is looked into once."""

    def __init__(self) -> None:
        self._kinds: set[str] = set()

    def includes(self, loss: float) -> bool:
        return str(loss) in self._kinds

    def add(self, step: int, loss: float, cause: str | None = None) -> None:
        if not self.includes(loss):
            self._kinds.add(str(loss))
            logger.warning("step %d: %s", step, messages.harmless_loss(loss, cause))
