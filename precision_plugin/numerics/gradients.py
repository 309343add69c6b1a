"""Scale gradients, set them aside, and tell whether they have been edited."""

import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Adam, AdamW, Optimizer

from precision_plugin.base.parallel import is_sharded, local
from precision_plugin.base.torch_internals import has_step_pre_hooks

Stash = list[tuple[Tensor, Tensor]]
"""Copies of gradients, as (parameter, gradient)."""

Groups = list[list[Tensor]]
"""Gradients, sorted by device and dtype."""

Fingerprint = tuple[list[int], list[int], Sequence[object]]
NO_GRADIENTS: Fingerprint = [], [], []

_grad_of = attrgetter("grad")
_is_sparse, _version_of = attrgetter("is_sparse"), attrgetter("_version")


class GradientShard(NamedTuple):
    """This rank's piece of a gradient that a framework keeps in a buffer of its own."""

    grad: Tensor
    pieces: int
    """How many different pieces the ranks hold."""


HasGradient = Tensor | GradientShard


def widened(loss: Tensor) -> Tensor:
    return loss.float() if loss.element_size() < 4 else loss


def gradients_of(parameters: Iterable[HasGradient]) -> list[Tensor]:
    return [grad for grad in map(_grad_of, parameters) if grad is not None]


def plain_groups(grads: list[Tensor]) -> Groups | None:
    """Sort them with no Python for each, or return None if one is sparse or sharded."""
    if not grads:
        return []
    if set(map(type, grads)) != {Tensor} or any(map(_is_sparse, grads)):
        return None
    found: Any = torch._C._group_tensors_by_device_and_dtype([grads], False)  # type: ignore[list-item]
    return [lists[0] for lists, _ in found.values()]


def is_one(factor: float | Tensor) -> bool:
    return not isinstance(factor, Tensor) and factor == 1


def multiply(parameters: Iterable[Tensor], factor: float | Tensor) -> None:
    """Multiply the gradients in place. One pass serves to unscale and to clip."""
    if is_one(factor):
        return
    grads = gradients_of(parameters)
    if (groups := plain_groups(grads)) is None:
        by_kind: dict[object, list[Tensor]] = {}
        for grad in grads:
            by_kind.setdefault((grad.device, grad.dtype, grad.layout), []).append(local(grad))
        groups = list(by_kind.values())
    with torch.no_grad():
        for group in groups:
            torch._foreach_mul_(group, _as_operand(factor, like=group[0]))


def _as_operand(factor: float | Tensor, like: Tensor) -> Any:
    if isinstance(factor, Tensor):
        return factor.to(like.device)
    # A CPU would make a tensor of the number anew for each gradient, which takes most of its time.
    is_quicker = like.is_cpu and like.dtype == torch.float32 and not like.is_sparse
    return torch.tensor(factor, dtype=like.dtype, device="cpu") if is_quicker else factor


def fingerprint(parameters: Iterable[Tensor]) -> Fingerprint:
    """This changes when a gradient is replaced or edited, except through `.data`.

    A new tensor can get the id of a dead one, but not that of its weak reference, which is kept.
    """
    grads = gradients_of(parameters)
    links = list(map(weakref.ref, grads))
    return list(map(id, links)), list(map(_version_of, grads)), links


def discard(parameters: Iterable[Tensor]) -> None:
    for parameter in parameters:
        parameter.grad = None


def fill_with_nan(parameters: Iterable[Tensor]) -> None:
    """Stand in for non-finite gradients that replays have discarded. The user may look at them."""
    for parameter in parameters:
        parameter.grad = torch.full_like(parameter, math.nan)


@contextmanager
def set_aside(parameters: Iterable[Tensor]) -> Iterator[None]:
    """Hide the gradients for the length of the block, and drop any that it makes."""
    held = [(parameter, parameter.grad) for parameter in parameters if parameter.requires_grad]
    discard(parameter for parameter, _ in held)
    try:
        yield
    finally:
        for parameter, grad in held:
            parameter.grad = grad


@contextmanager
def on_host(parameters: Iterable[Tensor]) -> Iterator[None]:
    """Like `set_aside`, but the gradients wait in host memory, to leave room for new ones."""
    held = [(p, None if p.grad is None else _to_host(p.grad)) for p in parameters]
    discard(parameter for parameter, _ in held)
    try:
        yield
    finally:
        for parameter, saved in held:
            parameter.grad = None if saved is None else saved()


def _to_host(grad: Tensor) -> Callable[[], Tensor]:
    """A copy in any case, since DDP may have made `grad` a view of a bucket that it will reuse."""
    return partial(host_copy(grad).to, grad.device)


def host_copy(tensor: Tensor) -> Tensor:
    """A sharded tensor cannot leave its device, and so is copied there."""
    tensor = tensor.detach()
    return tensor.clone() if is_sharded(tensor) else tensor.to("cpu", copy=True)


@torch.no_grad()
def copy(parameters: Iterable[Tensor]) -> Stash:
    """Copy the gradients out of reach of a backward that may fail.

    The originals must stay in place for it: DDP averages whatever it finds there.
    """
    return [(p, p.grad.clone()) for p in parameters if p.grad is not None]


@torch.no_grad()
def put_back(stash: Stash, factor: float = 1.0) -> None:
    for parameter, grad in stash:
        parameter.grad = grad * factor


_SMALLEST_FACTOR = 1e-30
"""The kernel divides by an fp32 number."""


def fused_step_can_multiply(optimizers: Sequence[Optimizer], factor: float) -> bool:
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
def multiplied_in_fused_step(optimizer: Any, factor: float, device: torch.device) -> Iterator[None]:
    """Set `grad_scale`, as GradScaler does. The kernel writes the true gradients back."""
    optimizer.grad_scale = torch.full((), 1 / factor, dtype=torch.float32, device=device)
    try:
        yield
    finally:
        del optimizer.grad_scale
