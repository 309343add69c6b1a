"""Copy a model's small buffers in every step, in a few ops however many there are.

They must be copied and not just watched: BatchNorm's kernel does not bump the version counter.
"""

from collections.abc import Collection, Sequence
from functools import partial
from itertools import chain
from operator import attrgetter, is_

import torch
from torch import Tensor, nn

from precision_plugin.base.torch_internals import without_autocast
from precision_plugin.numerics.finite import is_plain
from precision_plugin.replay.undo import Undo, nothing, overwrite

LARGEST_SAVED = 2**20
"""A larger buffer is most likely a constant table. It is saved only once seen to be written."""

_buffers_of = attrgetter("_buffers")


class SmallBuffers:
    """Those of some modules. It sorts them once, and again only if one is replaced or resized."""

    def __init__(self, modules: Collection[nn.Module]) -> None:
        self._modules = list(modules)
        self._layout = _Layout([], [])

    def capture(self) -> Undo:
        """Capture them, whether a forward edits them or replaces them."""
        buffers = list(chain.from_iterable(map(dict.values, map(_buffers_of, self._modules))))
        if not buffers:
            return nothing
        copies = self._layout.copy() if self._layout.is_of(buffers) else None
        if copies is None:
            self._layout = _Layout(self._modules, buffers)
            copies = self._layout.copy_as_listed()
        return partial(self._layout.restore, copies)


class _Layout:
    """Where the buffers are, and which of them can be copied into one flat tensor."""

    def __init__(self, modules: Sequence[nn.Module], buffers: list[Tensor | None]) -> None:
        self._buffers = buffers
        self._slots = [(module, dict(module._buffers)) for module in filter(_buffers_of, modules)]
        self._has_lazy = any(map(_is_lazy, buffers))
        self._lazy_norms = [
            module for module, own in self._slots if _is_lazy(own.get("running_mean"))
        ]
        self._small = [each for each in buffers if each is not None and is_always_saved(each)]
        self._sizes = list(map(Tensor.numel, self._small))
        groups: dict[object, list[Tensor]] = {}
        for each in self._small:
            kind = (each.device, each.dtype, min(each.ndim, 2)) if is_plain(each) else id(each)
            groups.setdefault(kind, []).append(each)
        self._groups = [(group, [each.shape for each in group]) for group in groups.values()]

    def is_of(self, buffers: list[Tensor | None]) -> bool:
        same = len(buffers) == len(self._buffers) and all(map(is_, buffers, self._buffers))
        return same and not self._has_lazy

    def copy(self) -> list[Tensor] | None:
        """Return None if a buffer has been resized or moved in place since they were listed."""
        if list(map(Tensor.numel, self._small)) != self._sizes:
            return None
        try:
            return self.copy_as_listed()
        except RuntimeError:
            return None

    def copy_as_listed(self) -> list[Tensor]:
        with without_autocast():
            return [_flat_copy(group).detach() for group, _ in self._groups]

    def restore(self, copies: list[Tensor]) -> None:
        for module, buffers in self._slots:
            module._buffers.update(buffers)
        for norm in self._lazy_norms:  # it had no statistics to copy
            if not _is_lazy(norm.running_mean):
                norm.reset_running_stats()  # type: ignore[operator]
        for (group, shapes), copy in zip(self._groups, copies, strict=True):
            if len(group) == 1:
                overwrite(group[0], copy)
                continue
            pieces = copy.split([shape.numel() for shape in shapes])
            for buffer, shape, piece in zip(group, shapes, pieces, strict=True):
                overwrite(buffer, piece.view(shape))


def _is_lazy(buffer: object) -> bool:
    return isinstance(buffer, nn.UninitializedBuffer)


def _flat_copy(group: list[Tensor]) -> Tensor:
    if len(group) == 1:
        return group[0].clone()
    if group[0].ndim == 0:
        return torch.stack(group)
    return torch.cat(group if group[0].ndim == 1 else [each.flatten() for each in group])


def is_always_saved(buffer: Tensor) -> bool:
    if nn.parameter.is_lazy(buffer) or buffer.layout != torch.strided or buffer.is_quantized:
        return False
    return buffer.numel() <= LARGEST_SAVED and not buffer.is_meta
