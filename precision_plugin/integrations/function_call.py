"""A framework's function as a module, so that a call of it can be watched and replayed whole."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from torch import nn

from precision_plugin.drivers.user_loop.loop import UserLoop


class FunctionCall(nn.Module):
    """Has the model as its child, and the function that calls the model as its `forward`."""

    def __init__(
        self,
        loop: UserLoop,
        model: nn.Module,
        function: Callable[..., Any],
        in_autocast: bool = True,
    ) -> None:
        """If the function is not `in_autocast`, the model enters that by itself."""
        super().__init__()
        self.loop, self.model, self.function = loop, model, function
        self.context = nullcontext if in_autocast else loop.runtime.precision.outside_autocast

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with self.context():
            return self.function(*args, **kwargs)

    def watched(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.loop.watcher.is_paused:  # in a replay, or in a call that is already watched
            return self(*args, **kwargs)
        with self.loop.autocast():
            return self.loop.watcher.call(self, *args, **kwargs)
