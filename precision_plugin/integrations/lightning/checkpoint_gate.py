"""Keep damaged weights out of Lightning's checkpoints, and good files on the disk."""

from collections.abc import Callable
from typing import Any

from precision_plugin.patches import Patches
from precision_plugin.reporting.incidents import logger
from precision_plugin.runtime.runtime import Runtime


class CheckpointGate:
    """Stands in front of a strategy's saving and deleting, until `patches` closes."""

    def __init__(self, runtime: Runtime, strategy: Any, patches: Patches) -> None:
        self._runtime = runtime
        self._sound = True
        patches.wrap(strategy, "lightning_module_state_dict", self._state_dict)
        patches.wrap(strategy, "remove_checkpoint", self._remove)

    def _state_dict(self, original: Callable[[], Any]) -> Any:
        """Every checkpoint starts with this call, on every rank."""
        self._sound = self._runtime.before_save()
        return original()

    def _remove(self, original: Callable[[Any], None], filepath: Any) -> None:
        if self._sound:
            original(filepath)
        else:
            logger.warning("%s is kept, since the run may be diverging.", filepath)
