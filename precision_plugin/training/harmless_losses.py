"""Losses that are not finite, though nothing is wrong with their gradients."""

from precision_plugin.reporting import messages
from precision_plugin.reporting.incidents import IncidentLog, logger
from precision_plugin.rollback.dropped_step import DroppedStep


class HarmlessLosses:
    """Remembers which of NaN, inf and -inf the run has had, so that each is looked into once."""

    def __init__(self, log: IncidentLog) -> None:
        self._log = log
        self._kinds: set[str] = set()

    def includes(self, loss: float) -> bool:
        return str(loss) in self._kinds

    def add(self, step: int, loss: float, fault: DroppedStep | None = None) -> None:
        """A `fault` of precision that was not healed is an incident. A mean over nothing is not."""
        if self.includes(loss):
            return
        self._kinds.add(str(loss))
        if fault is None or fault.in_fp32_too:
            logger.warning("step %d: %s", step, messages.harmless_loss(loss, None))
        else:
            text = messages.harmless_loss(loss, fault.cause)
            self._log.record(step, "warning", text, fault.origin)
