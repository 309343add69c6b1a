"""Keep good checkpoints in frameworks that delete all but their latest few folders."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from precision_plugin.base.patches import Patches
from precision_plugin.training.run import Run


class Folders(NamedTuple):
    """The checkpoints of a framework, as its own rotation sees them."""

    prefix: Path
    """Such as "out/checkpoint-", which a number follows."""
    next_number: int
    """That of the one about to be written. An earlier run may have left one of that name."""
    by_time: bool = False
    """Whether the oldest is the first to have been written, or the one with the lowest number."""
    best: Callable[[], str | None] = lambda: None
    """Returns a folder that the framework would not delete."""

    @property
    def newest(self) -> Path:
        return self.prefix.with_name(f"{self.prefix.name}{self.next_number}")

    def number_of(self, path: Path) -> int:
        ending = path.name.removeprefix(self.prefix.name)
        return int(ending) if ending.isdecimal() else -1

    def oldest_first(self) -> list[Path]:
        found = self.prefix.parent.glob(f"{self.prefix.name}*")
        folders = [path for path in found if self.number_of(path) >= 0 and path.is_dir()]
        folders.sort(key=self.number_of)
        if self.by_time:
            times = {path: path.stat().st_mtime for path in folders}
            # Some file systems give every file much the same time.
            if times and max(times.values()) - min(times.values()) >= 1:
                folders.sort(key=times.__getitem__)
        return sorted(folders, key=lambda path: path == self.newest)


@contextmanager
def guarded_rotation(
    run: Run, config: Any, limit_name: str, folders: Folders | None
) -> Iterator[None]:
    """Surround a save, on every rank. Damaged weights are rolled back first.

    Unless the new checkpoint is good, the framework's limit is switched off and applied here, where
    the good one can be spared. The block must tell `run.rollback.keeper` what it has saved.

    Args:
        run: The run that is being saved.
        config: The framework's object that holds the limit, under `limit_name`.
        limit_name: Such as "save_total_limit".
        folders: None if this rank deletes nothing.
    """
    run.before_save()
    if run.rollback.keeper.would_save_good:
        yield
        return
    limit = getattr(config, limit_name)
    with Patches() as patches:
        patches.set(config, limit_name, None)
        yield
    if folders is not None and limit and limit > 0:
        found = folders.oldest_first()
        spared = (*found[-1:], Path(folders.best() or ""))
        older = [folder for folder in found if folder not in spared]
        for folder in older[: max(len(found) - limit, 0)]:
            run.rollback.files.remove(folder, partial(shutil.rmtree, folder, ignore_errors=True))
