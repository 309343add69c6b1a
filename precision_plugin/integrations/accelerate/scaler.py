"""What an `Accelerator` has in place of its `GradScaler`, in every dtype."""

from collections.abc import Callable, Mapping
from typing import Any

from torch.optim import Optimizer

from precision_plugin.drivers.user_loop.loop import UserLoop
from precision_plugin.guard import guard_for
from precision_plugin.integrations import scaler_state
from precision_plugin.integrations.accelerate import compat

_KEY = "safe_precision"


class Scaler:
    """Accelerate sees that `step` left the optimizer alone, and holds the scheduler back."""

    def __init__(self, loop: UserLoop, accelerator: Any, tells_listeners: bool) -> None:
        """A Trainer tells them itself, once its scheduler has moved too."""
        self._accelerator, self._tells_listeners = accelerator, tells_listeners
        self._loop, self._guard = loop, guard_for(loop)

    def step(self, optimizer: Optimizer, closure: Callable[[], Any] | None = None) -> None:
        if closure is None:
            applied = self._loop.step(optimizer.step, optimizer=optimizer).applied
            if not (applied or self._loop.run.counters.last_was_undone):
                compat.note_overflow(self._accelerator, optimizer)
        elif not self._loop.step_with_closure(optimizer.step, closure, optimizer).applied:
            compat.note_skipped(self._accelerator, optimizer)

    def unscale_(self, optimizer: Optimizer) -> None:
        """`backward` has done it."""

    def update(self) -> None:
        """`step` has moved the scale."""
        if self._tells_listeners:
            self._loop.run.tell_listeners()

    def get_scale(self) -> float:
        return self._guard.loss_scale

    def state_dict(self) -> dict[str, Any]:
        """A stock scaler passes over the extra key."""
        return scaler_state.to_stock(self._loop.run) | {_KEY: self._guard.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if _KEY in state:
            self._guard.load_state_dict(state[_KEY])
        elif state:
            scaler_state.from_stock(self._loop.run, state)
