"""Read what a device is."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Facts:
    backend: str
    """A torch device type, or "rocm"."""
    name: str = ""
    capability: tuple[int, int] = (0, 0)
    arch: str = ""
    """The gfx name of an AMD GPU."""
    native_bf16: bool = False
    """Whether a CPU has bf16 matrix instructions."""


def read_facts(device: torch.device) -> Facts:
    """Describe a device that already holds the model, so that asking initialises nothing."""
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        if torch.version.hip:
            return Facts("rocm", gpu.name, arch=gpu.gcnArchName.partition(":")[0])
        return Facts("cuda", gpu.name, (gpu.major, gpu.minor))
    if device.type == "cpu":
        flags = torch.cpu.get_capabilities()
        return Facts("cpu", native_bf16=bool(flags.get("amx_bf16") or flags.get("avx512_bf16")))
    return Facts(device.type)
