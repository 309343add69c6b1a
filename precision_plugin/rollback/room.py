"""How many snapshots there is room for, and where."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from precision_plugin.base.parallel import local
from precision_plugin.numerics.finite import is_plain
from precision_plugin.rollback import memory
from precision_plugin.rollback.copies import places_of, tensors_by_path
from precision_plugin.rollback.training_state import TrainingState
from precision_plugin.settings import Settings

TURNED_OFF = "snapshot_every=None turns them off"


class Room(NamedTuple):
    """It is the same on every rank."""

    snapshots: int = 2
    allocate: memory.Allocator = memory.in_memory
    can_set_aside: bool = True
    """Whether the weights in use also fit, while a snapshot's are tried in their place."""
    folder: Path | None = None
    """Where they are, if not in memory."""
    lack: str | None = None
    """Why there are not two in memory."""

    @property
    def is_short(self) -> bool:
        """Whether it is less than the settings ask for."""
        return self.lack not in (None, TURNED_OFF)


NO_ROOM = Room(0, can_set_aside=False, lack=TURNED_OFF)


def find_room(state: TrainingState, live: dict[str, Any], settings: Settings, used: int) -> Room:
    """`live` is what a snapshot holds. `used` is how many bytes this rank's have already."""
    ranks, folder = state.ranks, None if settings.observe else settings.checkpoint_dir
    if state.tree.device.type == "cuda":
        memory.release_pinned()
    sizes, to_come = _sizes_held(live, state), state.moments_to_come()

    def shortage(count: int, aside: bool, rounded: Callable[[int], int] = int) -> str | None:
        held = {path: rounded(size) for path, size in sizes.items()}
        further = sum(
            held.get(f"model/{name}", 0) * (count * n + aside) for name, n in to_come.items()
        )
        return memory.shortage(count * sum(held.values()) + further, ranks, used)

    lack = shortage(2, aside=True) if settings.snapshot_every else TURNED_OFF
    if lack and folder:
        return Room(2, memory.on_disk(folder), folder=folder, lack=lack)
    for count, aside in [(1, True), (1, False)] if lack else [(2, True)]:
        if not (lack and shortage(count, aside)):
            on_gpus = ranks.all(state.tree.device.type == "cuda")
            can_pin = on_gpus and not shortage(count, aside, memory.pinned_size)
            return Room(count, memory.pinned if can_pin else memory.in_memory, aside, lack=lack)
    return NO_ROOM._replace(lack=lack)


def _sizes_held(live: dict[str, Any], state: TrainingState) -> dict[str, int]:
    """Return the bytes of each tensor that this rank would hold."""
    tensors, ranks = tensors_by_path(live), state.ranks
    return {
        path: piece.nbytes
        for path, place in places_of(tensors, ranks).items()
        if is_plain(piece := local(tensors[path])) and place.is_held_by(ranks.rank)
    }
