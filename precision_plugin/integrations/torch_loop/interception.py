"""Offer each backward, and each call of a `GradScaler`, to the loops that are protected.

A library may make its scaler out of our sight, so it is torch's classes that are patched, from the
first `join` until the last such guard is closed. What no loop claims goes on as in stock.
"""

import threading
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from precision_plugin.base.patches import Patches
from precision_plugin.base.torch_internals import in_backward, values_are_out_of_reach
from precision_plugin.integrations.torch_loop import scalers
from precision_plugin.replay.replaying import is_replaying

_OPTIONS = ("gradient", "retain_graph", "create_graph", "inputs")
"""Those of `Tensor.backward`, in their order."""


class Claimant(Protocol):
    """One protected loop."""

    @property
    def is_busy(self) -> bool:
        """Whether it is in the middle of a call, a backward or a step."""

    def backward(self, root: Tensor, options: dict[str, Any]) -> bool:
        """Make the backward and return True, if the graph reaches this loop's models."""

    def has(self, optimizer: Optimizer) -> bool: ...

    def unscale_by(self, optimizer: Optimizer, unscale: Callable[[], None]) -> None: ...

    def step_by(self, scaler: GradScaler, optimizer: Optimizer, step: Callable[[], Any]) -> Any: ...

    def scale_to_set(self, scaler: GradScaler) -> float | None:
        """Return the scaler's next value, if that is not for the scaler to choose."""

    def after_step(self) -> None:
        """A scaler has been updated, which is the end of any step that it took."""


class _Thread(threading.local):
    is_unclaimed = False
    """Whether a backward has been offered already. `Tensor.backward` calls the other one."""


_loops: list[weakref.ref[Claimant]] = []
"""Its optimizers keep a loop alive."""
_thread = _Thread()


def join(loop: Claimant, patches: Patches) -> None:
    """Offer things to `loop` until `patches` closes, or it is collected."""
    own, link = Patches(), weakref.ref(loop)
    own.share(_patch_torch)
    _loops.append(link)
    own.on_close(_loops.remove, link)
    patches.on_close(weakref.finalize(loop, own.close))


def _patch_torch(patches: Patches) -> None:
    def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        patches.wrap(owner, name, torch.compiler.disable(wrapper))

    wrap(Tensor, "backward", _tensor_backward)
    wrap(torch.autograd, "backward", _autograd_backward)
    methods = {"scale": _scale, "unscale_": _unscale, "step": _step, "update": _update}
    for cls in _family_of(GradScaler):
        for name in methods.keys() & vars(cls).keys():
            wrap(cls, name, methods[name])


def _family_of(cls: type) -> set[type]:
    """`ShardedGradScaler` has methods that do not call its parent's."""
    return {cls}.union(*map(_family_of, cls.__subclasses__()))


def _live_loops() -> list[Claimant]:
    if is_replaying() or in_backward():
        return []
    return [loop for link in tuple(_loops) if (loop := link()) is not None]


def _idle_loops() -> list[Claimant]:
    return [loop for loop in _live_loops() if not loop.is_busy]


def _tensor_backward(original: Any, root: Tensor, /, *args: Any, **kwargs: Any) -> None:
    options = dict(zip(_OPTIONS, args, strict=False)) | kwargs
    _offer([root], options, partial(original, root, *args, **kwargs))


def _autograd_backward(original: Any, /, tensors: Any, *args: Any, **kwargs: Any) -> None:
    names = ("grad_tensors", "retain_graph", "create_graph", "grad_variables", "inputs")
    options = dict(zip(names, args, strict=False)) | kwargs
    options["gradient"] = options.pop("grad_tensors", None)
    roots = tensors if isinstance(tensors, list | tuple) else [tensors]
    _offer(roots, options, partial(original, tensors, *args, **kwargs))


def _offer(roots: Sequence[Any], options: dict[str, Any], as_stock: Callable[[], None]) -> None:
    """A loop that claims it calls `backward` in turn, and so offers it to the others."""
    if _thread.is_unclaimed:
        return as_stock()
    given = {name: value for name, value in options.items() if value is not None}
    if not given.get("create_graph"):
        given.pop("create_graph", None)
    loops = _idle_loops()
    root = _as_one(roots, given) if loops else None
    if root is not None and any(loop.backward(root, given) for loop in loops):
        return None
    _thread.is_unclaimed = True
    try:
        return as_stock()
    finally:
        _thread.is_unclaimed = False


def _as_one(roots: Sequence[Any], options: dict[str, Any]) -> Tensor | None:
    """Return None for what is no loss. Its gradients are checked at the step."""
    has_graphs = all(isinstance(each, Tensor) and each.requires_grad for each in roots)
    if not (roots and has_graphs) or values_are_out_of_reach(roots[0].device.type):
        return None
    if "gradient" in options or options.keys() - _OPTIONS or any(t.numel() != 1 for t in roots):
        return None
    with torch.enable_grad():
        total: Tensor = sum(roots[1:], roots[0])
    return total


def _scale(original: Any, scaler: GradScaler, /, *args: Any, **kwargs: Any) -> Any:
    result = original(scaler, *args, **kwargs)
    if scaler.is_enabled():
        scalers.mark(result, scaler)
    return result


def _owner_of(scaler: GradScaler, optimizer: Optimizer) -> Claimant | None:
    """A scaler that is off only calls `optimizer.step`."""
    loops = _live_loops() if scaler.is_enabled() else ()
    return next((loop for loop in loops if loop.has(optimizer)), None)


def _unscale(original: Any, scaler: GradScaler, /, optimizer: Optimizer) -> Any:
    unscale, loop = partial(original, scaler, optimizer), _owner_of(scaler, optimizer)
    return unscale() if loop is None else loop.unscale_by(optimizer, unscale)


def _step(
    original: Any, scaler: GradScaler, /, optimizer: Optimizer, *args: Any, **kwargs: Any
) -> Any:
    step = partial(original, scaler, optimizer, *args, **kwargs)
    loop = _owner_of(scaler, optimizer)
    return step() if loop is None or loop.is_busy else loop.step_by(scaler, optimizer, step)


def _update(original: Any, scaler: GradScaler, /, new_scale: Any = None) -> Any:
    loops = _idle_loops()
    ours = [value for loop in loops if (value := loop.scale_to_set(scaler)) is not None]
    if new_scale is None and ours:
        new_scale = min(ours)
    result = original(scaler) if new_scale is None else original(scaler, new_scale)
    for loop in loops:
        loop.after_step()
    return result
