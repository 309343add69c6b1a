"""Scale the learning rate during an update only, so that no scheduler sees it or undoes it."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch.optim import Optimizer


@contextmanager
def backed_off(optimizers: Iterable[Optimizer], factor: float) -> Iterator[None]:
    with ExitStack() as stack:
        for optimizer in optimizers:
            rates = _Rates(optimizer, factor)
            stack.callback(rates.restore)
            # Innermost, since a schedule may itself be a hook.
            stack.enter_context(optimizer.register_step_pre_hook(rates.lower))
            after: Any = stack.enter_context(optimizer.register_step_post_hook(rates.restore))
            after.hooks_dict_ref().move_to_end(after.id, last=False)
        yield


class _Rates:
    def __init__(self, optimizer: Optimizer, factor: float) -> None:
        self._optimizer, self._factor = optimizer, factor
        self._true: list[tuple[dict[str, Any], Any]] = []

    def lower(self, *_: Any) -> None:
        self.restore()  # the hooks run twice where a step calls its parent's
        for group in self._optimizer.param_groups:
            if (rate := group.get("lr")) is not None:
                self._true.append((group, rate))
                group["lr"] = rate * self._factor

    def restore(self, *_: Any) -> None:
        while self._true:
            group, rate = self._true.pop()
            group["lr"] = rate
