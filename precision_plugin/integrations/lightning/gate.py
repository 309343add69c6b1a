"""Keep damaged weights out of Lightning's checkpoints, and good files on the disk."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from precision_plugin.integrations.lightning.automatic import Automatic
from precision_plugin.integrations.lightning.manual import Manual
from precision_plugin.integrations.patching import shadow
from precision_plugin.reporting.incidents import logger
from precision_plugin.stepping.supervisor import Supervisor


class Gate:
    def __init__(
        self, run: Supervisor, strategy: Any, driver: Automatic | Manual, patches: ExitStack
    ) -> None:
        self._run, self._driver = run, driver
        self._sound = True
        shadow(patches, strategy, "lightning_module_state_dict", self._state_dict)
        shadow(patches, strategy, "remove_checkpoint", self._remove)

    def _state_dict(self, original: Callable[[], Any]) -> Any:
        """Every checkpoint starts with this call, on every rank."""
        self._sound = self._run.recourse.vet(self._driver.latest)
        return original()

    def _remove(self, original: Callable[[Any], None], filepath: Any) -> None:
        if self._sound:
            original(filepath)
        else:
            logger.warning("%s is kept, since the run may be diverging.", filepath)
