"""Make a model enter mixed precision by itself, as the users of Accelerate and DeepSpeed expect."""

import copy
import operator
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, Self, SupportsIndex

import torch
from torch import nn

from precision_plugin.base import stand_ins
from precision_plugin.base.patches import Patches
from precision_plugin.base.torch_internals import (
    CALL_SLOT,
    Interceptor,
    call_impl,
    intercept_late_wrappers,
)
from precision_plugin.diagnosis.sites import in_backward
from precision_plugin.drivers.user_loop.loop import UserLoop
from precision_plugin.numerics import weight_cache
from precision_plugin.numerics.masters import HALF, has_masters
from precision_plugin.numerics.wrappers import (
    ALL_HALF,
    autocast,
    cast,
    in_mixed_precision,
    wrapper_behind,
)

_METHODS = ("forward", "generate")


def attach(patches: Patches, module: nn.Module, loop: UserLoop, widen: bool = True) -> None:
    """Attach until `patches` closes. With `widen`, half outputs are returned as fp32."""
    narrow = HALF if widen else ()
    patches.share(intercept_late_wrappers)
    patches.on_close(detach, module)
    if isinstance(call := vars(module).get(CALL_SLOT), _Call) and call.module is not module:
        detach(module)  # a shallow copy, as regional compilation makes, has the original's
    if not isinstance(vars(module).get(CALL_SLOT), _Call):
        vars(module)[CALL_SLOT] = _Call(module, loop, narrow)
        vars(module)["compile"] = stand_ins.Attachment(_compile, module)
        stand_ins.filter_copies(module)
        for name in filter(partial(hasattr, module), _METHODS):
            vars(module)[name] = _Method(module, name, loop, narrow)


def detach(module: nn.Module) -> None:
    if isinstance(call := vars(module).get(CALL_SLOT), _Call):
        _put_back(module, CALL_SLOT, call.previous)
        del vars(module)["compile"]
        stand_ins.stop_filtering(module)
    for name in _METHODS:
        # A promotion's wrapper may stand in front of it.
        holder, key = vars(module), name
        while (found := holder.get(key)) is not None and not isinstance(found, _Method):
            holder, key = getattr(wrapper_behind(found) or found, "__dict__", {}), "previous"
        if found is not None and holder is vars(module):
            _put_back(module, name, found.previous)
        elif found is not None:
            holder[key] = found.previous


def came_from_a_model(error: BaseException) -> bool:
    """Whether it was raised within a method that enters mixed precision."""
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_code is _Method.__call__.__code__ for frame, _ in frames)


def _compile(module: nn.Module, /, *args: Any, **kwargs: Any) -> None:
    """`module.compile()` takes the slot that we are in. Stay in front of what it puts there."""
    call = vars(module).get(CALL_SLOT)
    type(module).compile(module, *args, **kwargs)
    if isinstance(call, _Call) and vars(module)[CALL_SLOT] is not call:
        call.previous, vars(module)[CALL_SLOT] = vars(module)[CALL_SLOT], call


def _put_back(module: nn.Module, name: str, previous: Any) -> None:
    del vars(module)[name]
    if previous is not None:
        vars(module)[name] = previous


def _is_outermost(loop: UserLoop) -> bool:
    """It is not, in a replay, a recomputation or a call that is already watched."""
    return not loop.runtime.precision.depth and not in_backward()


def _is_redirected(module: nn.Module) -> bool:
    """Whether `forward` has been replaced since we were attached, and not just decorated."""
    forward = vars(module).get("forward")
    while forward is not None and not isinstance(forward, _Method):
        promotion = wrapper_behind(forward)
        forward = promotion.previous if promotion else getattr(forward, "__wrapped__", None)
    return forward is None


