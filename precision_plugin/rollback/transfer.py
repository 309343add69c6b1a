"""Copy tensors to the host. From a GPU into pinned memory, training goes on meanwhile."""

import functools

import torch
from torch import Tensor


class Transfer:
    """What is copied may be read only after `wait`."""

    def __init__(self) -> None:
        self._later: list[tuple[Tensor, Tensor]] = []
        self._devices: set[torch.device] = set()
        self._done: list[torch.cuda.Event] = []

    def add(self, room: Tensor, source: Tensor, steady: bool) -> Tensor:
        """A `steady` source is one that nothing will write to before `wait`."""
        if not (source.is_cuda and room.is_pinned()):
            return room.copy_(source)
        self._devices.add(source.device)
        if steady:
            self._later.append((room, source))
            return room
        return room.copy_(source, non_blocking=True)

    def start(self) -> None:
        """Queue the steady copies on a side stream, behind all that has been queued so far."""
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
