"""How a framework's checkpoint is found and loaded, and how it is known to be the one we saw.

The old moments are freed before the new are read, so a rollback takes the device memory of the
framework's own resume, which `tests/gpu/test_going_back.py` checks. The user's load hooks are
called. A file that lacks a trained weight, or differs from what was saved, is passed over.
"""

import hashlib
import os
import shutil
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO

import torch
from torch import Tensor

from precision_plugin.base.parallel import local
from precision_plugin.numerics.finite import can_overflow, is_plain

_STATE_SUFFIXES = (".bin", ".ckpt", ".distcp", ".metadata", ".pkl", ".pt", ".safetensors")
_TAIL = 2**16

Stamps = dict[str, str]
Digests = dict[str, int]


class Reader(ABC):
    """An adapter supplies one. What is written here is for a local file or folder."""

    @abstractmethod
    def describe(self) -> str | None:
        """Finish "a rollback goes back to...", with what it could lose. None if none is saved."""

    @abstractmethod
    def load(self, path: str) -> None:
        """On all ranks, load the weights, the optimizers and the objects that it `covers`.

        It leaves the counters, the schedulers and the position in the data. The caller sees to the
        generators and to the optimizers' learning rates.
        """

    def covers(self, stateful: object) -> bool:
        """Whether the framework saves this object too."""
        return False

    def exists(self, path: str) -> bool:
        return os.path.exists(path)

    def parts(self, path: str) -> list[str]:
        """Return the files that hold the state, if a save has finished them when it returns."""
        if os.path.isfile(path):
            return [path]
        return [str(each) for each in Path(path).rglob("*") if each.name.endswith(_STATE_SUFFIXES)]

    def open(self, part: str) -> IO[bytes]:
        return open(part, "rb")

    def set_aside(self, path: str, aside: str) -> None:
        """`path` is about to be written again."""
        os.rename(path, aside)

    def remove(self, path: str) -> None:
        """Delete what was set aside."""
        shutil.rmtree(path) if os.path.isdir(path) else os.remove(path)


def stamps_of(reader: Reader, path: str) -> Stamps:
    """Mark each part by its size and its end, where torch keeps the CRC of every tensor.

    That shows a file which was cut short or replaced, before a rank can fail alone in loading it.
    """
    stamps = {}
    for part in reader.parts(path):
        with suppress(OSError), reader.open(part) as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(size - _TAIL, 0))
            stamps[os.path.relpath(part, path)] = (
                f"{size} {hashlib.sha256(file.read()).hexdigest()}"
            )
    return stamps


def digests_of(named: Mapping[str, Tensor]) -> Digests:
    """Sum the bits of this rank's piece of each tensor. The sum wraps, and so needs no memory."""
    sums: dict[torch.device, dict[str, Tensor]] = {}
    for name, tensor in named.items():
        if can_overflow(piece := local(tensor).detach()) and is_plain(piece):
            words = {2: torch.int16, 4: torch.int32, 8: torch.int64}[piece.element_size()]
            sums.setdefault(piece.device, {})[name] = piece.view(words).sum(dtype=words)
    digests: Digests = {}
    for each in sums.values():
        digests |= zip(each, torch.stack(list(each.values())).tolist(), strict=True)
    return digests
