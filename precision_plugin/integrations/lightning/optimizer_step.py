"""Call `optimizer.step` as Lightning's own precision plugins do."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from precision_plugin.runtime import validation
from precision_plugin.runtime.runtime import Runtime


def step_as_stock(
    runtime: Runtime, optimizer: Optimizer, kwargs: Mapping[str, Any], closure: Callable[[], Any]
) -> Any:
    """Pass the closure on, except in fp16, where stock runs it first and passes none.

    Stock fails there with an optimizer that needs one. Our gradients are unscaled by the time that
    the closure returns, so such an optimizer can have it.
    """
    if runtime.precision.dtype != torch.float16 or validation.needs_closure(optimizer):
        return optimizer.step(closure=closure, **kwargs)
    closure()
    return optimizer.step(**kwargs)
