"""A framework's function as a module, so that a call of it can be watched and replayed whole."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from torch import nn

from precision_plugin.guard import Guard
from precision_plugin.stepping.supervisor import Supervisor


class FunctionCall(nn.Module):
    def __init__(
        self,
        run: Supervisor,
        model: nn.Module,
        function: Callable[..., Any],
        in_autocast: bool = True,
    ) -> None:
        """`function` calls `model`. If it is not `in_autocast`, the model enters that by itself."""
        super().__init__()
        self.model, self.function = model, function
        self.context = nullcontext if in_autocast else run.outside_autocast

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with self.context():
            return self.function(*args, **kwargs)

    def watched(self, guard: Guard, /, *args: Any, **kwargs: Any) -> Any:
        watcher = guard._loop.watcher
        if watcher._paused:  # in a replay, or in a call that is already watched
            return self(*args, **kwargs)
        with guard.autocast():
            return watcher._call(self, *args, **kwargs)
