"""Keep damaged weights out of Lightning's checkpoints, and good files on the disk."""

from collections.abc import Callable
from typing import Any

from precision_plugin.base.patches import Patches
from precision_plugin.reporting.incidents import logger
from precision_plugin.training.run import Run


class CheckpointGate:
    """Stands in front of a strategy's saving and deleting, until `patches` closes."""

    def __init__(self, run: Run, strategy: Any, patches: Patches) -> None:
        self._run, self._hold = run, run.rollback.hold
        self._sound = True
        self._kept: list[str] = []
        """Files that Lightning wanted to delete. They go once they are no longer needed."""
        patches.wrap(strategy, "lightning_module_state_dict", self._state_dict)
        patches.wrap(strategy, "save_checkpoint", self._save)
        patches.wrap(strategy, "remove_checkpoint", self._remove)

    def _state_dict(self, original: Callable[[], Any]) -> Any:
        """Every checkpoint starts with this call, on every rank."""
        self._sound = self._run.before_save()
        return original()

    def _save(
        self, original: Callable[..., None], checkpoint: Any, filepath: Any, *args: Any, **kw: Any
    ) -> None:
        original(checkpoint, filepath, *args, **kw)
        self._hold.note_saved(filepath, self._run.counters.step)
        self._kept = [path for path in self._kept if path != str(filepath)]

    def _remove(self, original: Callable[[Any], None], filepath: Any) -> None:
        if self._run.rollback.is_suspended():  # lr_find deletes its own temporary file
            original(filepath)
            return
        self._kept.append(str(filepath))
        for path in [path for path in self._kept if self._sound and not self._hold.holds(path)]:
            original(path)
            self._kept.remove(path)
            self._hold.note_removed(path)
        if str(filepath) in self._kept:
            logger.warning("%s is kept, since the run may be diverging.", filepath)
