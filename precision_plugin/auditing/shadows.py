"""The fp32 shadows of real tensors, kept by storage and within a budget.

A shadow has the layout of the real storage, so a view of the real tensor is the same view of the
shadow. A tensor with no shadow stands for itself, so dropping a shadow is always safe.
"""

import ctypes
import weakref
from collections import OrderedDict
from dataclasses import dataclass

import torch
from torch import Tensor, UntypedStorage

from precision_plugin.auditing.measurement import ModuleCall
from precision_plugin.numerics.device_memory import free_bytes
from precision_plugin.numerics.masters import HALF

FLOATS = (*HALF, torch.float32, torch.float64)

_HOST_BUDGET = 2**31
_LEFT_OUTSIDE_TORCH = 1 / 32
"""The share of a GPU that must be free when a collective starts."""
_FINGERPRINT = 32
_HASHED_WHOLE = 4096
"""Up to this many bytes of host memory take less time to hash than one op takes to dispatch."""
_HostBytes = ctypes.c_char * _HASHED_WHOLE
_ALWAYS_WIDENED = 2**20
_SAME_WIDTH = {2: torch.int16, 4: torch.int32, 8: torch.int64}

Layout = tuple[tuple[int, ...], tuple[int, ...], int]


def default_budget(device: torch.device) -> int:
    """Return half of what is free on a CUDA device, and 2 GiB anywhere else."""
    return free_bytes(device) // 2 if device.type == "cuda" else _HOST_BUDGET


