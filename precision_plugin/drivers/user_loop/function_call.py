"""A framework's function as a module, so that a call of it can be watched and replayed whole."""

from collections.abc import Callable
from typing import Any

from torch import nn

from precision_plugin.calls.gate import Proceed
from precision_plugin.drivers.user_loop.loop import UserLoop
from precision_plugin.numerics.weight_cache import CacheState
from precision_plugin.numerics.wrappers import in_mixed_precision


class FunctionCall(nn.Module):
    """Has the model as its child, and the function that calls the model as its `forward`."""

    def __init__(
        self,
        loop: UserLoop,
        model: nn.Module,
        function: Callable[..., Any],
        in_autocast: bool = True,
    ) -> None:
        """If the function is not `in_autocast`, it runs in autocast only where its caller does."""
        super().__init__()
        self.loop, self.model, self.function = loop, model, function
        self.in_autocast = in_autocast
        self._outside: CacheState | None = None
        """The state of the latest caller, if the function is to run outside autocast."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._outside is None:
            return self.function(*args, **kwargs)
        # The contexts that watch this call must not keep the cache alive from one model call to
        # the next. See [Note: weight cache].
        with self.loop.run.precision.outside_autocast(), self._outside.restored():
            return self.function(*args, **kwargs)

    def watched(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.loop.watcher.is_paused:  # in a replay, or in a call that is already watched
            return self.function(*args, **kwargs)
        inside = self.in_autocast or in_mixed_precision(self.loop.run.tree.device.type)
        self._outside = None if inside else CacheState.now()
        return self.loop.call(self, args, kwargs)

    def take(self, module: nn.Module, proceed: Proceed, args: Any, kwargs: dict[str, Any]) -> Any:
        """As the handler of a gate, this makes the function the whole call of a module."""
        return self.watched(*args, **kwargs)

    def take_compiled(self, module: nn.Module, wrapper: nn.Module) -> None:
        return None