class _Call(Interceptor):
    """Stands in for `module(...)`, so that the whole call, with its hooks, can be replayed."""

    def __init__(self, module: nn.Module, loop: UserLoop, narrow: tuple[torch.dtype, ...]) -> None:
        self.module, self.loop, self.narrow = module, loop, narrow
        self.previous = vars(module).get(CALL_SLOT)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        runtime, call = self.loop.runtime, self.previous or call_impl(self.module)
        if torch.compiler.is_compiling() or self._runs_loss_code():
            return call(*args, **kwargs)
        if _is_outermost(self.loop):
            return self._watched(self.module, *args, **kwargs)
        with nullcontext() if in_mixed_precision(runtime.tree.device.type) else runtime.autocast():
            return call(*args, **kwargs)

    def outside(self, wrapper: nn.Module) -> Callable[..., Any] | None:
        return partial(self._watched, wrapper) if _is_outermost(self.loop) else None

    def _runs_loss_code(self) -> bool:
        """TRL puts its loss code in place of `forward` for one call, to run it inside DDP.

        Accelerate's autocast is a part of `forward`, so it goes too, unlike DeepSpeed's. Masters
        keep it, since they stand for weights that would have computed in half without it.
        """
        return bool(self.narrow) and _is_redirected(self.module) and not has_masters(self.module)

    def _watched(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        with self.loop.autocast():  # its watcher takes the call, and passes it back
            return module(*args, **kwargs)


class _Method:
    """Stands in for a method that is called directly. In a copy of the model it has no loop.

    Like Accelerate's own autocast, it is in a deep copy and not in a pickle, unless a promotion
    needs it there.
    """

    loop: UserLoop | None = None
    had_promotions = True
    """When the copy was made."""

    def __init__(
        self, module: nn.Module, name: str, loop: UserLoop, narrow: tuple[torch.dtype, ...]
    ) -> None:
        self.module, self.name, self.narrow = module, name, narrow
        self.previous: Callable[..., Any] | None = vars(module).get(name)
        self.loop = loop
        regions = loop.runtime.regions
        as_found = loop.runtime.settings.as_found and not has_masters(module)
        self.precision = regions.tree.device.type, ALL_HALF if as_found else regions.dtype

    @property
    def __wrapped__(self) -> Any:
        """`inspect.signature` follows it."""
        own = getattr(type(self.module), self.name, None)
        return self.previous or (
            own.__get__(self.module) if own else self.module.__getattr__(self.name)
        )

    def _original(self, /, *args: Any, **kwargs: Any) -> Any:
        """torch 2.11 cannot compile `__wrapped__`."""
        if self.previous is None and self.name == "forward":
            return type(self.module).forward(self.module, *args, **kwargs)
        return (self.previous or self.__wrapped__)(*args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        promoted = self.loop.runtime.regions.has_promotions if self.loop else self.had_promotions
        return vars(self) | {"loop": None, "had_promotions": promoted}

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        memo[id(self)] = twin = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(self.__getstate__(), memo))
        return twin

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        if self.__getstate__()["had_promotions"]:
            return super().__reduce_ex__(protocol)
        if self.previous is None and hasattr(type(self.module), self.name):
            return getattr, (self.module, self.name)  # the module has no attributes by then
        return operator.getitem, ([self.__wrapped__], 0)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        loop = None if torch.compiler.is_compiling() else self.loop
        if loop is None:
            return cast(self._run(None, args, kwargs), self.narrow, torch.float32)
        with weight_cache.switched(loop.runtime.precision.cache_enabled):
            return cast(self._run(loop, args, kwargs), self.narrow, torch.float32)

    def _run(self, loop: UserLoop | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if in_mixed_precision(self.precision[0]):
            return self._original(*args, **kwargs)
        with self._autocast(loop):
            # A promotion's wrapper in front of this has stood aside, for want of autocast.
            front: Any = vars(self.module).get(self.name)
            method = front if wrapper_behind(front) else self._original
            return method(*args, **kwargs)

    def _autocast(self, loop: UserLoop | None) -> AbstractContextManager[Any]:
        if loop is not None and _is_outermost(loop):
            return loop.autocast()
        return autocast(*self.precision)
