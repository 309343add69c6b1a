"""Make a model enter mixed precision by itself, as the users of Accelerate and DeepSpeed expect."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn

from precision_plugin.guard import Guard
from precision_plugin.numerics.masters import HALF
from precision_plugin.numerics.wrappers import autocast, cast, in_mixed_precision, wrapper_behind
from precision_plugin.stepping.compiled import CALL_SLOT, Interceptor

_METHODS = ("forward", "generate")


def attach(module: nn.Module, guard: Guard, widen: bool = True) -> None:
    """With `widen`, half outputs are returned as fp32."""
    narrow = HALF if widen else ()
    if not isinstance(vars(module).get(CALL_SLOT), _Call):
        vars(module)[CALL_SLOT] = _Call(module, guard, narrow)
        vars(module)["compile"] = partial(_compile, module)
        for name in filter(partial(hasattr, module), _METHODS):
            vars(module)[name] = _Method(module, name, guard, narrow)


def detach(module: nn.Module) -> None:
    if isinstance(call := vars(module).get(CALL_SLOT), _Call):
        _put_back(module, CALL_SLOT, call.previous)
        del vars(module)["compile"]
    for name in _METHODS:
        # A promotion's wrapper may stand in front of it.
        holder, key = vars(module), name
        while (found := holder.get(key)) is not None and not isinstance(found, _Method):
            holder, key = getattr(wrapper_behind(found) or found, "__dict__", {}), "previous"
        if found is not None and holder is vars(module):
            _put_back(module, name, found.previous)
        elif found is not None:
            holder[key] = found.previous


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


def _is_outermost(guard: Guard) -> bool:
    """It is not, in a replay, a recomputation or a call that is already watched."""
    return not guard._run.depth and torch._C._current_autograd_node() is None


class _Call(Interceptor):
    """Stands in for `module(...)`, so that the whole call, with its hooks, can be replayed."""

    def __init__(self, module: nn.Module, guard: Guard, narrow: tuple[torch.dtype, ...]) -> None:
        self.module, self.guard, self.narrow = module, guard, narrow
        self.previous = vars(module).get(CALL_SLOT)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        run, call = self.guard._run, self.previous or self.module._call_impl
        if torch.compiler.is_compiling():
            return cast(call(*args, **kwargs), self.narrow, torch.float32)
        if _is_outermost(self.guard):
            return self._watched(self.module, *args, **kwargs)
        with nullcontext() if in_mixed_precision(run.tree.device.type) else run.autocast():
            return cast(call(*args, **kwargs), self.narrow, torch.float32)

    def outside(self, wrapper: nn.Module) -> Callable[..., Any] | None:
        return partial(self._watched, wrapper) if _is_outermost(self.guard) else None

    def _watched(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        with self.guard.autocast():  # its watcher takes the call, and passes it back
            return module(*args, **kwargs)


class _Method:
    """Stands in for a method that is called directly. In a copy of the model it has no guard."""

    def __init__(
        self, module: nn.Module, name: str, guard: Guard, narrow: tuple[torch.dtype, ...]
    ) -> None:
        self.module, self.name, self.narrow = module, name, narrow
        self.previous: Callable[..., Any] | None = vars(module).get(name)
        self.guard: Guard | None = guard
        self.precision = guard._run.tree.device.type, guard.dtype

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
        return vars(self) | {"guard": None}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if in_mixed_precision(self.precision[0]):
            return self._original(*args, **kwargs)
        eager = not torch.compiler.is_compiling()
        guard = self.guard if eager and self.guard and _is_outermost(self.guard) else None
        with guard.autocast() if guard else autocast(*self.precision):
            # A promotion's wrapper in front of this has stood aside, for want of autocast.
            front: Any = vars(self.module).get(self.name)
            method = front if wrapper_behind(front) else self._original
            return cast(method(*args, **kwargs), self.narrow, torch.float32)
