"""Intercept the outermost calls of modules, where the user's own code does the calling."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import compress, repeat
from operator import is_not
from typing import Any

import torch
from torch import nn

from precision_plugin.base.torch_internals import CALL_SLOT, Interceptor, intercept_late_wrappers
from precision_plugin.diagnosis.sites import in_backward
from precision_plugin.drivers.user_loop.call import Call
from precision_plugin.drivers.user_loop.call_healer import CallHealer
from precision_plugin.numerics.wrappers import in_mixed_precision
from precision_plugin.replay import undo
from precision_plugin.training.run import Runtime


class _Slot(Interceptor):
    """Hands a module's call to the watcher."""

    __slots__ = ("call", "module")

    def __init__(self, call: Callable[..., Any], module: nn.Module) -> None:
        self.call, self.module = call, module

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.module._call_impl(*args, **kwargs)
        return self.call(self.module, *args, **kwargs)

    def outside(self, wrapper: nn.Module) -> Callable[..., Any]:
        return _Slot(self.call, wrapper)


class _Slots:
    """Those of some modules. The loops run in C, since there may be thousands in each step."""

    def __init__(self, slots: dict[nn.Module, _Slot], displaced: dict[nn.Module, Any]) -> None:
        """`displaced` has what was in each slot before ours, if anything was."""
        self.by_module, self._displaced = slots, displaced
        self._slots, self._dicts = list(slots.values()), list(map(vars, slots))

    def attach(self) -> None:
        found = map(dict.setdefault, self._dicts, repeat(CALL_SLOT), self._slots)
        for slot in compress(self._slots, map(is_not, found, self._slots)):
            own = vars(slot.module)
            self._displaced[slot.module], own[CALL_SLOT] = own[CALL_SLOT], slot

    def detach(self) -> None:
        deque(map(dict.pop, self._dicts, repeat(CALL_SLOT), repeat(None)), maxlen=0)
        for module in [each for each in self._displaced if each in self.by_module]:
            vars(module)[CALL_SLOT] = self._displaced.pop(module)

    def among(self, modules: Iterable[nn.Module]) -> "_Slots":
        return _Slots(
            {m: self.by_module[m] for m in modules if m in self.by_module}, self._displaced
        )


class CallWatcher:
    """Watches the outermost calls of modules, for the length of `watching()` only."""

    def __init__(self, runtime: Runtime, on_call: Callable[[Call, Any], Any] | None = None) -> None:
        """`on_call` is given each call with its output, and returns the output."""
        self.runtime = runtime
        self.active = False
        self.is_paused = False
        self._on_call = on_call
        self._displaced: dict[nn.Module, Any] = {}
        self._all = _Slots({}, self._displaced)
        self._below: dict[nn.Module, _Slots] = {}
        self._listed_for: object = None
        self.healer = CallHealer(runtime)

    @contextmanager
    def watching(self) -> Iterator[None]:
        outermost = not self.active
        with self.runtime.autocast():
            try:
                if outermost:
                    self.active = True
                    self.runtime.patches.share(intercept_late_wrappers)
                    self._list_slots()
                    self._all.attach()
                yield
            finally:
                if outermost:
                    self.active = False
                    self._all.detach()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Let calls through."""
        was_paused, self.is_paused = self.is_paused, True
        try:
            yield
        finally:
            self.is_paused = was_paused

    def _list_slots(self) -> None:
        """Any module may be the outermost call: `generate` calls the encoder, for one."""
        tree, watch_roots = self.runtime.tree, self.runtime.host.roots_are_replayable
        if self._listed_for != (tree.wrappers, watch_roots):  # a refresh makes new wrappers
            found = dict.fromkeys(m for root in tree.tops.values() for m in tree.subtree(root))
            # Inside DDP's wrapper a call is one rank's own business, and can be replayed alone.
            unwatched = [*tree.wrappers.ddp, *(() if watch_roots else tree.roots.values())]
            watched = (m for m in found if m not in unwatched and not undo.is_metric(m))
            self._all = _Slots({each: _Slot(self.call, each) for each in watched}, self._displaced)
            self._below, self._listed_for = {}, (tree.wrappers, watch_roots)

    def call(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """Call a module, which need not be in the tree, and heal the call if it fails."""
        if self.is_paused:
            return (self._displaced.get(module) or module._call_impl)(*args, **kwargs)
        if module not in self._below:
            self._below[module] = self._all.among(self.runtime.tree.subtree(module))
        # Within the call, its modules are as the user built them, and so cost nothing.
        below = self._below[module] if self.active else self._all.among(())
        below.detach()
        self.is_paused = True
        try:
            if in_backward() or not in_mixed_precision(self.runtime.tree.device.type):
                return module(*args, **kwargs)
            call, output = self.healer.run(module, args, kwargs)
            return output if self._on_call is None else self._on_call(call, output)
        finally:
            self.is_paused = False
            below.attach()
