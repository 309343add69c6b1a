"""Make a model enter mixed precision by itself, as the users of Accelerate and DeepSpeed expect.

`_Method` and `_compile` are in users' pickles, so they keep their names and their file.
"""

import copy
import operator
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, Self, SupportsIndex

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from typing_extensions import override

from precision_plugin.base import stand_ins
from precision_plugin.base.patches import NO_CONTEXT, Patches
from precision_plugin.base.torch_internals import (
    in_backward,
)
from precision_plugin.calls.gate import CallGate, MethodStandIn, Proceed, compile_behind, gates_of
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

_compile = compile_behind
"""Released pickles of a model find it under this name."""


def attach(patches: Patches, module: nn.Module, loop: UserLoop, widen: bool = True) -> None:
    """Attach until `patches` closes. With `widen`, half outputs are returned as fp32."""
    narrow, gates = HALF if widen else (), _gates_of_entries(module)
    patches.on_close(detach, module)
    if any(module in gate.modules for gate in gates):
        return
    for gate in gates:  # a shallow copy, as regional compilation makes, has the original's
        gate.release(module)
    gate = CallGate(_Entry(loop, widen), patches)
    gate.route(module)
    for name in filter(partial(hasattr, module), _METHODS):
        gate.route_method(module, name, _Method(module, name, loop, narrow))


def entrance_of(wrapped: nn.Module) -> nn.Module:
    """Inside DDP, so that the unwrapped model has it too, but outside what is compiled."""
    return wrapped.module if isinstance(wrapped, DistributedDataParallel) else wrapped


def detach(module: nn.Module) -> None:
    """This also has a copy of a model no longer enter mixed precision by itself."""
    for name in () if _gates_of_entries(module) else _METHODS:
        for method in [each for each in stand_ins.chain(module, name) if isinstance(each, _Method)]:
            stand_ins.detach(module, name, method)
    for gate in _gates_of_entries(module):
        gate.release(module)


def came_from_a_model(error: BaseException) -> bool:
    """Whether it was raised within a method that enters mixed precision."""
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_code is _Method.__call__.__code__ for frame, _ in frames)


def _gates_of_entries(module: nn.Module) -> list[CallGate]:
    return [gate for gate in gates_of(module) if isinstance(gate.handler, _Entry)]


def _is_outermost(loop: UserLoop) -> bool:
    """It is not, in a replay, a recomputation or a call that is already watched."""
    return not loop.run.precision.depth and not in_backward()


def _is_redirected(module: nn.Module) -> bool:
    """Whether `forward` has been replaced since we were attached, and not just decorated."""
    forward = vars(module).get("forward")
    while forward is not None and not isinstance(forward, _Method):
        promotion = wrapper_behind(forward)
        forward = promotion.previous if promotion else getattr(forward, "__wrapped__", None)
    return forward is None


class _Entry:
    """Takes `module(...)`, so that the whole call, with its hooks, can be replayed."""

    def __init__(self, loop: UserLoop, widens: bool) -> None:
        self._loop, self._widens = loop, widens

    def take(self, module: nn.Module, proceed: Proceed, args: Any, kwargs: dict[str, Any]) -> Any:
        run = self._loop.run
        if torch.compiler.is_compiling() or self._runs_loss_code(module):
            return proceed(*args, **kwargs)
        if _is_outermost(self._loop):
            return self._loop.call(module, args, kwargs)  # which comes back here, under autocast
        with NO_CONTEXT if in_mixed_precision(run.tree.device.type) else run.autocast():
            return proceed(*args, **kwargs)

    def take_compiled(self, module: nn.Module, wrapper: nn.Module) -> Proceed | None:
        if not _is_outermost(self._loop):
            return None
        return lambda *args, **kwargs: self._loop.call(wrapper, args, kwargs)

    def _runs_loss_code(self, module: nn.Module) -> bool:
        """TRL puts its loss code in place of `forward` for one call, to run it inside DDP.

        Accelerate's autocast is a part of `forward`, so it goes too, unlike DeepSpeed's. Masters
        keep it, since they stand for weights that would have computed in half without it.
        """
        return self._widens and _is_redirected(module) and not has_masters(module)


class _Method(MethodStandIn):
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
        self.previous: Callable[..., Any] | None = None
        self.loop = loop
        regions = loop.run.regions
        as_found = loop.run.settings.as_found and not has_masters(module)
        self.precision = regions.tree.device.type, ALL_HALF if as_found else regions.dtype

    @property
    @override
    def goes_into_copies(self) -> bool:
        return True

    @override
    def go_inert(self) -> None:
        self.had_promotions, self.loop = self.__getstate__()["had_promotions"], None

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
        promoted = self.loop.run.regions.has_promotions if self.loop else self.had_promotions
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
        cache_enabled = loop.run.precision.cache_enabled
        is_as_wanted = cache_enabled in (None, torch.is_autocast_cache_enabled())
        with NO_CONTEXT if is_as_wanted else weight_cache.switched(cache_enabled):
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
