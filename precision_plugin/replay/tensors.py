"""Save a tensor that a step may write, and find out whether it did."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from precision_plugin.base import nested
from precision_plugin.numerics.finite import has_memory, is_plain
from precision_plugin.replay.dispatch import run_as_asked
from precision_plugin.replay.undo import overwrite

_INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class SavedTensor:
    """Undoes `tensor.data = ...`, and also an edit in place if a copy has been kept."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.data = tensor, tensor.data
        self.copy: Tensor | None = None
        self.edited = False
        """Whether it is known to have been edited in place."""
        self.is_lost = False
        """Whether it could not be read. The step has let go of it, which is not an edit."""

    def keep_copy(self, device: torch.device | str | None = None) -> None:
        if self.copy is None and has_memory(self.data):
            self.copy = self.data.to(device, copy=True)

    @property
    def repointed(self) -> bool:
        now, then = self.tensor, self.data
        if not (has_memory(now) and has_memory(then)):
            return has_memory(then)
        return (now.data_ptr(), now.shape) != (then.data_ptr(), then.shape)

    def restore(self) -> None:
        # A tensor that has been moved or cast since is the work of a framework.
        alike = (self.tensor.device, self.tensor.dtype) == (self.data.device, self.data.dtype)
        if alike and self.repointed:
            self.tensor.data = self.data
        if self.copy is not None and has_memory(self.data):
            overwrite(self.data, self.copy)


def can_be_saved(tensor: Tensor) -> bool:
    """An activation is replaced by the next step, and an edit of it is in its graph for good."""
    is_dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
    return is_dense and tensor.grad_fn is None and not tensor.is_meta and has_memory(tensor)


class EditDetector:
    """Finds edits by checksum, since neither `.data` nor BatchNorm bumps a version counter."""

    def __init__(self, saved: Iterable[SavedTensor]) -> None:
        self._by_device: dict[torch.device, list[SavedTensor]] = {}
        for each in saved:
            self._by_device.setdefault(each.data.device, []).append(each)
        self._before = [(_checksums(group), _versions(group)) for group in self._by_device.values()]

    def mark_edited(self) -> None:
        """This makes one host read for each device."""
        for group, (sums, versions) in zip(self._by_device.values(), self._before, strict=True):
            differs = (_checksums(group) != sums).tolist()
            for each, changed, then, now in zip(
                group, differs, versions, _versions(group), strict=True
            ):
                each.edited |= (changed or then != now) and not each.is_lost


def _checksums(group: Sequence[SavedTensor]) -> Tensor:
    sums = []
    for each in group:
        total = _checksum(each.data)
        each.is_lost |= total is None
        sums.append(each.data.new_zeros((), dtype=torch.int64) if total is None else total)
    return torch.stack(sums)


def _checksum(tensor: Tensor) -> Tensor | None:
    """Sum the bits as integers of the same width, which wrap around and need no copy."""
    if not has_memory(tensor):
        return None
    try:
        values = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
        words = _INTEGER_OF_SIZE[values.element_size()]
        return values.resolve_neg().view(words).sum(dtype=words).long()
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:  # stock never reads it, so this must not end the run
        return None


def _versions(group: Sequence[SavedTensor]) -> list[int]:
    return [0 if each.tensor.is_inference() else each.tensor._version for each in group]


class CopyOnWrite(TorchDispatchMode):
    """Copies a tensor to the host just before an op first edits it."""

    supports_higher_order_operators = True

    def __init__(self, saved: Iterable[SavedTensor]) -> None:
        super().__init__()
        self._by_storage: dict[int, list[SavedTensor]] = {}
        for each in filter(lambda each: has_memory(each.data), saved):
            self._by_storage.setdefault(each.data.untyped_storage()._cdata, []).append(each)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for tensor in filter(is_plain, written_by(func, args, kwargs)):
            for each in self._by_storage.pop(tensor.untyped_storage()._cdata, ()):
                each.keep_copy("cpu")
                each.edited = True
        return run_as_asked(func, args, kwargs)


def written_by(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """Return the arguments that an op's schema says it edits."""
    if (schema := getattr(func, "_schema", None)) is None or not schema.is_mutable:
        return []
    given = dict(zip((each.name for each in schema.arguments), args, strict=False)) | kwargs
    return list(
        nested.tensors([given.get(each.name) for each in schema.arguments if each.is_write])
    )
