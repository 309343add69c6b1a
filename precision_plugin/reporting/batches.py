"""Save the first few batches that fail, for someone to look at."""

from pathlib import Path

import torch
from torch import Tensor

FORMAT = 1
MAX_FILES = 5
MAX_BYTES = 64 * 2**20

MicroBatches = list[list[tuple[str, Tensor]]]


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
    left_out = []
    fields = [(index, *field) for index, batch in enumerate(micro_batches) for field in batch]
    for index, name, tensor in sorted(fields, key=lambda field: _size(field[2])):
        if not _is_dense(tensor):
            left_out.append(f"{name}: not a dense local tensor")
        elif _size(tensor) > room:
            left_out.append(f"{name}: no room for {tensor.dtype} of shape {tuple(tensor.shape)}")
        else:
            room -= _size(tensor)
            # A new tensor, since a view is saved with all its storage and a subclass by pickle.
            saved[index][name] = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
            saved[index][name].copy_(tensor.detach())
    return {"micro_batches": saved, "left_out": left_out}


def _size(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def _is_dense(tensor: Tensor) -> bool:
    is_wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    unusual = is_wrapper or tensor.is_nested or tensor.is_quantized or tensor.is_meta
    return tensor.layout == torch.strided and not unusual
