"""The torch state in which a call runs."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from precision_plugin.base import nested
from precision_plugin.numerics.regions import Regions


def needs_autocast(regions: Regions, module: nn.Module, arguments: Iterable[Any]) -> bool:
    """Half weights need it only to take fp32: from a promoted module in them, or before them.

    A vector of fp32 is a timestep or the like, which the model would be given in any case.
    """
    if module in regions.wrapped:
        return True
    return bool(regions.wrapped) and any(map(_is_wide, nested.tensors(tuple(arguments))))


def _is_wide(tensor: Tensor) -> bool:
    return tensor.dtype == torch.float32 and tensor.ndim > 1


def ops_as_under_no_grad() -> AbstractContextManager[Any]:
    """Under `inference_mode`, show a dispatch mode `addmm` and `_to_copy`, not `linear` and `to`.

    It is autograd's dispatch key that splits such ops up, so this puts the key back. The mode
    itself stays on: no graph is recorded, and inference tensors can be edited.
    """
    if not torch.is_inference_mode_enabled():
        return nullcontext()
    core: Any = torch._C
    included = core._dispatch_tls_local_include_set().add(core.DispatchKey.AutogradCPU)
    excluded = core._dispatch_tls_local_exclude_set().remove(core.DispatchKey.AutogradFunctionality)
    guard: AbstractContextManager[Any] = core._ForceDispatchKeyGuard(included, excluded)
    return guard
