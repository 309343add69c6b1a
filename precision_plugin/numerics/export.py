"""Show a model that has fp32 masters in the dtypes that it was loaded in, while it is exported."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from precision_plugin.base.parallel import Wrappers, is_sharded
from precision_plugin.numerics import masters


class _Slot(NamedTuple):
    holder: dict[str, Any]
    key: str
    master: Tensor
    dtype: torch.dtype


@contextmanager
def as_loaded(model: nn.Module) -> Iterator[None]:
    """Put rounded copies in the places of the masters, for the length of a block.

    The masters are not touched. A change of their dtype would unhook them from DDP's all-reduce.
    """
    slots = _slots(model)
    copies = {master: _rounded(master, dtype) for master, dtype in _distinct(slots)}
    if any(_overflowed(master, copy) for master, copy in copies.items()):
        logging.getLogger("precision_plugin").warning(
            "The model is saved in fp32: it was loaded in fp16, which no longer holds its values."
        )
        slots = []
    try:
        for slot in slots:
            slot.holder[slot.key] = copies[slot.master]
        yield
    finally:
        for slot in slots:
            slot.holder[slot.key] = slot.master


def _slots(model: nn.Module) -> list[_Slot]:
    if not masters.has_masters(model):
        return []
    Wrappers(model.modules(), {}).reshard()  # or FSDP would refill the slots within the block
    return [
        _Slot(holder, key, master, dtype)
        for module in model.modules()
        for key, dtype in masters.loaded_dtypes(module).items()
        for holder in (module._parameters, module._buffers)
        if (master := holder.get(key)) is not None and master.dtype == torch.float32
    ]


def _distinct(slots: list[_Slot]) -> list[tuple[Tensor, torch.dtype]]:
    """Tied weights get one copy, so that they are still saved once."""
    return list({slot.master: slot.dtype for slot in slots}.items())


def _rounded(master: Tensor, dtype: torch.dtype) -> Tensor:
    copy = master.detach().to(dtype)
    return nn.Parameter(copy, master.requires_grad) if isinstance(master, nn.Parameter) else copy


def _overflowed(master: Tensor, copy: Tensor) -> bool:
    if copy.dtype != torch.float16 or copy.is_meta:
        return False
    found: Any = (copy.isinf() & master.isfinite()).any()
    return bool(found.full_tensor() if is_sharded(found) else found)  # the ranks must agree
