"""Half buffers whose update is too small to survive rounding, such as a slow moving average."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from torch import Tensor, nn

from precision_plugin.auditing.recorder import Dependence
from precision_plugin.auditing.shadows import Shadows
from precision_plugin.base.model import ModelTree, parent_of
from precision_plugin.numerics.finite import is_plain
from precision_plugin.numerics.masters import HALF

_LARGEST = 2**20
_LARGEST_IN_ALL = 2**24


class _Before(NamedTuple):
    values: Tensor
    bit: int


class HalfBuffers:
    """Holds the values that a model's half buffers had before a pass."""

    def __init__(self, tree: ModelTree, dependence: Dependence) -> None:
        self._tree, self._dependence = tree, dependence
        self._before: dict[str, _Before] = {}
        room = _LARGEST_IN_ALL
        for name, buffer in tree.buffers().items():
            if is_plain(buffer) and buffer.dtype in HALF and buffer.numel() <= min(room, _LARGEST):
                self._before[name] = _Before(buffer.detach().clone(), dependence.mark(buffer))
                room -= buffer.numel()

    def changes(self, shadows: Shadows) -> Iterator[tuple[str, Tensor, Tensor]]:
        """Yield each updated buffer, how many elements should have moved, and how many did not.

        A table that is computed anew each time is no update, as it does not depend on its past.
        """
        buffers = self._tree.buffers() if self._before else {}
        for name, (before, bit) in self._before.items():
            now = buffers.get(name)
            if now is None or not is_plain(now) or now.shape != before.shape:
                continue
            if now.dtype in HALF and shadows.current(now) and self._dependence.of([now]) & bit:
                before = before.to(now.device)
                should_move = shadows.read(now) != before
                yield name, should_move.sum(), (should_move & (now == before)).sum()


def widen_buffers(tree: ModelTree, names: Iterable[str]) -> None:
    """Keep these buffers in fp32 from now on."""
    for owner, key, buffer in _slots(tree, names):
        owner._buffers[key] = buffer.float()


@contextmanager
def trying_wide_buffers(tree: ModelTree, names: list[str]) -> Iterator[None]:
    before = list(_slots(tree, names))
    widen_buffers(tree, names)
    try:
        yield
    finally:
        for owner, key, buffer in before:
            owner._buffers[key] = buffer


def _slots(tree: ModelTree, names: Iterable[str]) -> Iterator[tuple[nn.Module, str, Tensor]]:
    for name in names:
        owner, key = tree.modules[parent_of(name)], name.rpartition(".")[2]
        if (buffer := owner._buffers.get(key)) is not None:
            yield owner, key, buffer
