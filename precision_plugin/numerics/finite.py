"""Check tensors for NaN and infinity, and for change."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor
from torch._utils import _flatten_dense_tensors

from precision_plugin.base.meshes import own_values

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_WIDE_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_SMALL = 2**12
"""A tensor of up to this many elements is quicker to copy than to launch an op for."""
_JOINED_AT_ONCE = 2**16


def is_finite(tensor: Tensor) -> bool:
    """Check this rank's piece of one tensor, at the cost of a host read."""
    tensor = own_values(tensor)
    if tensor.is_sparse:
        tensor = tensor.coalesce().values()
    if tensor.is_complex():
        return bool(tensor.isfinite().all())
    return not can_overflow(tensor) or all(map(math.isfinite, extremes(tensor).tolist()))


def non_finite(named: Mapping[str, Tensor]) -> list[str]:
    """Return the names of the tensors that are not finite.

    If all are, that takes one host read for each device. If not, it may take a second.
    """
    dense = {name: tensor for name, tensor in named.items() if can_overflow(tensor)}
    found = {n for n in named.keys() - dense.keys() if not is_finite(named[n])}
    if not all(map(math.isfinite, _all_extremes(dense.values()))):
        for device in {tensor.device for tensor in dense.values()}:
            names = [name for name, tensor in dense.items() if tensor.device == device]
            finite = torch.stack([extremes(dense[n]) for n in names]).isfinite().all(1).tolist()
            found |= {name for name, ok in zip(names, finite, strict=True) if not ok}
    return [name for name in named if name in found] if found else []


def largest(tensors: Iterable[Tensor]) -> float:
    """Return the greatest magnitude in any of them, with one host read for each device."""
    ends = _all_extremes(tensors)
    return math.nan if any(map(math.isnan, ends)) else max(map(abs, ends), default=0.0)


@torch.no_grad()
def _all_extremes(tensors: Iterable[Tensor]) -> list[float]:
    """Return some values, among them the least and the greatest of all, and NaN if there is one."""
    ends: dict[torch.device, list[Tensor]] = {}
    for tensor in _joined(tensors):
        ends.setdefault(tensor.device, []).extend(tensor.aminmax())
    return [value for each in ends.values() for value in torch.stack(each).tolist()]


def _joined(tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    """Yield the same values in fewer tensors. Most of a model's are small: biases, norms, steps."""
    small: dict[tuple[torch.device, torch.dtype], list[Tensor]] = defaultdict(list)
    elements = 0
    for tensor in tensors:
        if type(tensor) not in _PLAIN_TYPES or (count := tensor.numel()) > _SMALL:
            yield tensor.detach()
            continue
        small[tensor.device, tensor.dtype].append(tensor)
        elements += count
        if elements >= _JOINED_AT_ONCE:
            yield from map(_flatten_dense_tensors, small.values())
            small.clear()
            elements = 0
    yield from map(_flatten_dense_tensors, small.values())


def peak(tensors: Iterable[Tensor], masking: bool) -> Tensor:
    """Return the largest magnitude, which is finite only if all is. `masking` lets -inf pass."""
    floats = list(filter(can_overflow, tensors))
    if not floats:
        return torch.zeros(())
    if len(floats) == 1 and not (floats[0].ndim or masking):
        return floats[0].detach().abs()
    spans = list(map(extremes, floats))
    ends = torch.stack([span.to(spans[0].device) for span in spans])
    return (ends[:, 1].clamp(min=0) if masking else ends.abs()).max()


def can_overflow(tensor: Tensor) -> bool:
    """Whether this is a plain tensor of 16-bit or wider floats, with something in it."""
    return (
        tensor.dtype in _WIDE_FLOATS
        and tensor.layout == torch.strided
        and not (tensor.is_meta or tensor.is_nested or torch.nn.parameter.is_lazy(tensor))
        and tensor.numel() > 0
    )


def is_plain(tensor: Tensor) -> bool:
    """Whether this is a dense tensor with ordinary memory behind it."""
    return (
        type(tensor) in _PLAIN_TYPES
        and tensor.layout == torch.strided
        and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized)
    )


def has_memory(tensor: Tensor) -> bool:
    """Whether a plain tensor can still be read.

    The next run of a CUDA graph takes back the memory of its outputs, and code that offloads
    shrinks a storage to nothing. Either leaves the tensor wherever it was kept.
    """
    try:
        return bool(tensor.data_ptr() and tensor.untyped_storage().nbytes()) or not tensor.numel()
    except RuntimeError:
        return False


def checksum(tensor: Tensor) -> int:
    """Sum the bits of a float tensor as integers, which is exact on every device."""
    words = torch.int32 if tensor.element_size() >= 4 else torch.int16
    flat = (
        tensor.detach()
        .contiguous()
        .view(-1)
        .view(words if tensor.element_size() > 1 else torch.int8)
    )
    return int(sum(chunk.sum() for chunk in flat.split(2**24)))


def extremes(tensor: Tensor) -> Tensor:
    """Return the least and greatest value. Any NaN shows in them, and no mask is allocated."""
    return torch.stack(tensor.detach().aminmax())
