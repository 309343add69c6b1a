"""Keep damaged weights out of Lightning's checkpoints, and good files on the disk."""

from collections.abc import Callable
from functools import partial
from typing import Any

from precision_plugin.base.patches import Patches
from precision_plugin.integrations.lightning.checkpoints import TrainerReader
from precision_plugin.training.run import Run


class CheckpointGate:
    """Stands in front of a strategy's saving and deleting, until `patches` closes."""

    def __init__(self, run: Run, strategy: Any, patches: Patches) -> None:
        self._run, self._rollback = run, run.rollback
        patches.wrap(strategy, "lightning_module_state_dict", self._state_dict)
        patches.wrap(strategy, "save_checkpoint", self._save)
        patches.wrap(strategy, "remove_checkpoint", self._remove)

    def _state_dict(self, original: Callable[[], Any]) -> Any:
        """Every checkpoint starts with this call, on every rank."""
        self._run.before_save()
        return original()

    def _save(
        self, original: Callable[..., None], checkpoint: Any, filepath: Any, *args: Any, **kw: Any
    ) -> None:
        """Under DeepSpeed it is the engine's adapter that takes note."""
        reader, keeper = self._run.host.reader, self._rollback.keeper
        if self._rollback.is_suspended() or not isinstance(reader, TrainerReader):
            original(checkpoint, filepath, *args, **kw)
            return
        has_optimizer = "optimizer_states" in checkpoint
        keeper.make_way(filepath)
        original(checkpoint, filepath, *args, **kw)
        reader.vouch_for(filepath)
        keeper.note_saved(filepath, has_optimizer)

    def _remove(self, original: Callable[[Any], None], filepath: Any) -> None:
        self._rollback.files.remove(filepath, partial(original, filepath))


def note_resumed(run: Run, path: Any) -> None:
    if isinstance(reader := run.host.reader, TrainerReader):
        reader.vouch_for(path)
        run.after_resume(path)
