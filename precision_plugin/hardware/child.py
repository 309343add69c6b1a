"""The throwaway process: `describe BACKEND`, or `test DEVICE DTYPE...`.

It reports before each kernel that may kill it, so that the parent knows what did.
"""

import json
import re
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from precision_plugin.hardware.facts import SelfTestResult
from precision_plugin.hardware.launch import MARK
from precision_plugin.hardware.machine import describe_all

Shapes = Sequence[tuple[int, ...]]
Check = tuple[str, Callable[..., Tensor], Shapes]

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_TOLERANCE = 0.05
"""On the relative error in norm. Rounding to bf16 gives about a tenth of this."""
_OUT_OF_MEMORY = re.compile(r"out of memory|allocate memory|_ALLOC_FAILED")

_CHECKS: list[Check] = [
    ("linear", F.linear, [(64, 128), (96, 128), (96,)]),
    ("convolution", partial(F.conv2d, padding=1), [(8, 16, 16, 16), (16, 16, 3, 3)]),
    ("attention", partial(F.scaled_dot_product_attention, is_causal=True), [(2, 4, 128, 64)] * 3),
]
# These exact shapes kill an H20 or give NaN on a GTX 16xx, where smaller ones pass.
_CUDA_CHECKS: list[Check] = [
    ("linear", F.linear, [(2, 1024), (18432, 1024), (18432,)]),
    ("matmul", torch.matmul, [(8, 1024), (1024, 4096)]),
    ("matmul", torch.matmul, [(64, 14688), (14688, 1536)]),
    ("convolution", partial(F.conv2d, padding=1), [(2, 640, 64, 64), (640, 640, 3, 3)]),
]


def report(message: Any) -> None:
    print(f"\n{MARK}{json.dumps(message)}", flush=True)


def test(device: torch.device, dtype: str) -> tuple[SelfTestResult, str]:
    worst = 0.0
    for name, op, shapes in _CHECKS + (_CUDA_CHECKS if device.type == "cuda" else []):
        label, in_half = f"{name} of {shapes[0]} and {shapes[1]}", False
        try:
            report({"dtype": dtype, "running": f"fp32 {label}", "in_half": False})
            inputs = [torch.randn(shape).to(_DTYPES[dtype]) for shape in shapes]
            expected = _both_ways(op, [x.float().to(device) for x in inputs])
            in_half = True
            report({"dtype": dtype, "running": label, "in_half": True})
            results = _both_ways(op, [x.to(device) for x in inputs])
        except (RuntimeError, TypeError, MemoryError) as error:
            detail = f"{label} raised {error}".partition("\n")[0][:300]
            if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error)):
                return SelfTestResult.OUT_OF_MEMORY, detail
            return SelfTestResult.CRASHED if in_half else SelfTestResult.NOT_RUN, detail
        for result, reference in zip(results, expected, strict=True):
            error_ratio = float((result - reference).norm() / reference.norm())
            if not error_ratio <= _TOLERANCE:
                return (
                    SelfTestResult.WRONG,
                    f"{label} is off by {error_ratio:.2g} of its fp32 result",
                )
            worst = max(worst, error_ratio)
    return SelfTestResult.PASSED, f"relative error at most {worst:.2g}"


def _both_ways(op: Callable[..., Tensor], inputs: list[Tensor]) -> list[Tensor]:
    """Return the output and every gradient, on the host."""
    output = op(*(x.requires_grad_() for x in inputs))
    upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
    grads = torch.autograd.grad(output, inputs, upstream.to(output))
    return [each.detach().cpu().float() for each in (output, *grads)]


def main(command: str, target: str, *dtypes: str) -> None:
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if command == "describe":
        report(describe_all(target))
        return
    device = torch.device(target)
    if device.index is not None and device.type != "mps":
        torch.get_device_module(device).set_device(device)  # or device 0 gets a context too
    torch.manual_seed(0)
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    for dtype in dtypes:
        outcome, detail = test(device, dtype)
        report({"dtype": dtype, "outcome": outcome, "detail": detail})
        if outcome is not SelfTestResult.PASSED:
            return  # the device may be unusable now; the parent starts another child


if __name__ == "__main__":
    main(*sys.argv[1:])
