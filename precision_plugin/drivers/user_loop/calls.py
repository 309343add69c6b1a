"""Intercept the outermost calls of modules, where the user's own code does the calling."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from precision_plugin.diagnosis.sites import in_backward
from precision_plugin.drivers.user_loop.call_healer import Call, CallHealer
from precision_plugin.isolation import undo
from precision_plugin.numerics.wrappers import in_mixed_precision
from precision_plugin.runtime.compiled import CALL_SLOT, Interceptor, intercept_late_wrappers
from precision_plugin.runtime.runtime import Runtime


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


class CallWatcher:
    """Watches the outermost calls of modules, for the length of `watching()` only."""

    def __init__(self, runtime: Runtime, on_call: Callable[[Call, Any], Any] | None = None) -> None:
        """`on_call` is given each call with its output, and returns the output."""
        self.runtime = runtime
        self.active = False
        self.is_paused = False
        self._on_call = on_call
        self._listed: dict[nn.Module, _Slot] = {}
        self._listed_for: object = None
        self._displaced: dict[nn.Module, Any] = {}
        self.healer = CallHealer(runtime)

    @contextmanager
    def watching(self) -> Iterator[None]:
        outermost = not self.active
        with self.runtime.autocast():
            try:
                if outermost:
                    self.active = True
                    self.runtime.patches.share(intercept_late_wrappers)
                    self._attach(self._targets())
                yield
            finally:
                if outermost:
                    self.active = False
                    self._detach(list(self._displaced))

    @contextmanager
    def paused(self, modules: Iterable[nn.Module] = ()) -> Iterator[None]:
        """Let calls through. `modules` are left as the user built them, and so cost nothing."""
        targets = [module for module in modules if module in self._displaced]
        self._detach(targets)
        was_paused, self.is_paused = self.is_paused, True
        try:
            yield
        finally:
            self.is_paused = was_paused
            self._attach(targets)

    def _targets(self) -> list[nn.Module]:
        """Any module may be the outermost call: `generate` calls the encoder, for one."""
        tree, watch_roots = self.runtime.tree, self.runtime.host.roots_are_replayable
        if self._listed_for != (tree.wrappers, watch_roots):  # a refresh makes new wrappers
            found = dict.fromkeys(m for root in tree.tops.values() for m in tree.subtree(root))
            # Inside DDP's wrapper a call is one rank's own business, and can be replayed alone.
            unwatched = [*tree.wrappers.ddp, *(() if watch_roots else tree.roots.values())]
            watched = (m for m in found if m not in unwatched and not undo.is_metric(m))
            self._listed = {module: _Slot(self.call, module) for module in watched}
            self._listed_for = tree.wrappers, watch_roots
        return list(self._listed)

    def _attach(self, modules: list[nn.Module]) -> None:
        for module in modules:
            self._displaced[module] = vars(module).get(CALL_SLOT)
            vars(module)[CALL_SLOT] = self._listed[module]

    def _detach(self, modules: list[nn.Module]) -> None:
        for module in modules:
            vars(module).pop(CALL_SLOT, None)
            if (before := self._displaced.pop(module)) is not None:
                vars(module)[CALL_SLOT] = before

    def call(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """Call a module, which need not be in the tree, and heal the call if it fails."""
        if self.is_paused:
            return (self._displaced.get(module) or module._call_impl)(*args, **kwargs)
        subtree = self.runtime.tree.subtree(module)
        with self.paused(subtree):
            if in_backward() or not in_mixed_precision(self.runtime.tree.device.type):
                return module(*args, **kwargs)
            call, output = self.healer.run(module, args, kwargs)
            return output if self._on_call is None else self._on_call(call, output)
