"""Take the outermost calls of modules, where the user's own code does the calling."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn

from precision_plugin.base import stand_ins
from precision_plugin.base.model import ModelTree
from precision_plugin.base.patches import Patches
from precision_plugin.base.torch_internals import in_backward
from precision_plugin.calls.gate import CallGate, Proceed
from precision_plugin.numerics.wrappers import in_mixed_precision
from precision_plugin.replay.undo import is_metric

T = TypeVar("T")

OnCall = Callable[[nn.Module, Any, dict[str, Any]], Any]


class CallWatcher:
    """Has a slot in every module between `start` and `stop`, since any may be the outermost.

    `generate` calls the encoder, for one. Within a call the slots are taken out again, so that its
    modules are as the user built them, and cost nothing.
    """

    def __init__(
        self,
        tree: ModelTree,
        patches: Patches,
        on_call: OnCall,
        admits: Callable[[], bool] | None = None,
    ) -> None:
        """`on_call` makes a call that has been taken. By default those in mixed precision are."""
        self._tree, self._patches, self._on_call = tree, patches, on_call
        self._admits = admits or self._is_in_mixed_precision
        self.is_watching = False
        self.is_paused = False
        """Whether calls are let through, as in a backward, a replay or a call that was taken."""
        self._all: stand_ins.Bulk | None = None
        self._below: dict[nn.Module, stand_ins.Bulk] = {}
        self._listed_for: tuple[object, bool] | None = None

    @property
    def is_out_of_date(self) -> bool:
        return self._listed_for is None or self._listed_for[0] is not self._tree.wrappers

    def start(self, watch_roots: bool) -> None:
        listed_for = self._tree.wrappers, watch_roots  # a refresh makes new wrappers
        if self._all is None or self._listed_for != listed_for:
            self._all = CallGate(self, self._patches).for_a_while(self._watched(watch_roots))
            self._below, self._listed_for = {}, listed_for
        self._all.attach()
        self.is_watching = True

    def stop(self) -> None:
        assert self._all is not None
        self.is_watching = False
        self._all.detach()

    def unwatched(self, function: Callable[..., T], /, *args: Any) -> T:
        was_paused, self.is_paused = self.is_paused, True
        try:
            return function(*args)
        finally:
            self.is_paused = was_paused

    def within(self, module: nn.Module, function: Callable[..., T], /, *args: Any) -> T:
        """Call `function`, which calls `module`, with the slots of that module out of the way."""
        if self._all is None or not self.is_watching:
            return self.unwatched(function, *args)
        if module not in self._below:
            self._below[module] = self._all.among(self._tree.subtree(module))
        below = self._below[module]
        below.detach()
        try:
            return self.unwatched(function, *args)
        finally:
            below.attach()

    def take(self, module: nn.Module, proceed: Proceed, args: Any, kwargs: dict[str, Any]) -> Any:
        if torch.compiler.is_compiling() or self.is_paused or not self._admits():
            return proceed(*args, **kwargs)
        return self.within(module, self._on_call, module, args, kwargs)

    def take_compiled(self, module: nn.Module, wrapper: nn.Module) -> Proceed | None:
        if torch.compiler.is_compiling() or self.is_paused or not self._admits():
            return None
        return lambda *args, **kwargs: self.within(wrapper, self._on_call, wrapper, args, kwargs)

    def _is_in_mixed_precision(self) -> bool:
        return not in_backward() and in_mixed_precision(self._tree.device.type)

    def _watched(self, watch_roots: bool) -> list[nn.Module]:
        tree = self._tree
        found = dict.fromkeys(each for top in tree.tops.values() for each in tree.subtree(top))
        # Inside DDP's wrapper a call is one rank's own business, and can be replayed alone.
        unwatched = [*tree.wrappers.ddp, *(() if watch_roots else tree.roots.values())]
        return [each for each in found if each not in unwatched and not is_metric(each)]
