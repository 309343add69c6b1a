"""Copy tensors to the host. From a GPU into pinned memory, training goes on meanwhile."""

import functools

import torch
from torch import Tensor


class Transfer:
    """What is copied may be read only after `wait`."""

    def __init__(self) -> None:
        self._host_rooms: list[Tensor] = []
        self._host_sources: list[Tensor] = []
        self._later: list[tuple[Tensor, Tensor]] = []
        self._devices: set[torch.device] = set()
        self._done: list[torch.cuda.Event] = []

    def add(self, room: Tensor, source: Tensor, can_wait: bool) -> None:
        """A copy `can_wait` if nothing will write to its source before `wait`."""
        if source.is_cpu:
            self._host_rooms.append(room)
            self._host_sources.append(source)
        elif not (source.is_cuda and room.is_pinned()):
            room.copy_(source)
        else:
            self._devices.add(source.device)
            if can_wait:
                self._later.append((room, source))
            else:
                room.copy_(source, non_blocking=True)

    def start(self) -> None:
        """Copy all that is on the host in one call, and queue those that can wait, from each GPU.

        Those go on a side stream, behind all that has been queued so far.
        """
        if self._host_rooms:
            torch._foreach_copy_(self._host_rooms, self._host_sources)
        self._host_rooms, self._host_sources = [], []
        for device in self._devices:
            side = _side_stream(device)
            side.wait_stream(torch.cuda.current_stream(device))
            with torch.cuda.stream(side):
                for room, source in self._later:
                    if source.device == device:
                        room.copy_(source, non_blocking=True)
                        source.record_stream(side)
            self._done.append(side.record_event())
        self._later, self._devices = [], set()

    def wait(self) -> None:
        while self._done:
            self._done.pop().synchronize()


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
