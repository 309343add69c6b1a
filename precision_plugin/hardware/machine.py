"""Read the facts of this machine.

Asking a GPU its name initialises CUDA, after which a forked process cannot use it. So does
`torch.backends.cudnn.version()`, and `is_available()` has the same effect on a fork. Until this
process has initialised CUDA itself, a child does the asking.
"""

import ctypes
import os
import platform
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from precision_plugin.errors import PrecisionError
from precision_plugin.hardware import cache, launch
from precision_plugin.hardware.facts import Facts

_DEVICE_FILES = ("nvidia[0-9]*", "nvhost-gpu", "nvgpu", "dxg", "kfd", "dri/renderD*")
_ENVIRONMENT = ("CUDA_", "NVIDIA_", "HIP_", "ROCR_", "HSA_", "ZE_", "ONEAPI_", "LD_")


def read_facts(device: torch.device) -> Facts:
    """Describe a device that this process already uses."""
    return Facts.parse(_describe(device) | _libraries(device.type))


def visible_devices(refresh: bool = False) -> dict[torch.device, Facts]:
    """Describe every accelerator that this process could use, or else the CPU."""
    built_for = torch.accelerator.current_accelerator(check_available=False)
    backend = built_for.type if built_for else "cpu"
    found = []
    if backend in ("cuda", "xpu") and _may_still_fork(backend):
        found = _ask_child(backend, refresh)
    elif built_for:
        found = describe_all(backend)
    libraries = _libraries(backend) if found else {}
    gpus = {torch.device(backend, i): Facts.parse(d | libraries) for i, d in enumerate(found)}
    return gpus or {torch.device("cpu"): read_facts(torch.device("cpu"))}


def describe_all(backend: str) -> list[dict[str, Any]]:
    """This initialises the back end."""
    module = torch.get_device_module(backend)
    count = module.device_count() if module.is_available() else 0
    return [_describe(torch.device(backend, index)) for index in range(count)]


def _may_still_fork(backend: str) -> bool:
    return hasattr(os, "fork") and not torch.get_device_module(backend).is_initialized()


def _ask_child(backend: str, refresh: bool) -> list[dict[str, Any]]:
    """The answer holds until a reboot, or a change in which devices this process may open."""
    paths = sorted(path for pattern in _DEVICE_FILES for path in Path("/dev").glob(pattern))
    if not (usable := [str(path) for path in paths if os.access(path, os.R_OK | os.W_OK)]):
        return []

    def ask() -> Any:
        ended = launch.run_child("describe", backend)
        if not ended.reports:
            why = "it hung" if ended.code is None else ended.last_error or f"status {ended.code}"
            raise PrecisionError(f"A process that listed the {backend} devices failed: {why}")
        return ended.reports[0]

    boot = Path("/proc/sys/kernel/random/boot_id")
    key = [
        [backend, torch.__file__, torch.__version__, platform.node(), usable],
        boot.read_text() if boot.exists() else None,
        {name: value for name, value in os.environ.items() if name.startswith(_ENVIRONMENT)},
    ]
    return cache.remembered(
        key, ask, lambda found: [Facts.parse(each).to_dict() for each in found], bool, refresh
    )


def _describe(device: torch.device) -> dict[str, Any]:
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        if torch.version.hip:
            return {"backend": "rocm", "device_name": gpu.name, "arch": gpu.gcnArchName}
        return {
            "backend": "cuda",
            "device_name": gpu.name,
            "capability": (gpu.major, gpu.minor),
            "arch_list": torch.cuda.get_arch_list(),
        }
    if device.type == "xpu":
        xpu = torch.xpu.get_device_properties(device)
        flags = ("has_bfloat16_conversions", "has_subgroup_matrix_multiply_accumulate")
        return {"backend": "xpu", "device_name": xpu.name, **{f: getattr(xpu, f) for f in flags}}
    if device.type == "mps":
        name, macos = torch.backends.mps.get_name(), platform.mac_ver()[0]
        return {"backend": "mps", "device_name": name, "macos": macos or None}
    if device.type == "cpu":
        cpu = torch.cpu.get_capabilities()
        relevant = re.compile(r"avx2|avx512_f$|amx|.*(bf16|fp16)")
        return {
            "backend": "cpu",
            "device_name": cpu.get("cpu_name"),
            "arch": cpu.get("architecture"),
            "cpu_flags": sorted(flag for flag in cpu if cpu[flag] is True and relevant.match(flag)),
        }
    return {"backend": "other", "device_name": device.type}


def _libraries(device_type: str) -> dict[str, Any]:
    """Read what this very process has loaded and switched on. It initialises nothing."""
    found: dict[str, Any] = {"torch": str(torch.__version__)}
    if device_type != "cuda":
        return found
    if torch.version.cuda is None:
        return found | {"hip": torch.version.hip}
    cudnn: Any = getattr(torch._C, "_cudnn", None)
    demoted = os.environ.get("TORCH_CUDNN_SDPA_DEPRIORITIZED") == "1"
    return found | {
        "cuda": torch.version.cuda,
        "cudnn": cudnn and cudnn.getVersionInt(),
        "cudnn_sdp_enabled": torch.backends.cuda.cudnn_sdp_enabled() and not demoted,
        **loaded_cublas(torch.version.cuda.partition(".")[0]),
    }


def loaded_cublas(major: str) -> dict[str, Any]:
    """Ask the cuBLASLt in memory. pip's metadata is wrong whenever LD_LIBRARY_PATH has another."""
    with suppress(OSError, KeyError, AttributeError):  # no /proc, or linked statically
        maps = Path("/proc/self/maps").read_text(errors="replace")
        pattern = rf" (/.*/libcublas(Lt)?(?:-\w+)?\.so\.{major}[.\d]*)$"
        paths = {lt: Path(path) for path, lt in re.findall(pattern, maps, re.MULTILINE)}
        get_version = ctypes.CDLL(str(paths["Lt"]), os.RTLD_NOLOAD).cublasLtGetVersion
        get_version.restype = ctypes.c_size_t
        number = get_version()
        # The two libraries report the same number even when mixed, so compare their folders.
        return {
            "cublas": f"{number // 10000}.{number // 100 % 100}.{number % 100}",
            "cublas_mixed": len({path.parent for path in paths.values()}) > 1,
        }
    return {}