def wide(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in HALF else dtype


def layout_of(tensor: Tensor) -> Layout:
    return tensor.shape, tensor.stride(), tensor.storage_offset()  # type: ignore[return-value]


class _Finalizer(weakref.ref[UntypedStorage]):
    """Calls back when a real storage is freed. It is one object, where a `partial` adds four."""

    __slots__ = ("key",)
    key: int


@dataclass(slots=True)
class Shadow:
    """The fp32 values of one real storage."""

    values: Tensor
    """Laid out as `layout`, in a storage with as many elements as the real one."""
    layout: Layout
    """That of the tensor for which the storage was made. Most ops are given that very tensor."""
    dtype: torch.dtype
    """That of the real tensor."""
    real_bytes: int
    """The size of the real storage."""
    maker: ModuleCall
    fingerprint: Tensor | int
    """Tells whether something unseen has overwritten the real values."""
    cost: int
    """In bytes. It is zero if `values` is on loan from a weight."""
    finalizer: _Finalizer
    shared: bool = False
    """Whether `values` is also a weight or another shadow, and must be copied before a write."""
    parked: bool = False
    """Whether `values` has been moved to the host."""
    reading: int | None = None
    """Where the recorder has put its error, once that is measured."""
    takers: tuple[ModuleCall, ...] = ()

    @property
    def size(self) -> int:
        """How many elements the storage has."""
        return self.real_bytes // self.dtype.itemsize

    def view_like(self, tensor: Tensor) -> Tensor:
        """Return the shadow of one view of the real storage."""
        layout = layout_of(tensor)
        return self.values if layout == self.layout else self.values.as_strided(*layout)

    def flat(self) -> Tensor:
        return self.values.as_strided((self.size,), (1,), 0)

    def replace_flat(self, flat: Tensor) -> None:
        self.values = flat.as_strided(*self.layout)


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
        shadow = self._by_storage.get((storage := tensor.untyped_storage())._cdata)
        return shadow if shadow and self._is_usable(shadow, tensor, storage) else None

    def current(self, tensor: Tensor) -> Shadow | None:
        """Like `find`, but notice a write that bypassed the dispatcher, as Triton's do."""
        storage = tensor.untyped_storage()
        shadow = self._by_storage.get(key := storage._cdata)
        if shadow is None or not self._is_usable(shadow, tensor, storage):
            return None
        self._by_storage.move_to_end(key)
        if isinstance(shadow.fingerprint, int):
            is_intact = _hash_of(storage, shadow.real_bytes) == shadow.fingerprint
        elif tensor.is_cpu:
            is_intact = torch.equal(_spread(tensor), shadow.fingerprint)
        else:
            restart_if_overwritten(shadow, tensor)
            return shadow
        if not is_intact:
            self._drop(key)
            return None
        return shadow

    def read(self, tensor: Tensor) -> Tensor:
        """Return `tensor` as fp32 would have it. The result must not be written to."""
        if (shadow := self.find(tensor)) is None:
            return tensor.float() if tensor.dtype in HALF else tensor
        return shadow.view_like(tensor)

    def keep(self, tensor: Tensor, exact: Tensor, maker: ModuleCall) -> None:
        """Make `exact`, which nothing else may hold, the shadow of an op's new output."""
        layout, dtype = layout_of(tensor), wide(tensor.dtype)
        if 0 in layout[0]:
            return
        size = _storage_size(tensor)
        if layout_of(exact) != layout or exact.dtype is not dtype or _storage_size(exact) != size:
            if exact.shape != tensor.shape:
                return
            # The storage may be larger than the tensor, as that of a mean loss is.
            flat = tensor.as_strided((size,), (1,), 0).to(dtype, copy=True)
            exact = flat.as_strided(*layout).copy_(exact)
        self._add(tensor, exact, layout, maker, size * dtype.itemsize)

    def share(self, cast: Tensor, source: Tensor, shadow: Shadow | None, maker: ModuleCall) -> bool:
        """Let a cast use its source's `shadow`, or the weight that it was made from, uncopied."""
        size, layout = source.numel(), layout_of(cast)
        alike = wide(cast.dtype) is wide(source.dtype) and cast.device == source.device
        if not (alike and layout[1] == source.stride()):
            return False
        if not 0 < size == _storage_size(cast) == _storage_size(source):
            return False
        if shadow is not None:
            shadow.shared = True
            self._add(cast, shadow.view_like(cast), layout, maker, shadow.cost).shared = True
            for borrowers in self._borrowers.values() if not shadow.cost else ():
                if source.untyped_storage()._cdata in borrowers:
                    borrowers.append(cast.untyped_storage()._cdata)
            return True
        if type(source) is torch.nn.Parameter and source.dtype is torch.float32:
            self._add(cast, source.as_strided(*layout), layout, maker, 0).shared = True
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
            before = shadow.flat() if shadow else tensor.as_strided((size,), (1,), 0)
            flat = before.to(wide(tensor.dtype), copy=True)
            layout = shadow.layout if shadow else layout_of(tensor)
            shadow = self._add(tensor, flat.as_strided(*layout), layout, maker, flat.nbytes)
        return shadow.view_like(tensor)

    def written(self, tensor: Tensor, maker: ModuleCall) -> None:
        if (shadow := self.find(tensor)) is not None:
            shadow.maker, shadow.reading, shadow.takers = maker, None, ()
            shadow.fingerprint = _fingerprint(tensor, tensor.untyped_storage(), shadow.real_bytes)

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

        If they do not all fit there, a device that is at least half empty keeps them all: moving
        a part would free little of it, and the host waits for each copy, there and back.
        """
        room = _HOST_BUDGET
        if self.used > room and all(map(_is_half_empty, self._gpus)):
            return
        for key, shadow in reversed(list(self._by_storage.items())):
            if not (shadow.cost and shadow.values.is_cuda):
                continue
            if shadow.cost <= room:
                shadow.replace_flat(shadow.flat().cpu())
                shadow.parked, room = True, room - shadow.cost
            else:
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

    def _is_usable(self, shadow: Shadow, tensor: Tensor, storage: UntypedStorage) -> bool:
        """Drop a shadow that is out of date, and bring back one that is parked."""
        if shadow.dtype is not tensor.dtype:
            return False
        # FSDP frees a gathered weight by resizing its storage, and a shadow may be such a weight.
        if storage.nbytes() != shadow.real_bytes or (not shadow.cost and _is_freed(shadow.values)):
            self._drop(storage._cdata)
            return False
        if shadow.parked:
            shadow.replace_flat(shadow.flat().to(tensor.device))
            shadow.parked = False
            self._gpus.add(tensor.device)
        return True

    def _add(
        self, tensor: Tensor, values: Tensor, layout: Layout, maker: ModuleCall, cost: int
    ) -> Shadow:
        storage = tensor.untyped_storage()
        if (key := storage._cdata) in self._by_storage:
            self._drop(key)
        if values.is_cuda:
            self._gpus.add(values.device)
        while self.used + cost > self.budget and self._by_storage:
            self._drop(next(iter(self._by_storage)))
        finalizer = _Finalizer(storage, self._on_freed)
        finalizer.key = key
        nbytes = storage.nbytes()
        fingerprint = _fingerprint(tensor, storage, nbytes)
        shadow = Shadow(values, layout, tensor.dtype, nbytes, maker, fingerprint, cost, finalizer)
        if cost <= self.budget:
            self._by_storage[key] = shadow
            self.used += cost
            if self.used > self.peak:
                self.peak = self.used
        return shadow

    def _on_freed(self, finalizer: _Finalizer) -> None:
        self._drop(finalizer.key)

    def _drop(self, key: int) -> None:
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
    now = _spread(tensor).clone()
    real = tensor.as_strided((shadow.size,), (1,), 0)
    shadow.replace_flat(torch.where((now != shadow.fingerprint).any(), real, shadow.flat()))
    shadow.fingerprint, shadow.shared = now, False


def _is_nearly_full(gpu: torch.device) -> bool:
    """For those who allocate outside torch, and so cannot use its cache."""
    free, total = torch.cuda.mem_get_info(gpu)
    return free < _LEFT_OUTSIDE_TORCH * total


def _is_half_empty(gpu: torch.device) -> bool:
    return 2 * free_bytes(gpu) >= torch.cuda.mem_get_info(gpu)[1]


def _storage_size(tensor: Tensor) -> int:
    return tensor.untyped_storage().nbytes() // tensor.itemsize


def _is_freed(weight: Tensor) -> bool:
    return weight.untyped_storage().nbytes() < weight.nbytes


def _fingerprint(tensor: Tensor, storage: UntypedStorage, nbytes: int) -> Tensor | int:
    """Return the hash of a small storage on the host, and a few of the values of any other."""
    if nbytes <= _HASHED_WHOLE and tensor.is_cpu:
        return _hash_of(storage, nbytes)
    return _spread(tensor).clone()


def _hash_of(storage: UntypedStorage, nbytes: int) -> int:
    """`nbytes` must be the storage's size now. Only that many are read."""
    address = storage.data_ptr()  # it is null for the zero tensors that autograd makes
    return hash(_HostBytes.from_address(address)[:nbytes]) if address else 0


def _spread(tensor: Tensor) -> Tensor:
    """View a few values spread over the storage as integers, so that NaN equals NaN."""
    size = _storage_size(tensor)
    step = size // _FINGERPRINT | 1
    spread = tensor.as_strided(((size + step - 1) // step,), (step,), 0)
    return spread.view(_SAME_WIDTH[tensor.element_size()])
