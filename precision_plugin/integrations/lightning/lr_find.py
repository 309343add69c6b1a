"""Stand aside for `Tuner.lr_find`, which makes the loss diverge on purpose."""

from typing import Any

from precision_plugin.parallel import is_a
from precision_plugin.patches import Patches
from precision_plugin.runtime.runtime import Runtime


def suspend_during_lr_find(runtime: Runtime, trainer: Any, patches: Patches) -> None:
    """A sweep can start in any hook. It shows by the callback that records its losses."""

    def is_sweeping() -> bool:
        return any(is_a(callback, "_LRCallback") for callback in trainer.callbacks)

    patches.set(runtime.rollback, "is_suspended", is_sweeping)
