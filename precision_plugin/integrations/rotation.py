"""Keep good checkpoints in frameworks that delete all but their latest few folders."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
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

    While there is doubt nothing is deleted. While a checkpoint is held, the framework's limit is
    switched off and applied here, to the other folders.

    Args:
        run: The run that is being saved.
        config: The framework's object that holds the limit, under `limit_name`.
        limit_name: Such as "save_total_limit".
        folders: None if this rank deletes nothing.
    """
    hold, limit, sound = run.rollback.hold, getattr(config, limit_name), run.before_save()
    before = folders.oldest_first() if folders else []
    with Patches() as patches:
        if not sound or hold.before_step is not None:
            patches.set(config, limit_name, None)
        yield
    if folders is None:
        return
    after = folders.oldest_first()
    if folders.newest in after:
        hold.note_saved(folders.newest, run.counters.step)
    for folder in set(before) - set(after):
        hold.note_removed(folder)
    if sound and hold.before_step is not None and limit and limit > 0:
        # One with a higher number is another run's, and a resume would take it for the latest.
        ours = [folder for folder in after if folders.number_of(folder) <= folders.next_number]
        held = list(filter(hold.holds, ours))[-1:]
        others = [folder for folder in after if folder not in held]
        spared = (*after[-1:], Path(folders.best() or ""))
        older = [folder for folder in others if folder not in spared]
        for folder in older[: max(len(others) - limit, 0)]:
            shutil.rmtree(folder, ignore_errors=True)
            hold.note_removed(folder)
