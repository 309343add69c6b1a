"""What is attached to a served model, so that its outermost calls come to the server.

`Forward`, `Fallback` and `compile_behind` are in users' pickles, so they keep their names and file.

A pickle or a copy of a served model keeps its promotions, and is not checked.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from typing_extensions import override

from precision_plugin.base import stand_ins
from precision_plugin.base.patches import Patches
from precision_plugin.base.stand_ins import (
    forward_key,
)
from precision_plugin.base.torch_internals import (
    call_impl,
    never_compile_alone,
)
from precision_plugin.calls import gate
from precision_plugin.calls.gate import ALWAYS_PASS, CallGate, MethodStandIn, Nesting, Proceed
from precision_plugin.numerics.wrappers import autocast, in_mixed_precision, wrapper_behind
from precision_plugin.reporting import serving_messages
from precision_plugin.reporting.incidents import logger

Serve = Callable[[nn.Module, Proceed, tuple[Any, ...], dict[str, Any]], Any]
"""Is given a module, what calls it, and the arguments."""

compile_behind = gate.compile_behind
"""Released pickles of a model find it under this name."""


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


class Entry:
    """Takes the calls of one model.

    Any of its modules may be the outermost: `generate` calls the encoder, and `vae.decode` the
    decoder. The model and its children also get a `Forward`, for a direct call of that method, and
    because `torch.compile` looks past the slot of a module that has none.
    """

    def __init__(self, serve: Serve, nesting: Nesting, patches: Patches) -> None:
        self.serve, self.nesting, self.fallback = serve, nesting, Fallback()
        self.gate = CallGate(self, patches, for_training=False, nesting=nesting)

    def attach(self, module: nn.Module, with_forward: bool) -> None:
        self.gate.route(module)
        has_forward = type(module).forward is not nn.Module.forward
        if with_forward and has_forward and module in self.gate.modules:
            key = forward_key(module)
            for stale in [
                each for each in stand_ins.chain(module, key) if isinstance(each, Forward)
            ]:
                stand_ins.detach(module, key, stale)  # it came with a copy of a served model
            self.gate.route_method(module, key, Forward(module, self))

    def take(self, module: nn.Module, proceed: Proceed, args: Any, kwargs: dict[str, Any]) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return self.fallback.run(proceed, args, kwargs)
        return self.serve(module, proceed, args, kwargs)

    def take_compiled(self, module: nn.Module, wrapper: nn.Module) -> Proceed:
        return lambda *args, **kwargs: self.take(module, call_impl(wrapper), args, kwargs)


class Forward(MethodStandIn):
    """Stands in for a module's `forward`. In a copy of a promoted model it has no server."""

    # With no `__dict__`, since `functools.wraps` would copy it to another library's wrapper.
    __slots__ = ("__weakref__", "fallback", "handle", "module", "nesting", "previous")

    def __init__(self, module: nn.Module, entry: Entry) -> None:
        self.module, self.fallback, self.nesting = module, entry.fallback, entry.nesting
        self.handle: Serve | None = entry.serve
        self.previous: Callable[..., Any] | None = None

    @override
    def go_inert(self) -> None:
        self.nesting, self.handle = ALWAYS_PASS, None

    @property
    def __wrapped__(self) -> Any:
        """`inspect.signature` follows it."""
        return self.previous or type(self.module).forward.__get__(self.module)

    @property
    @override
    def goes_into_copies(self) -> bool:
        return self.nesting is not ALWAYS_PASS and self.fallback.has_promotions

    def __getstate__(self) -> dict[str, Any]:
        fallback = (
            replace(self.fallback, unchecked=None)
            if self.nesting is not ALWAYS_PASS
            else Fallback()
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


never_compile_alone(Forward.__call__, Forward._original)
