"""Save the first few batches that fail, for someone to look at."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from precision_plugin.base import nested
from precision_plugin.replay.containers import attributes_of
from precision_plugin.replay.inputs import Inputs
from precision_plugin.replay.state import is_data

FORMAT = 1
MAX_FILES = 5
MAX_BYTES = 64 * 2**20
_MAX_DEPTH = 8
_PLAIN = (int, float, bool, str, type(None))

MicroBatches = Sequence[Inputs]


class BatchStore:
    """The limits count what this rank has in the folder, so restarts cannot fill a disk."""

    def __init__(self, log_dir: Path, rank: int) -> None:
        self.folder = log_dir / "batches"
        self.used = False
        self._rank = rank

    def keep(self, step: int, micro_batches: MicroBatches) -> None:
        path = self.folder / f"step-{step}-rank-{self._rank}.pt"
        kept = list(self.folder.glob(f"step-*-rank-{self._rank}.pt"))
        if len(kept) >= MAX_FILES or path in kept:
            return
        self.folder.mkdir(parents=True, exist_ok=True)
        room = MAX_BYTES - sum(each.stat().st_size for each in kept)
        contents = {"format": FORMAT, "step": step, "rank": self._rank}
        partial = path.with_suffix(".partial")
        try:
            with partial.open("wb") as file:
                torch.save(contents | _copy_what_fits(micro_batches, room), file)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
        self.used = True


def _copy_what_fits(micro_batches: MicroBatches, room: int) -> dict[str, object]:
    """Small tensors go first, so that labels and ids are kept when the images are too large."""
    saved: list[dict[str, Tensor]] = [{} for _ in micro_batches]
    copies: dict[int, Tensor] = {}
    left_out = []
    fields = [(index, *field) for index, each in enumerate(micro_batches) for field in each.fields]
    for index, name, tensor in sorted(fields, key=lambda field: _size(field[2])):
        if not _is_dense(tensor):
            left_out.append(f"{name}: not a dense local tensor")
        elif _size(tensor) > room:
            left_out.append(f"{name}: no room for {tensor.dtype} of shape {tuple(tensor.shape)}")
        else:
            room -= _size(tensor)
            # A new tensor, since a view is saved with all its storage and a subclass by pickle.
            copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
            copy.copy_(tensor.detach())
            saved[index][name] = copies[id(tensor)] = copy
    batches = [_as_given(each, copies) for each in micro_batches]
    return {"micro_batches": saved, "batches": batches, "left_out": left_out}


def _as_given(inputs: Inputs, copies: dict[int, Tensor]) -> Any:
    """Return the batch, or the arguments of a model call, as they were before the forward."""
    with inputs.as_given():
        values = {
            name: _in_builtins(each, copies, _MAX_DEPTH) for name, each in inputs.values.items()
        }
    if not values or any(name != "batch" and name.isidentifier() for name in values):
        return values  # keyword arguments
    return next(iter(values.values())) if len(values) == 1 else tuple(values.values())


def _in_builtins(value: Any, copies: dict[int, Tensor], depth: int) -> Any:
    """Return what `weights_only=True` can load. Whatever has no such form becomes None."""
    if type(value) in _PLAIN:
        return value
    if isinstance(value, Tensor) or not is_data(value) or depth == 0:
        return copies.get(id(value))
    pairs = nested.items(value)
    if isinstance(value, list | tuple):
        members = [_in_builtins(member, copies, depth - 1) for _, member in pairs]
        return members if isinstance(value, list) else tuple(members)
    if not (pairs or isinstance(value, Mapping)):
        if not (views := attributes_of(value)):
            return None
        pairs = [pair for view in views for pair in view.items()]
    return {
        key if type(key) in _PLAIN else str(key): _in_builtins(member, copies, depth - 1)
        for key, member in pairs
    }


def _size(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def _is_dense(tensor: Tensor) -> bool:
    is_wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    unusual = is_wrapper or tensor.is_nested or tensor.is_quantized or tensor.is_meta
    return tensor.layout == torch.strided and not unusual
