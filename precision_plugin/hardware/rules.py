"""From facts to a dtype. Pure: nothing here touches a device."""

from collections.abc import Iterable
from typing import NamedTuple

import torch

from precision_plugin.hardware.facts import Facts


class Choice(NamedTuple):
    dtype: torch.dtype
    reason: str


def choose(devices: Iterable[Facts]) -> Choice:
    """Return the best dtype that every one of the devices runs natively."""
    safest_first = [torch.float32, torch.float16, torch.bfloat16]
    return min(map(_best_for, devices), key=lambda choice: safest_first.index(choice.dtype))


def _best_for(device: Facts) -> Choice:
    if device.backend == "cuda":
        # `torch.cuda.is_bf16_supported()` counts emulation, and so says yes on a T4.
        gpu = "{} has compute capability {}.{}".format(device.name, *device.capability)
        if device.capability >= (8, 0):
            return Choice(torch.bfloat16, gpu)
        if device.capability >= (7, 0):
            return Choice(torch.float16, f"{gpu}, where bf16 is emulated")
        return Choice(torch.float32, f"{gpu}, and so no tensor cores")
    if device.backend == "rocm":
        if device.arch in ("gfx900", "gfx906") or device.arch.startswith("gfx10"):
            return Choice(torch.float16, f"{device.arch} has no native bf16")
        return Choice(torch.bfloat16, f"{device.arch} has native bf16")
    if device.backend == "cpu":
        if device.native_bf16:
            return Choice(torch.bfloat16, "this CPU has bf16 instructions")
        return Choice(torch.float32, "this CPU has no bf16 instructions, so half is slower")
    return Choice(torch.float32, f"there is no rule for {device.backend}; set dtype to use half")
