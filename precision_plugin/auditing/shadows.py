"""The fp32 shadows of real tensors, kept by storage and within a budget.

A shadow has the layout of the real storage, so a view of the real tensor is the same view of the
shadow. A tensor with no shadow stands for itself, so dropping a shadow is always safe.
"""

import weakref
from collections import OrderedDict
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from precision_plugin.auditing.measurement import ModuleCall
from precision_plugin.numerics.masters import HALF

FLOATS = (*HALF, torch.float32, torch.float64)

_HOST_BUDGET = 2**31
_LEFT_OUTSIDE_TORCH = 1 / 32
"""The share of a GPU that must be free when a collective starts."""
_FINGERPRINT = 32
_ALWAYS_WIDENED = 2**20
_SAME_WIDTH = {2: torch.int16, 4: torch.int32, 8: torch.int64}

Layout = tuple[tuple[int, ...], tuple[int, ...], int]


def default_budget(device: torch.device) -> int:
    """Return half of what is free on a CUDA device, and 2 GiB anywhere else."""
    if device.type != "cuda":
        return _HOST_BUDGET
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return (torch.cuda.mem_get_info(device)[0] + cached) // 2


def wide(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in HALF else dtype


def layout_of(tensor: Tensor) -> Layout:
    return tensor.shape, tensor.stride(), int(tensor.storage_offset())


@dataclass(slots=True)
class Shadow:
    """The fp32 values of one real storage."""

    values: Tensor
    dtype: torch.dtype
    """That of the real tensor."""
    layout: Layout
    """That of the tensor for which the storage was made."""
    maker: ModuleCall
    fingerprint: Tensor
    """A few of the real values, which tell whether something unseen has overwritten them."""
    cost: int
    finalizer: Any
    shared: bool = False
    """Whether `values` is also a weight or another shadow, and must be copied before a write."""
    reading: int | None = None
    """Where the recorder has put its error, once that is measured."""
    takers: set[ModuleCall] = field(default_factory=set)


class Shadows:
    """Maps real storages to shadows. Over budget, the least recently used are dropped."""

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.used = self.peak = 0
        self._by_storage: OrderedDict[int, Shadow] = OrderedDict()
        self._borrowers: dict[int, list[int]] = {}
        self._gpus: set[torch.device] = set()
        """Those on which shadows have been made since the last `clear`."""

    def find(self, tensor: Tensor) -> Shadow | None:
        storage = tensor.untyped_storage()
        shadow = self._by_storage.get(storage._cdata)
        if shadow is None or shadow.dtype != tensor.dtype:
            return None
        # FSDP frees a gathered weight by resizing its storage, and a shadow may be such a weight.
        resized = storage.nbytes() != shadow.values.numel() * tensor.element_size()
        if resized or shadow.values.untyped_storage().nbytes() < shadow.values.nbytes:
            self._drop(storage._cdata)
            return None
        if shadow.values.device != tensor.device:  # it was parked
            shadow.values = shadow.values.to(tensor.device)
            self._gpus.add(tensor.device)
        return shadow

    def current(self, tensor: Tensor) -> Shadow | None:
        """Like `find`, but notice a write that bypassed the dispatcher, as Triton's do."""
        if (shadow := self.find(tensor)) is None:
            return None
        key = tensor.untyped_storage()._cdata
        self._by_storage.move_to_end(key)
        if not tensor.is_cpu:
            restart_if_overwritten(shadow, tensor)
        elif not torch.equal(_fingerprint(tensor), shadow.fingerprint):
            self._drop(key)
            return None
        return shadow

    def read(self, tensor: Tensor) -> Tensor:
        """Return `tensor` as fp32 would have it. The result must not be written to."""
        if (shadow := self.find(tensor)) is None:
            return tensor.float() if tensor.dtype in HALF else tensor
        return shadow.values.as_strided(*layout_of(tensor))

    def keep(self, tensor: Tensor, exact: Tensor, maker: ModuleCall) -> None:
        """Make `exact`, which nothing else may hold, the shadow of an op's new output."""
        size = _storage_size(tensor)
        if exact.shape != tensor.shape or not tensor.numel():
            return
        same = exact.dtype == wide(tensor.dtype) and layout_of(exact) == layout_of(tensor)
        if same and _storage_size(exact) == size:
            values = exact.as_strided((size,), (1,))
        else:
            # The storage may be larger than the tensor, as that of a mean loss is.
            values = tensor.as_strided((size,), (1,), 0).to(wide(tensor.dtype), copy=True)
            values.as_strided(*layout_of(tensor)).copy_(exact)
        self._add(tensor, values, maker, values.nbytes)

    def share(self, cast: Tensor, source: Tensor, maker: ModuleCall) -> bool:
        """Let a cast use its source's shadow, or the weight that it was made from, uncopied."""
        size, shadow = source.numel(), self.find(source)
        alike = wide(cast.dtype) == wide(source.dtype) and cast.device == source.device
        if not (alike and cast.stride() == source.stride() and 0 < size == _storage_size(cast)):
            return False
        if shadow is not None and shadow.values.numel() == size:
            shadow.shared = True
            self._add(cast, shadow.values, maker, shadow.cost).shared = True
            for borrowers in self._borrowers.values() if not shadow.cost else ():
                if source.untyped_storage()._cdata in borrowers:
                    borrowers.append(cast.untyped_storage()._cdata)
            return True
        is_weight = isinstance(source, torch.nn.Parameter) and source.dtype == torch.float32
        if shadow is None and is_weight and _storage_size(source) == size:
            self._add(cast, source.as_strided((size,), (1,)), maker, 0).shared = True
            borrowers = self._borrowers.setdefault(source.untyped_storage()._cdata, [])
            borrowers.append(cast.untyped_storage()._cdata)
            return True
        return False

    def writable(self, tensor: Tensor, maker: ModuleCall, from_shadows: bool) -> Tensor | None:
        """Return the shadow that an in-place op should write. Call `written` after the real op.

        A large storage may be a flat buffer of DDP, FSDP or ZeRO. It is widened only if much of it
        is written, and `from_shadows`: with values that have a shadow.
        """
        self._recall_loans(tensor)
        shadow, size = self.find(tensor), _storage_size(tensor)
        if shadow is None or shadow.shared:
            wanted = size <= _ALWAYS_WIDENED or (from_shadows and size <= 4 * tensor.numel())
            if size == 0 or not (self.has_room(size) and (shadow or wanted)):
                return None
            before = shadow.values if shadow else tensor.as_strided((size,), (1,), 0)
            values = before.to(wide(tensor.dtype), copy=True)
            layout = shadow.layout if shadow else layout_of(tensor)
            shadow = self._add(tensor, values, maker, values.nbytes)
            shadow.layout = layout
        return shadow.values.as_strided(*layout_of(tensor))

    def written(self, tensor: Tensor, maker: ModuleCall) -> None:
        if (shadow := self.find(tensor)) is not None:
            shadow.maker, shadow.reading, shadow.takers = maker, None, set()
            shadow.fingerprint = _fingerprint(tensor).clone()

    def forget(self, tensor: Tensor) -> None:
        self._recall_loans(tensor)
        self._drop(tensor.untyped_storage()._cdata)

    def has_room(self, elements: int) -> bool:
        """Whether one op may work on this many fp32 values, which is half of the budget."""
        return 4 * elements <= self.budget // 2

    def clear(self) -> None:
        """Free everything. cuBLAS and NCCL cannot use memory that is left in torch's cache."""
        self._by_storage.clear()
        self._borrowers.clear()
        self.used = 0
        if self._gpus:
            self._gpus.clear()
            torch.cuda.empty_cache()

    def park(self) -> None:
        """Wait on the host, since code that is not watched cannot make us give way.

        What does not fit there stays only on a device that is at least half empty.
        """
        room, is_tight = _HOST_BUDGET, any(_free_share(gpu) < 0.5 for gpu in self._gpus)
        for key, shadow in reversed(list(self._by_storage.items())):
            if not (shadow.cost and shadow.values.is_cuda):
                continue
            if shadow.cost <= room:
                shadow.values, room = shadow.values.cpu(), room - shadow.cost
            elif is_tight:
                self._drop(key)

    def leave_room_outside_torch(self) -> None:
        """Call before a collective. NCCL allocates on first use, and cannot be tried again."""
        if any(map(_is_nearly_full, self._gpus)):
            torch.cuda.empty_cache()
        if any(map(_is_nearly_full, self._gpus)):
            self.shrink()

    def shrink(self) -> bool:
        """Free everything, and hold half as much from now on. Returns whether anything was held."""
        held, self.budget = bool(self._by_storage), min(self.budget, self.used) // 2
        self.clear()
        return held

    def _add(self, tensor: Tensor, values: Tensor, maker: ModuleCall, cost: int) -> Shadow:
        storage = tensor.untyped_storage()
        self._drop(key := storage._cdata)
        if values.is_cuda:
            self._gpus.add(values.device)
        while self._by_storage and self.used + cost > self.budget:
            self._drop(next(iter(self._by_storage)))
        finalizer = weakref.ref(storage, partial(self._drop, key))
        fingerprint = _fingerprint(tensor).clone()
        shadow = Shadow(
            values, tensor.dtype, layout_of(tensor), maker, fingerprint, cost, finalizer
        )
        if cost <= self.budget:
            self._by_storage[key] = shadow
            self.used += cost
            self.peak = max(self.peak, self.used)
        return shadow

    def _drop(self, key: int, _storage: object = None) -> None:
        if (shadow := self._by_storage.pop(key, None)) is not None:
            self.used -= shadow.cost

    def _recall_loans(self, weight: Tensor) -> None:
        """A weight that is about to change can no longer be the shadow of its casts."""
        for key in self._borrowers.pop(weight.untyped_storage()._cdata, ()):
            if key in self._by_storage and not self._by_storage[key].cost:
                self._drop(key)


def restart_if_overwritten(shadow: Shadow, tensor: Tensor) -> None:
    """Take the real values if the fingerprint has changed, without waiting for the device."""
    if not shadow.cost:
        return  # the cast of a weight, which a copy would double
    now = _fingerprint(tensor).clone()
    real = tensor.as_strided(shadow.values.shape, (1,), 0)
    shadow.values = torch.where((now != shadow.fingerprint).any(), real, shadow.values)
    shadow.fingerprint, shadow.shared = now, False


def _is_nearly_full(gpu: torch.device) -> bool:
    return _free_share(gpu) < _LEFT_OUTSIDE_TORCH


def _free_share(gpu: torch.device) -> float:
    free, total = torch.cuda.mem_get_info(gpu)
    return free / total


def _storage_size(tensor: Tensor) -> int:
    return tensor.untyped_storage().nbytes() // tensor.element_size()


def _fingerprint(tensor: Tensor) -> Tensor:
    """View a few values spread over the storage as integers, so that NaN equals NaN."""
    size = _storage_size(tensor)
    step = size // _FINGERPRINT | 1
    spread = tensor.as_strided(((size + step - 1) // step,), (step,), 0)
    return spread.view(_SAME_WIDTH[tensor.element_size()])
