"""The gloo groups in which the ranks talk on the host, beside the model's own.

[Note: the grid]
gloo's all-reduce and all-gather go round a ring, one rank after another, however small the tensor.
So the ranks are laid out as a grid, with at most eight along an axis where their number allows.
Along each axis in turn, a rank sends what it has to all the others at once. That is one hop for
each axis. The first is of neighbouring ranks, which launchers put on one node.

These counts are on paper. At most six processes on one machine have been run, and none was timed.

    ranks   grid            hops in a row   messages from each rank   hops of gloo's all-reduce
    8       8               1               7                         14
    64      8 x 8           2               14                        126
    1,024   8 x 8 x 8 x 2   4               22                        2,046

One group spans all the ranks, for broadcasts, and gloo connects every pair of them at the start.
"""

import atexit
import functools
import pickle
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

T = TypeVar("T")

_LONGEST_AXIS = 8
_STRETCH = timedelta(seconds=0.25)


class SideChannel:
    """All the ranks must make it together, and call its methods in the same order."""

    def __init__(self, world: Any) -> None:
        options = getattr(world._get_backend(world._device_types[0]), "options", None)
        timeout = getattr(options, "_timeout", None) or dist.default_pg_timeout
        self.group: Any = dist.new_group(backend="gloo", timeout=timeout)
        """That of all the ranks. Its broadcast is a tree, and so needs no grid."""
        self._axes = [self._group_of(line, timeout) for line in lines(world.rank(), world.size())]
        backends = {each.partition(":")[2] for each in dist.get_backend_config(world).split(",")}
        self.model_only_queues = backends != {"gloo"}
        """Whether the model's collectives return before their partners have come, as NCCL's do."""

    def sum(
        self,
        values: Tensor,
        timeout: timedelta | None = None,
        meanwhile: Callable[[], object] = bool,
    ) -> Tensor:
        """Add in the order of the ranks, so that all get the same bits on any mix of CPUs."""
        for axis in self._axes:
            values = functools.reduce(torch.add, _exchange(axis, values, timeout, meanwhile))
        return values

    def gather(self, value: T) -> list[T]:
        values = [value]
        for axis in self._axes:
            own = torch.frombuffer(bytearray(pickle.dumps(values)), dtype=torch.uint8)
            longest = int(_exchange(axis, torch.tensor([len(own)], device="cpu")).max())
            rows = _exchange(axis, F.pad(own, (0, longest - len(own))))
            values = [each for row in rows.numpy() for each in pickle.loads(row.tobytes())]
        return values

    def _group_of(self, line: range, timeout: timedelta) -> Any:
        """Not `new_group`: there the ranks outside a group would wait for NCCL to split."""
        if len(line) == self.group.size():
            return self.group
        whole = self.group.get_group_store()
        store = dist.PrefixStore(f"{line}/", whole)  # type: ignore[attr-defined]
        return dist.ProcessGroupGloo(store, line.index(self.group.rank()), len(line), timeout)


@functools.lru_cache(maxsize=1)
def side_channel_of(world: Any) -> SideChannel:
    # gloo's threads need the GIL to free the last tensors, and abort if Python is shutting down.
    atexit.register(time.sleep, 0.1)
    try:
        return SideChannel(world)
    except RuntimeError as error:
        error.add_note(
            "precision-plugin needs a gloo group beside yours. gloo finds its address from the "
            "host name: set GLOO_SOCKET_IFNAME to an interface that all the nodes can reach."
        )
        raise


def lines(rank: int, size: int) -> Iterator[range]:
    """Yield, for each axis of the grid, the ranks that are in line with this one."""
    stride = 1
    while (rest := size // stride) > 1:
        divisors = [each for each in range(2, rest + 1) if rest % each == 0]
        length = max((each for each in divisors if each <= _LONGEST_AXIS), default=divisors[0])
        first = rank - (rank // stride % length) * stride
        yield range(first, first + length * stride, stride)
        stride *= length


def _exchange(
    group: Any,
    own: Tensor,
    timeout: timedelta | None = None,
    meanwhile: Callable[[], object] = bool,
) -> Tensor:
    """Return every member's vector, as rows. gloo's all-to-all sends to each of them directly."""
    copies = own.repeat(group.size(), 1)
    rows, options = torch.empty_like(copies), dist.distributed_c10d.AllToAllOptions()
    options.timeout = timeout or options.timeout
    _wait_for(group.alltoall_base(rows, copies, [], [], options), meanwhile)
    return rows


def _wait_for(work: Any, meanwhile: Callable[[], object]) -> None:
    """Wait in short stretches, since Python runs no signal handler during one."""
    while not work.is_completed():
        with suppress(RuntimeError):  # the stretch has ended, or the last wait will raise this too
            work.wait(_STRETCH)
            return
        meanwhile()
    work.wait()
