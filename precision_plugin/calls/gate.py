"""Take the calls of modules, and hand them to whoever asked for them.

[Note: taking a call]
Hooks cannot make a call again, or replace one that raised. So a `CallGate` puts a slot in the
attribute that `module.compile()` uses, which `Module.__call__` defers to. Its handler is given the
whole call, hooks and all, and what to call to go on with it. Several gates may be on one module,
the newest in front: see [Note: stand-ins].

`torch.compile` reaches past a slot in three ways, and each has an answer here:

    module.compile() overwrites it      `compile_behind` puts it back in front
    torch.compile(module) wraps it      the wrapper's call goes to `Handler.take_compiled`
    a graph traces through it           the handler sees `is_compiling()`, and steps aside

A direct call of a method, such as `forward` or `generate`, passes no slot. It needs a stand-in.
"""

import inspect
import threading
from collections.abc import Callable, Collection, Iterable
from typing import Any, Protocol

import torch
from torch import nn

from precision_plugin.base import stand_ins
from precision_plugin.base.model import unwrap
from precision_plugin.base.patches import Patches
from precision_plugin.base.stand_ins import StandIn
from precision_plugin.base.torch_internals import CALL_SLOT, never_compile_alone

Proceed = Callable[..., Any]


class Handler(Protocol):
    """What a gate hands calls to."""

    def take(self, module: nn.Module, proceed: Proceed, args: Any, kwargs: dict[str, Any]) -> Any:
        """Return the call's output. `proceed(*args, **kwargs)` is the call without this gate."""

    def take_compiled(self, module: nn.Module, wrapper: nn.Module) -> Proceed | None:
        """Return what takes the call of a compiled wrapper around `module`, if anything should."""


class MethodStandIn(StandIn):
    """Takes direct calls of a method."""

    __slots__ = ()

    def go_inert(self) -> None:
        """Its gate has let go of the module, but another library's wrapper may still call it."""
        raise NotImplementedError


class Nesting(threading.local):
    """Whether this thread is within a call that has been taken, so that the gate can be passed."""

    def __init__(self, inside: bool = False) -> None:
        self.inside = inside


ALWAYS_PASS = Nesting(inside=True)


class CallGate:
    """Routes the calls of some modules to one handler, until it or its `patches` is closed."""

    def __init__(
        self,
        handler: Handler,
        patches: Patches,
        *,
        for_training: bool = True,
        nesting: Nesting | None = None,
    ) -> None:
        """With `nesting`, the calls inside one that has been taken never reach the handler."""
        self.handler, self.for_training, self.nesting = handler, for_training, nesting
        self._slots: dict[nn.Module, _Slot] = {}
        self._methods: dict[nn.Module, list[tuple[str, MethodStandIn]]] = {}
        patches.share(_take_compiled_wrappers)

    @property
    def modules(self) -> Collection[nn.Module]:
        return self._slots.keys()

    def route(self, module: nn.Module) -> None:
        """Take `module(...)`. A TorchScript module has no slot, and is passed over."""
        if module not in self._slots and not isinstance(module, torch.jit.ScriptModule):
            self._slots[module] = slot = _Slot(self, module)
            stand_ins.attach(module, CALL_SLOT, slot)

    def route_method(self, module: nn.Module, key: str, stand_in: MethodStandIn) -> None:
        """Also take a method of a routed module, and keep the slot through `module.compile()`."""
        self._methods.setdefault(module, []).append((key, stand_in))
        stand_ins.attach(module, key, stand_in)
        if inspect.isfunction(type(module).compile):
            vars(module)["compile"] = stand_ins.Attachment(compile_behind, module)
        stand_ins.filter_copies(module)

    def for_a_while(self, modules: Iterable[nn.Module]) -> stand_ins.Bulk:
        """Return slots that the caller attaches and detaches, so that they cost nothing between."""
        return stand_ins.Bulk(CALL_SLOT, {module: _Slot(self, module) for module in modules})

    def release(self, module: nn.Module) -> None:
        """Let go of a module, or of a shallow copy, which has the stand-ins of its original."""
        for slot in [each for each in _slots_of(module) if each.gate is self]:
            stand_ins.detach(module, CALL_SLOT, slot)
            for key, stand_in in self._methods.get(slot.module, ()):
                stand_ins.detach(module, key, stand_in)
        for key, stand_in in self._methods.pop(module, ()):
            stand_ins.detach(module, key, stand_in)
            stand_in.go_inert()
        if module in self._slots:
            self._slots.pop(module).nesting = ALWAYS_PASS
        is_ours = getattr(vars(module).get("compile"), "func", None) is compile_behind
        if is_ours and not _slots_of(module):
            del vars(module)["compile"]
        stand_ins.stop_filtering(module)

    def close(self) -> None:
        for module in list(self._slots):
            self.release(module)


class _Slot(StandIn):
    """Stands in for `module(...)`."""

    __slots__ = ("gate", "handler", "module", "nesting", "previous")

    def __init__(self, gate: CallGate, module: nn.Module) -> None:
        self.gate, self.handler, self.nesting = gate, gate.handler, gate.nesting
        self.module, self.previous = module, None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        proceed = self.previous or self.module._call_impl
        if self.nesting is not None and self.nesting.inside:
            return proceed(*args, **kwargs)
        return self.handler.take(self.module, proceed, args, kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy gets None, also of an RNN or a `LightningModule`, which would keep the slot."""
        return type(None), ()


def gates_of(module: nn.Module) -> list[CallGate]:
    return [slot.gate for slot in _slots_of(module)]


def is_free(module: nn.Module) -> bool:
    """Whether neither a gate nor `module.compile()` has taken the module's call."""
    return vars(module).get(CALL_SLOT) is None


def compile_behind(module: nn.Module, /, *args: Any, **kwargs: Any) -> None:
    """Stands in for `module.compile()`."""
    with stand_ins.staying_in_front(module, CALL_SLOT):
        type(module).compile(module, *args, **kwargs)


def taker_of_compiled(wrapper: nn.Module) -> Proceed | None:
    """Return what takes the call of a compiled wrapper, by the gate in front of its module."""
    slot = vars(unwrap(wrapper)).get(CALL_SLOT)
    if not isinstance(slot, _Slot) or (slot.nesting is not None and slot.nesting.inside):
        return None
    return slot.handler.take_compiled(slot.module, wrapper)


def _slots_of(module: nn.Module) -> list[_Slot]:
    return [each for each in stand_ins.chain(module, CALL_SLOT) if isinstance(each, _Slot)]


def _take_compiled_wrappers(patches: Patches) -> None:
    """A model may be compiled after we were given it, as Fabric always does."""
    from torch._dynamo import OptimizedModule  # slow to import

    never_compile_alone(_Slot.__call__)
    patches.set(OptimizedModule, CALL_SLOT, _SlotOfWrappers())


class _SlotOfWrappers:
    """A property of the class, which gives way to an attribute of the instance."""

    def __get__(self, wrapper: nn.Module | None, owner: type) -> Proceed | None:
        return None if wrapper is None else taker_of_compiled(wrapper)
