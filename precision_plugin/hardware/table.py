"""What is known to stand against a dtype. To add a known-bad combination, add a row.

A device starts out able to run everything, so one that is newer than this table gets bf16.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

from precision_plugin.hardware.facts import Facts, SelfTestResult, version


class Effect(Enum):
    """What a known problem means for the choice of a dtype."""

    LACKS = auto()
    """The device was not built for it. The dtype is not chosen, and that needs no warning."""
    BREAKS = auto()
    """It crashes or gives NaN. The dtype is not chosen, and a warning says how to get it back."""
    RISKS = auto()
    """Some workloads go wrong. The dtype stands, with a warning."""


@dataclass(frozen=True, kw_only=True)
class Row:
    """One known problem: where it occurs, what to do about it, and who reported it."""

    backend: str
    when: Callable[[Facts], bool]
    effect: Effect
    dtypes: tuple[str, ...]
    reason: str
    remedy: str
    source: str


HALF = ("bf16", "fp16")

_PYTORCH = "https://github.com/pytorch/pytorch/issues/"
_NO_CUDNN_ATTENTION = "Call torch.backends.cuda.enable_cudnn_sdp(False) at start-up."
_NEWER_CUBLAS = (
    "Install a cu124 or later torch, or run `pip install nvidia-cublas-cu12==12.4.5.8` and take "
    "any older cuBLAS out of LD_LIBRARY_PATH."
)
_USE_AUTO = 'Set dtype="auto".'
_TURING_WITHOUT_TENSOR_CORES = (
    r"\b(GTX ?16[356]0|T([456]00|550|1[02]00|2000)|MX ?[45]50|CMP 30HX)(?!\d)"
)


def _between(text: str | None, first: str, fixed: str) -> bool:
    return version(first) <= version(text) < version(fixed)


def _named(device: Facts, pattern: str) -> bool:
    return bool(re.search(pattern, device.device_name, re.IGNORECASE))


def _capability(device: Facts) -> tuple[int, int]:
    return device.capability or (0, 0)


def _cublas(device: Facts) -> str | None:
    """The loaded library decides. Where it cannot be read, assume the one in the wheel."""
    return device.cublas or device.cuda


def _cudnn_attention(device: Facts, major: int) -> bool:
    return _capability(device)[0] == major and device.cudnn_sdp_enabled is not False


def _gfx(device: Facts, pattern: str) -> bool:
    return bool(re.fullmatch(pattern, (device.arch or "").lower().partition(":")[0]))


_NVIDIA = (
    Row(
        backend="cuda",
        when=lambda d: _capability(d) < (8, 0),
        effect=Effect.LACKS,
        dtypes=("bf16",),
        reason="bf16 is emulated below compute capability 8.0, whatever is_bf16_supported() says.",
        remedy=_USE_AUTO,
        source=_PYTORCH + "148322",
    ),
    Row(
        backend="cuda",
        when=lambda d: _capability(d) < (7, 0),
        effect=Effect.LACKS,
        dtypes=("fp16",),
        reason="there are no tensor cores for fp16 below compute capability 7.0.",
        remedy=_USE_AUTO,
        source="https://forums.developer.nvidia.com/t/fp16-support-on-gtx-1060-and-1080/53256/2",
    ),
    Row(
        backend="cuda",
        when=lambda d: _capability(d) == (7, 5) and _named(d, _TURING_WITHOUT_TENSOR_CORES),
        effect=Effect.BREAKS,
        dtypes=("fp16",),
        reason="fp16 convolutions give NaN on Turing cards that have no tensor cores.",
        remedy='Keep to dtype="fp32" on this card.',
        source=_PYTORCH + "77955",
    ),
    Row(
        backend="cuda",
        when=lambda d: _named(d, r"\bH20\b") and _between(_cublas(d), "12.0", "12.3.4"),
        effect=Effect.BREAKS,
        dtypes=HALF,
        reason="cuBLAS 12.0 to 12.3.3 kills the process with SIGFPE on some bf16 and fp16 shapes.",
        remedy=f"{_NEWER_CUBLAS} Until then, keep TF32 matmul off too.",
        source=_PYTORCH + "152017",
    ),
    Row(
        backend="cuda",
        when=lambda d: (
            _named(d, r"\bH20\b")
            and _between(d.cublas, "12.3.4", "12.4.5")
            and {trial.outcome for trial in d.self_test} != {SelfTestResult.PASSED}
        ),
        effect=Effect.RISKS,
        dtypes=HALF,
        reason="the SIGFPE in half matmul is confirmed fixed only from cuBLAS 12.4.5.",
        remedy=f"Run `precision-plugin probe` on this GPU to test it. {_NEWER_CUBLAS}",
        source="https://github.com/hiyouga/LlamaFactory/issues/2750",
    ),
    Row(
        backend="cuda",
        when=lambda d: bool(d.cublas_mixed),
        effect=Effect.RISKS,
        dtypes=HALF,
        reason="libcublas and libcublasLt come from different installs, which can fail in matmul.",
        remedy="Take the CUDA folders out of LD_LIBRARY_PATH.",
        source=_PYTORCH + "174320",
    ),
    Row(
        backend="cuda",
        when=lambda d: (
            _capability(d)[0] in (10, 11)
            and any(
                _between(_cublas(d), first, fixed)
                for first, fixed in [
                    ("12.8", "12.8.5"),
                    ("12.9", "12.9.2"),
                    ("13.0", "13.1.1"),
                    ("13.2", "13.2.2"),
                ]
            )
        ),
        effect=Effect.RISKS,
        dtypes=(*HALF, "fp32"),
        reason="this cuBLAS can be silently wrong when kernels overlap.",
        remedy="Install cuBLAS 13.1.1, or the last patch of your series: 12.8.5, 12.9.2 or 13.2.2.",
        source=_PYTORCH + "178333",
    ),
    Row(
        backend="cuda",
        when=lambda d: _named(d, r"RTX 50\d0") and version(d.cublas) == (13, 5, 1),
        effect=Effect.RISKS,
        dtypes=(*HALF, "fp32"),
        reason="cuBLAS 13.5.1 gives memory errors on this GPU.",
        remedy="Install cuBLAS 13.4.",
        source="https://github.com/conda-forge/pytorch-cpu-feedstock/issues/521",
    ),
)

_CUDNN = (
    Row(
        backend="cuda",
        when=lambda d: _cudnn_attention(d, 9) and version(d.torch) == (2, 5, 0),
        effect=Effect.RISKS,
        dtypes=HALF,
        reason="the default attention of torch 2.5.0 gives NaN gradients.",
        remedy=f"Install torch 2.5.1 or later. Or else: {_NO_CUDNN_ATTENTION}",
        source="https://github.com/huggingface/diffusers/issues/9768",
    ),
    Row(
        backend="cuda",
        # torch prefers cuDNN's attention only after cuDNN 9.15.0.
        when=lambda d: (
            _cudnn_attention(d, 9)
            and _between(d.torch, "2.11", "2.14")
            and (d.cudnn is None or d.cudnn > 91500)
        ),
        effect=Effect.RISKS,
        dtypes=HALF,
        reason="the default attention of torch 2.11 to 2.13 can give NaN gradients when it has a "
        "mask and the length is an odd multiple of 64.",
        remedy=_NO_CUDNN_ATTENTION,
        source=_PYTORCH + "196678",
    ),
    Row(
        backend="cuda",
        when=lambda d: _cudnn_attention(d, 9) and 92600 <= (d.cudnn or 0) < 92700,
        effect=Effect.RISKS,
        dtypes=HALF,
        reason="the attention of cuDNN 9.26 can give NaN gradients for a query of length 1.",
        remedy=_NO_CUDNN_ATTENTION,
        source="https://github.com/NVIDIA/cudnn-frontend/issues/1072",
    ),
    Row(
        backend="cuda",
        when=lambda d: _cudnn_attention(d, 10) and 91900 <= (d.cudnn or 0) < 92100,
        effect=Effect.RISKS,
        dtypes=HALF,
        reason="the attention of cuDNN 9.19 and 9.20 can be silently wrong below 8 KV heads.",
        remedy=_NO_CUDNN_ATTENTION,
        source=_PYTORCH + "193893",
    ),
    Row(
        backend="cuda",
        when=lambda d: 90800 <= (d.cudnn or 0) < 91500,
        effect=Effect.RISKS,
        dtypes=HALF,
        reason="half-precision conv3d can be wrong in cuDNN 9.8 to 9.14.",
        remedy="If the model has a Conv3d, install torch 2.9.1 or later with cuDNN 9.15 or later.",
        source="https://github.com/pytorch/pytorch/pull/166480",
    ),
)

_AMD = (
    Row(
        backend="rocm",
        when=lambda d: _gfx(d, r"gfx([6-8]..|90[0-79c]|10..)"),
        effect=Effect.LACKS,
        dtypes=("bf16",),
        reason="this architecture has no native bf16, and bf16 Triton kernels abort on gfx10.",
        remedy=_USE_AUTO,
        source="https://github.com/unslothai/unsloth/pull/7682",
    ),
    Row(
        backend="rocm",
        when=lambda d: _gfx(d, "gfx90a"),
        effect=Effect.RISKS,
        dtypes=("fp16",),
        reason="its matrix instructions flush fp16 denormals to zero, which can stall training.",
        remedy='Set dtype="bf16".',
        source="https://docs.pytorch.org/docs/stable/notes/numerical_accuracy.html",
    ),
    Row(
        backend="rocm",
        when=lambda d: _gfx(d, "gfx1151"),
        effect=Effect.RISKS,
        dtypes=HALF,
        reason="attention has been reported to give NaN on gfx1151.",
        remedy="If it is promoted, try torch.nn.attention.sdpa_kernel(SDPBackend.MATH).",
        source="https://github.com/unslothai/unsloth/issues/3588",
    ),
)

_OTHERS = (
    Row(
        backend="mps",
        when=lambda d: _between(d.torch, "0", "2.6") or _between(d.macos, "0", "14"),
        effect=Effect.BREAKS,
        dtypes=("bf16",),
        reason="bf16 autocast needs torch 2.6 and macOS 14.",
        remedy="Upgrade to torch 2.6 and macOS 14 or later.",
        source="https://github.com/huggingface/accelerate/pull/3373",
    ),
    Row(
        backend="mps",
        when=lambda d: _between(d.torch, "0", "2.8"),
        effect=Effect.BREAKS,
        dtypes=("fp16",),
        reason="GradScaler, which fp16 needs, works on MPS from torch 2.8.",
        remedy="Upgrade to torch 2.8 or later.",
        source="https://github.com/huggingface/accelerate/pull/3373",
    ),
    Row(
        backend="xpu",
        when=lambda d: not d.has_subgroup_matrix_multiply_accumulate,
        effect=Effect.LACKS,
        dtypes=HALF,
        reason="it has no matrix units.",
        remedy=_USE_AUTO,
        source="torch.xpu.get_device_properties",
    ),
    Row(
        backend="xpu",
        when=lambda d: not d.has_bfloat16_conversions,
        effect=Effect.LACKS,
        dtypes=HALF,
        reason="bf16 is emulated, and fp16 is not dependable: GradScaler fails without fp64.",
        remedy=_USE_AUTO,
        source=_PYTORCH + "147731",
    ),
    Row(
        backend="cpu",
        when=lambda d: not {"amx_bf16", "avx512_bf16"}.intersection(d.cpu_flags or ()),
        effect=Effect.LACKS,
        dtypes=("bf16",),
        reason="without amx_bf16 or avx512_bf16, bf16 is slower than fp32.",
        remedy=_USE_AUTO,
        source="measured; see docs/benchmarks.md",
    ),
    Row(
        backend="cpu",
        when=lambda _: True,
        effect=Effect.LACKS,
        dtypes=("fp16",),
        reason="fp16 training is slow on a CPU.",
        remedy=_USE_AUTO,
        source="measured; see docs/benchmarks.md",
    ),
    Row(
        backend="other",
        when=lambda _: True,
        effect=Effect.BREAKS,
        dtypes=HALF,
        reason="nothing is known about half precision on this back end.",
        remedy='If you know that it works, set dtype="bf16" or dtype="fp16".',
        source="docs/dtypes.md",
    ),
)

TABLE = (*_NVIDIA, *_CUDNN, *_AMD, *_OTHERS)
