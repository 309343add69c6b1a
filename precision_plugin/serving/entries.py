"""What is attached to a served model, so that its outermost calls come to the server.

`Forward`, `Fallback` and `compile_behind` are in users' pickles, so they keep their names and file.
"""

import functools
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch._dynamo.eval_frame import skip_code

from precision_plugin.base.stand_ins import Attachment, StandIn, filter_copies, stop_filtering
from precision_plugin.base.torch_internals import CALL_SLOT, Interceptor
from precision_plugin.numerics.wrappers import (
    autocast,
    forward_key,
    in_mixed_precision,
    put_back,
    wrapper_behind,
)
from precision_plugin.reporting import serving_messages
from precision_plugin.reporting.incidents import logger

Handler = Callable[[nn.Module, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
"""Is given a module, what calls it, and the arguments."""


class Nesting(threading.local):
    """Whether this thread is within a call that the server has taken."""

    def __init__(self, inside: bool = False) -> None:
        self.inside = inside


_DETACHED = Nesting(inside=True)


@dataclass
class Fallback:
    """Keeps a model's promotions in force where no server runs: in a graph, and in a copy."""

    device_type: str = "cpu"
    dtype: torch.dtype | None = None
    """What to autocast to, if anything."""
    unchecked: str | None = None
    """The model's class, if the user expects its calls to be checked."""
    has_promotions: bool = False

    def run(self, call: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if self.unchecked is not None and torch.compiler.is_dynamo_compiling():
            _warn_while_tracing(self.unchecked)
        if self.dtype is None or in_mixed_precision(self.device_type):
            return call(*args, **kwargs)
        with autocast(self.device_type, self.dtype):
            return call(*args, **kwargs)


def _warn_while_tracing(model: str) -> bool:
    """Dynamo runs this once, as plain Python, and leaves it out of the graph."""
    _warn_once(model)
    return True


torch.compiler.assume_constant_result(_warn_while_tracing)


@functools.cache
def _warn_once(model: str) -> None:
    logger.warning("%s", serving_messages.inside_compiled_function(model), extra={"own": True})


class Entries:
    """The entries of one server.

    Every module gets a `Slot`, since any may be the outermost: `generate` calls the encoder, and
    `vae.decode` the decoder. A model and its children also get a `Forward`, for a direct call of
    that method, and because `torch.compile` looks past the slot of a module that has none.
    """

    def __init__(self, handle: Handler) -> None:
        self.handle = handle
        self.nesting = Nesting()
        self._slots: dict[nn.Module, Slot] = {}
        self._forwards: dict[nn.Module, Forward] = {}

    def __contains__(self, module: nn.Module) -> bool:
        return module in self._slots

    def attach(self, module: nn.Module, fallback: Fallback, with_forward: bool) -> None:
        """Call while no promotion's wrapper is attached, as for `keep_only`."""
        if module in self._slots or isinstance(module, torch.jit.ScriptModule):
            return
        own = vars(module)
        own[CALL_SLOT] = self._slots[module] = Slot(module, self, fallback)
        if with_forward and type(module).forward is not nn.Module.forward:
            own[forward_key(module)] = self._forwards[module] = Forward(module, self, fallback)
            if type(module).compile is nn.Module.compile:
                own.setdefault("compile", Attachment(compile_behind, module))
            filter_copies(module)

    def keep_only(self, modules: Any) -> None:
        """Leave all other modules, or go inert where another library has wrapped us in turn."""
        for entries in (self._forwards, self._slots):
            for module in [each for each in entries if each not in modules]:
                entry, own = entries.pop(module), vars(module)
                entry.nesting, entry.handle = _DETACHED, None
                key = CALL_SLOT if isinstance(entry, Slot) else forward_key(module)
                if own.get(key) is entry:
                    put_back(module, key, entry.previous)
                if getattr(own.get("compile"), "func", None) is compile_behind:
                    del own["compile"]
                stop_filtering(module)

    def hidden_by(self, module: nn.Module) -> list[Any]:
        """Return what the entries of `module` stand in front of."""
        found = (self._slots.get(module), self._forwards.get(module))
        return [each.previous for each in found if each is not None]


class Slot(Interceptor):
    """Stands in for `module(...)`, so that the whole call, with its hooks, can be replayed."""

    __slots__ = ("fallback", "handle", "module", "nesting", "previous")

    is_for_training = False

    def __init__(self, module: nn.Module, entries: Entries, fallback: Fallback) -> None:
        self.module, self.fallback, self.nesting = module, fallback, entries.nesting
        self.handle: Handler | None = entries.handle
        self.previous = vars(module).get(CALL_SLOT)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call = self.previous or self.module._call_impl
        if self.nesting.inside:
            return call(*args, **kwargs)
        return _hand_over(self, call, args, kwargs)

    def outside(self, wrapper: nn.Module) -> Callable[..., Any] | None:
        if self.nesting.inside:
            return None
        return lambda *args, **kwargs: _hand_over(self, wrapper._call_impl, args, kwargs)


class Forward(StandIn):
    """Stands in for a module's `forward`. In a copy of a promoted model it has no server."""

    # With no `__dict__`, since `functools.wraps` would copy it to another library's wrapper.
    __slots__ = ("__weakref__", "fallback", "handle", "module", "nesting", "previous")

    def __init__(self, module: nn.Module, entries: Entries, fallback: Fallback) -> None:
        self.module, self.fallback, self.nesting = module, fallback, entries.nesting
        self.handle: Handler | None = entries.handle
        self.previous: Callable[..., Any] | None = vars(module).get(forward_key(module))
        if isinstance(self.previous, Forward) and self.previous.handle is None:
            self.previous = self.previous.previous  # a copy's, which this one replaces

    @property
    def __wrapped__(self) -> Any:
        """`inspect.signature` follows it."""
        return self.previous or type(self.module).forward.__get__(self.module)

    @property
    def goes_into_copies(self) -> bool:
        return self.nesting is not _DETACHED and self.fallback.has_promotions

    def __getstate__(self) -> dict[str, Any]:
        fallback = (
            replace(self.fallback, unchecked=None) if self.nesting is not _DETACHED else Fallback()
        )
        return {"module": self.module, "previous": self.previous, "fallback": fallback}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.module, self.previous = state["module"], state["previous"]
        self.fallback, self.nesting, self.handle = state["fallback"], Nesting(), None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.nesting.inside:
            return self._original(*args, **kwargs)
        if self.handle is None or torch.compiler.is_dynamo_compiling():
            fallback = self.fallback
            as_it_is = fallback.dtype is None or in_mixed_precision(fallback.device_type)
            return fallback.run(self._original if as_it_is else self._from_front, args, kwargs)
        return self.handle(self.module, self._from_front, args, kwargs)

    def _from_front(self, /, *args: Any, **kwargs: Any) -> Any:
        """A promotion's wrapper in front of this has stood aside, for want of autocast."""
        front: Any = vars(self.module).get(forward_key(self.module))
        return (front if wrapper_behind(front) else self._original)(*args, **kwargs)

    def _original(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.previous is None:
            return type(self.module).forward(self.module, *args, **kwargs)
        return self.previous(*args, **kwargs)


def _hand_over(slot: Slot, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    if torch.compiler.is_dynamo_compiling() or slot.handle is None:
        return slot.fallback.run(call, args, kwargs)
    return slot.handle(slot.module, call, args, kwargs)


def compile_behind(module: nn.Module, /, *args: Any, **kwargs: Any) -> None:
    """`module.compile()` takes the slot that we are in. Stay in front of what it puts there."""
    slot = vars(module).get(CALL_SLOT)
    type(module).compile(module, *args, **kwargs)
    if isinstance(slot, Slot):
        slot.previous, vars(module)[CALL_SLOT] = vars(module)[CALL_SLOT], slot


# After a graph break, this code would be compiled anew for each module, until dynamo gave up.
for _shared in (Slot.__call__, Forward.__call__, Forward._original):
    skip_code(_shared.__code__)
