"""Leave the unscaling to a fused optimizer, which reads each gradient anyway."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim import Adam, AdamW, Optimizer

from precision_plugin.base.torch_internals import has_step_pre_hooks

_SMALLEST_FACTOR = 1e-30
"""The kernel divides by an fp32 number."""


def can_multiply(optimizers: Sequence[Optimizer], factor: float) -> bool:
    """Whether torch's own kernel would be the first to see the gradients."""
    if len(optimizers) != 1 or type(optimizer := optimizers[0]) not in (Adam, AdamW):
        return False
    replaced: Any = vars(optimizer).get("step")
    # A scheduler wraps the method, only to note that it was called.
    if replaced is not None and getattr(replaced, "__wrapped__", None) is not type(optimizer).step:
        return False
    return (
        all(group["fused"] for group in optimizer.param_groups)
        and not has_step_pre_hooks(optimizer)
        and factor > _SMALLEST_FACTOR
    )


@contextmanager
def multiplying(optimizer: Any, factor: float, device: torch.device) -> Iterator[None]:
    """Set `grad_scale`, as GradScaler does. The kernel writes the true gradients back."""
    optimizer.grad_scale = torch.full((), 1 / factor, dtype=torch.float32, device=device)
    try:
        yield
    finally:
        del optimizer.grad_scale
