"""A back end over gloo that a host cannot tell from one whose collectives only queue, as NCCL's do.

The ops after a collective need its result at once on a CPU. So it is carried out before it returns,
if its partners are on their way. What differs from gloo is all that a host could notice:

- If a partner has gone to meet in the side channel instead, the collective returns undone, and so
  does every later one. The package's next read of the device would never end, and fails the test.
- The output of an all-gather is NaN until its `wait()`.

The last rank is slow.
"""

import sys
import time
from functools import partialmethod

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import _disable_current_modes

from precision_plugin.base.side_channel import SideChannel

BACKEND = "queued"
READS = ("item", "tolist", "__bool__", "__int__", "__float__", "cpu", "numpy", "equal")
_ON_THE_HOST = ("precision_plugin.base.ranks", "precision_plugin.base.side_channel")
_GATHERS = ("all_gather_single", "_allgather_base")
_COLLECTIVES = (
    *("allreduce", "allreduce_coalesced", "allgather", "broadcast", "barrier", "gather", "reduce"),
    *("scatter", "reduce_scatter", "reduce_scatter_single", "_reduce_scatter_base", *_GATHERS),
    *("all_gather_single_coalesced", "allgather_into_tensor_coalesced", "allgather_coalesced"),
    *("reduce_scatter_single_coalesced", "reduce_scatter_tensor_coalesced"),
    *("all_to_all_single", "alltoall_base", "alltoall"),
)
"""One that is left out goes to gloo with the GIL held, which can deadlock gloo's threads."""
_LAG = 0.001


class WouldHang(BaseException):
    """Nothing that catches `Exception` could end a hang either."""


def is_a_read_of_ours(frame):
    module = frame.f_globals["__name__"]
    return module.startswith("precision_plugin.") and module not in _ON_THE_HOST


class _Device:
    """This rank's queue, which all its groups share. The others see its progress in the store."""

    def __init__(self):
        self.store, self.jobs, self.meetings, self.is_stalled = None, 0, 0, False

    def begin_job(self):
        self.jobs, self.meetings, self.is_stalled = self.jobs + 1, 0, False

    def begin_meeting(self):
        self.meetings += 1
        self.store.add(f"meeting {self.jobs} {self.meetings}", 1)

    def finds_partners(self, key, size):
        time.sleep(_LAG * (dist.get_rank() == dist.get_world_size() - 1))
        key, added = f"{self.jobs} {key}", 1
        while not self.is_stalled:
            one_has_left = self.store.add(f"meeting {self.jobs} {self.meetings + 1}", 0)
            if self.store.add(key, added) == size:
                return True
            self.is_stalled, added = one_has_left > 0, 0
            time.sleep(_LAG / 4)
        return False


device = _Device()


class _Work(dist.Work):
    def __init__(self, result, on_wait=bool):
        super().__init__()
        self._result, self._on_wait = result, on_wait

    def wait(self, timeout=None):
        on_wait, self._on_wait = self._on_wait, bool
        on_wait()
        return True

    def get_future(self):
        future = torch.futures.Future()
        future.set_result(self._result)
        return future


class _Group(dist.ProcessGroup):
    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        gloo = dist.ProcessGroupGloo(store, rank, size, timeout)
        self._real, self._begun, self._job = dist.ProcessGroup(store, rank, size), 0, 0
        for group in (self, self._real):
            group._set_default_backend(dist.ProcessGroup.BackendType.GLOO)
            group._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, gloo)

    def getBackendName(self):
        return BACKEND

    def _get_sequence_number_for_group(self):
        return self._begun if self._job == device.jobs else 0

    def _queue(self, name, *args, **kwargs):
        """Each job counts from 0, since the one before may have left the ranks out of step."""
        self._begun, self._job = self._get_sequence_number_for_group() + 1, device.jobs
        if device.finds_partners(f"{self.group_name} {self._begun}", self.size()):
            getattr(self._real, name)(*args, **kwargs).wait()
        output = args[0] if args else []
        return _Work(output, _withhold(output) if name in _GATHERS else bool)


for _name in _COLLECTIVES:
    setattr(_Group, _name, partialmethod(_Group._queue, _name))


def _withhold(output):
    """Return what gives a tensor its values back. With every bit set, any float is NaN."""
    with _disable_current_modes():
        as_bytes = output.data.view(-1).view(torch.uint8)
        values = as_bytes.clone()
        as_bytes.fill_(255)

    def give_back():
        with _disable_current_modes(), torch.inference_mode(as_bytes.is_inference()):
            as_bytes.copy_(values)

    return give_back


def _checked(read):
    def checked(*args, **kwargs):
        if device.is_stalled and is_a_read_of_ours(sys._getframe(1)):
            raise WouldHang("This read waits for a collective that another rank never began.")
        return read(*args, **kwargs)

    return checked


def init_process_group(timeout):
    """Also change this process's reads of a tensor, for good."""
    dist.Backend.register_backend(BACKEND, _Group, devices=["cpu"])
    dist.init_process_group(BACKEND, timeout=timeout)
    device.store, add_up = dist.distributed_c10d._get_default_store(), SideChannel.sum

    def meet(*args, **kwargs):
        device.begin_meeting()
        return add_up(*args, **kwargs)

    SideChannel.sum = meet
    for name in READS:
        setattr(torch.Tensor, name, _checked(getattr(torch.Tensor, name)))
