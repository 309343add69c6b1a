"""Keep good checkpoints in frameworks that delete all but their latest few folders."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from precision_plugin.patches import Patches
from precision_plugin.runtime.runtime import Runtime


@contextmanager
def guarded_rotation(
    runtime: Runtime,
    config: Any,
    limit_name: str,
    pattern: Path | None,
    best: Callable[[], str | None] = lambda: None,
) -> Iterator[None]:
    """Surround a save, on every rank. Damaged weights are rolled back first.

    While there is doubt nothing is deleted. While a checkpoint is held, the framework's limit is
    switched off and applied here, to the other folders.

    Args:
        runtime: The run that is being saved.
        config: The framework's object that holds the limit, under `limit_name`.
        limit_name: Such as "save_total_limit".
        pattern: Such as "out/checkpoint-*", where * is a number. None if this rank deletes nothing.
        best: Returns a folder that the framework would not delete.
    """
    hold, limit, sound = runtime.rollback.hold, getattr(config, limit_name), runtime.before_save()
    before = _folders(pattern)
    with Patches() as patches:
        if not sound or hold.before_step is not None:
            patches.set(config, limit_name, None)
        yield
    folders = _folders(pattern)
    for folder in set(folders) - set(before):
        hold.note_saved(folder, runtime.run.step)
    for folder in set(before) - set(folders):
        hold.note_removed(folder)
    if sound and hold.before_step is not None and limit and limit > 0:
        held = list(filter(hold.holds, folders))[-1:]
        others = [folder for folder in folders if folder not in held]
        older = [folder for folder in others[:-1] if folder != Path(best() or "")]
        for folder in older[: max(len(others) - limit, 0)]:
            shutil.rmtree(folder, ignore_errors=True)
            hold.note_removed(folder)


def _folders(pattern: Path | None) -> list[Path]:
    """Return those that match, oldest first."""
    if pattern is None:
        return []
    start = pattern.name.index("*")
    found = [p for p in pattern.parent.glob(pattern.name) if p.name[start:].isdecimal()]
    return sorted(found, key=lambda path: int(path.name[start:]))
