"""Go back to a checkpoint of an engine, whichever framework had it saved."""

import os
from collections.abc import Callable
from typing import Any

from typing_extensions import override

from precision_plugin.integrations.deepspeed.zero import Layout
from precision_plugin.rollback.reader import Reader


class EngineReader(Reader):
    """A path is the folder of one tag."""

    def __init__(self, layout: Layout, load_checkpoint: Callable[..., Any]) -> None:
        self._layout, self._load_checkpoint = layout, load_checkpoint

    @override
    def describe(self) -> str:
        return "the engine's last good checkpoint, and could lose all the steps since"

    @override
    def load(self, path: str) -> None:
        layout, (folder, tag) = self._layout, os.path.split(path)
        with layout.counters_kept():
            found, _ = self._load_checkpoint(
                folder,
                tag,
                load_module_strict=False,  # frozen weights may have been left out
                load_lr_scheduler_states=False,
            )
        if found is None:
            raise FileNotFoundError(path)
        # No file has the padding of a flat buffer. The caller checks every value against the save.
        for flat in (*layout.working_weights(), *layout.masters()):
            flat.data.nan_to_num_(0, 0, 0)

    @override
    def parts(self, path: str) -> list[str]:
        is_finished = not self._layout.engine.checkpoint_engine.is_decoupled()
        return super().parts(path) if is_finished else []
