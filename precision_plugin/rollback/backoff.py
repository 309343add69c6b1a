"""Scale the learning rate during an update only, so that no scheduler sees it or undoes it."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

_HOOK_ID = -1
"""A registered hook gets a new number each time, and a compiled step would be compiled again."""


@contextmanager
def backed_off(optimizers: Iterable[Optimizer], factor: float) -> Iterator[None]:
    with ExitStack() as stack:
        for optimizer in optimizers:
            rates = _Rates(optimizer, factor)
            stack.callback(rates.restore)
            # Innermost, since a schedule may itself be a hook.
            before: Any = optimizer._optimizer_step_pre_hooks
            after: Any = optimizer._optimizer_step_post_hooks
            before[_HOOK_ID], after[_HOOK_ID] = rates.lower, rates.restore
            after.move_to_end(_HOOK_ID, last=False)
            stack.callback(before.pop, _HOOK_ID, None)
            stack.callback(after.pop, _HOOK_ID, None)
        yield


class _Rates:
    """Lowers one optimizer's learning rates, and restores them."""

    def __init__(self, optimizer: Optimizer, factor: float) -> None:
        self._optimizer, self._factor = optimizer, factor
        self._true: list[tuple[dict[str, Any], Any]] = []

    def lower(self, *_: Any) -> None:
        self.restore()  # the hooks run twice where a step calls its parent's
        for group in self._optimizer.param_groups:
            if isinstance(rate := group.get("lr"), Tensor):
                # In place, for a compiled or captured step. Groups may share one tensor.
                if all(rate is not other["lr"] for other, _ in self._true):
                    self._true.append((group, rate.clone()))
                    rate.mul_(self._factor)
            elif rate is not None:
                self._true.append((group, rate))
                group["lr"] = rate * self._factor

    def restore(self, *_: Any) -> None:
        while self._true:
            group, rate = self._true.pop()
            group["lr"] = group["lr"].copy_(rate) if isinstance(rate, Tensor) else rate
