"""Good states kept in host memory."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from precision_plugin.diagnosis.replay import MicroBatch
from precision_plugin.numerics.loss_scale import LossScale
from precision_plugin.numerics.regions import Plan

_KEPT = 2


@dataclass
class Snapshot:
    step: int
    """How many steps had been run."""
    state: dict[str, Any]
    scale: LossScale
    plan: Plan
    witness: tuple[Sequence[MicroBatch], float] | None = None
    """The first good batch that these weights met, and its loss."""
    restored: bool = False


class Snapshots:
    """Decides when a snapshot is due, and which one to go back to."""

    def __init__(self, every: int | None) -> None:
        self.every = every
        self._kept: list[Snapshot] = []
        self._first_step = self._last_step = 0

    @property
    def newest(self) -> Snapshot | None:
        return self._kept[-1] if self._kept else None

    def due(self, step: int) -> bool:
        """At once, then after 1, 2, 4, ... steps, then every `every`."""
        if self.every is None or not self._kept:
            return self.every is not None
        age = step - self._first_step
        early = age < self.every and age.bit_count() == 1
        return step != self._last_step and (early or step % self.every == 0)

    def make_room(self) -> None:
        """Call before capturing, so that three copies never exist at once."""
        del self._kept[: -(_KEPT - 1)]

    def add(self, snapshot: Snapshot) -> None:
        if not self._kept:
            self._first_step = snapshot.step
        self._last_step = snapshot.step
        self._kept.append(snapshot)

    def for_rollback(self, step: int) -> Snapshot | None:
        """Return the newest, unless going back to it has been tried and an older one is left."""
        if len(self._kept) > 1 and self._kept[-1].restored:
            self._kept.pop()
        if self._kept:
            self._kept[-1].restored, self._last_step = True, step
        return self.newest

    def clear(self) -> None:
        self._kept.clear()


def write(contents: dict[str, Any], folder: Path, step: int) -> Path:
    """Write a state to a file that is either whole or absent."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"last-good-step-{step}.pt"
    partial = path.with_suffix(".partial")
    try:
        with partial.open("wb") as file:
            torch.save(contents, file)
            file.flush()
            os.fsync(file.fileno())
        return partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
