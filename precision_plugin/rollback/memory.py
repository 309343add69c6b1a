"""Where snapshots live: in host memory if it has room, or else in files that are mapped into it."""

import math
import os
import platform
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import psutil
import torch
from torch import Tensor

from precision_plugin.base.ranks import Ranks

Allocator = Callable[[Tensor], Tensor]
"""Returns an empty host tensor like the one given."""

SHARE = 0.5
"""How much of the free memory snapshots may take. Data loaders will want the rest."""

_SMALLEST_FILE = 2**16
_NO_LIMIT = 2**62
"""Version 1 of cgroups gives a number above this where version 2 says "max"."""
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def in_memory(like: Tensor) -> Tensor:
    return torch.empty_like(like, device="cpu")


def pinned(like: Tensor) -> Tensor:
    """A GPU can write to pinned memory while it computes."""
    if not like.is_cuda:
        return in_memory(like)
    try:
        return torch.empty_like(like, device="cpu", pin_memory=True)
    except RuntimeError as error:
        raise OSError(f"host memory could not be pinned: {error}") from error


def release_pinned() -> None:
    """torch caches the pinned blocks of earlier snapshots, where they would count as in use."""
    release = getattr(torch.accelerator, "empty_host_cache", None)  # torch 2.11 lacks it
    (release or torch._C._host_emptyCache)()


def pinned_size(size: int) -> int:
    """torch rounds a pinned block up to a power of two."""
    return 1 << (size - 1).bit_length() if size else 0


def on_disk(folder: Path) -> Allocator:
    """The kernel can page these out. Their files have no name, so nothing is left after a kill."""

    def allocate(like: Tensor) -> Tensor:
        if like.nbytes < _SMALLEST_FILE:
            return in_memory(like)
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder, prefix=".snapshot-") as file:
            if hasattr(os, "posix_fallocate"):  # or a full disk would be a SIGBUS later
                os.posix_fallocate(file.fileno(), 0, like.nbytes)
            flat = torch.from_file(file.name, True, like.numel(), dtype=like.dtype, device="cpu")
        return flat.as_strided(like.shape, torch.empty_like(like, device="meta").stride())

    return allocate


def shortage(needed: int, ranks: Ranks, used: int = 0) -> str | None:
    """Describe the first node whose ranks, together, need more than their share.

    What they have `used` of it already counts as free.
    """
    nodes: dict[str, tuple[int, int, float]] = {}
    for node, wanted, own, free in ranks.gather((platform.node(), needed, used, free_bytes())):
        total, ours, least = nodes.get(node, (0, 0, math.inf))
        nodes[node] = total + wanted, ours + own, min(least, free)
    for node, (total, ours, least) in nodes.items():
        if total > SHARE * (least + ours):
            return (
                f"snapshots need {total / 2**20:,.0f} MiB on {node}, and may take only half of "
                f"the {(least + ours) / 2**20:,.0f} MiB that is free"
            )
    return None


def free_bytes() -> int:
    return min([int(psutil.virtual_memory().available), *cgroup_room(Path("/"))])


def cgroup_room(root: Path) -> Iterator[int]:
    """Yield the room under each limit. A scheduler may have set one on any ancestor."""
    try:
        listing = _read(root, "proc/self/cgroup")
    except OSError:
        return
    for line in listing.splitlines():
        _, controllers, group = line.split(":", 2)
        for controller in _CGROUP_FILES.keys() & controllers.split(","):
            names = [name for name in group.split("/") if name]
            for depth in range(len(names), -1, -1):
                folder = os.path.join(root, "sys/fs/cgroup", controller, *names[:depth])
                with suppress(OSError, ValueError):  # not mounted here, or "max"
                    yield from _room_in(folder, *_CGROUP_FILES[controller])


def _room_in(folder: str, limit_file: str, usage_file: str, cache_key: str) -> list[int]:
    """Return the room in one cgroup, or nothing if it has no limit. Its page cache is room."""
    if (limit := int(_read(folder, limit_file))) >= _NO_LIMIT:
        return []
    room = limit - int(_read(folder, usage_file))
    with suppress(OSError):
        statistics = dict(map(str.split, _read(folder, "memory.stat").splitlines()))
        room += int(statistics.get(cache_key, 0))
    return [room]


def _read(folder: Path | str, name: str) -> str:
    with open(os.path.join(folder, name), "rb", buffering=0) as file:
        return os.fsdecode(file.read())
