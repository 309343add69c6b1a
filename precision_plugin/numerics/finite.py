"""Check tensors for NaN and infinity, and for change."""

import math
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor


def is_finite(tensor: Tensor) -> bool:
    """Check one tensor, at the cost of a host read."""
    if tensor.is_sparse:
        tensor = tensor.coalesce().values()
    if tensor.is_complex():
        return bool(tensor.isfinite().all())
    return not can_overflow(tensor) or all(map(math.isfinite, extremes(tensor).tolist()))


def non_finite(named: Mapping[str, Tensor]) -> list[str]:
    """Return the names of the tensors that are not finite, with one host read for each device."""
    found = set()
    dense = {name: tensor for name, tensor in named.items() if can_overflow(tensor)}
    for device in {tensor.device for tensor in dense.values()}:
        names = [name for name, tensor in dense.items() if tensor.device == device]
        finite = torch.stack([extremes(dense[name]) for name in names]).isfinite().all(1).tolist()
        found |= {name for name, ok in zip(names, finite, strict=True) if not ok}
    return [n for n, t in named.items() if n in found or (n not in dense and not is_finite(t))]


def largest(tensors: Iterable[Tensor]) -> float:
    """Return the greatest magnitude in any of them, with one host read for each device."""
    spans: dict[torch.device, list[Tensor]] = {}
    for tensor in tensors:
        spans.setdefault(tensor.device, []).append(extremes(tensor))
    return max((float(torch.stack(each).abs().max()) for each in spans.values()), default=0.0)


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
        tensor.is_floating_point()
        and tensor.dtype.itemsize > 1
        and tensor.layout == torch.strided
        and not (tensor.is_meta or tensor.is_nested or torch.nn.parameter.is_lazy(tensor))
        and tensor.numel() > 0
    )


def is_plain(tensor: Tensor) -> bool:
    """Whether this is a dense tensor with ordinary memory behind it."""
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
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
