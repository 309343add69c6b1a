"""Lower the learning rate during an update only, so that no scheduler sees it or undoes it.

It has no effect on an optimizer that ignores its `lr`.
"""

import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain, islice, repeat
from numbers import Real
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from precision_plugin.base.torch_internals import never_compile_from

_HOOK_ID = -1
"""A registered hook gets a new number each time, and a compiled step would be compiled again."""
_NUMBER = float, Tensor, Real


@contextmanager
def backed_off(
    optimizers: Iterable[Optimizer], factor: float, ceilings: Iterable[float] | None = None
) -> Iterator[None]:
    """Each group's rate is `factor * min(rate, ceiling)`. `ceilings` are in the groups' order."""
    remaining = chain(ceilings or (), repeat(math.inf))
    with ExitStack() as stack:
        for optimizer in optimizers:
            rates = _Rates(optimizer, factor, list(islice(remaining, len(optimizer.param_groups))))
            stack.callback(rates.restore)
            # Innermost, since a schedule may itself be a hook.
            before: Any = optimizer._optimizer_step_pre_hooks
            after: Any = optimizer._optimizer_step_post_hooks
            before[_HOOK_ID], after[_HOOK_ID] = rates.lower, rates.restore
            after.move_to_end(_HOOK_ID, last=False)
            stack.callback(before.pop, _HOOK_ID, None)
            stack.callback(after.pop, _HOOK_ID, None)
        yield


def scheduled_rates(optimizers: Iterable[Optimizer]) -> list[float]:
    """Return each group's own rate, even in a closure, which runs while the rates are lowered."""
    rates = []
    for optimizer in optimizers:
        hook: Any = getattr(optimizer, "_optimizer_step_pre_hooks", {}).get(_HOOK_ID)
        lowered = hook.__self__.true if hook else {}
        for group in optimizer.param_groups:
            rate = lowered.get(id(group), group.get("lr"))
            rates.append(float(rate) if isinstance(rate, _NUMBER) else 0.0)
    return rates


class _Rates:
    """Lowers one optimizer's learning rates, and restores them."""

    def __init__(self, optimizer: Optimizer, factor: float, ceilings: list[float]) -> None:
        self._optimizer, self._factor, self._ceilings = optimizer, factor, ceilings
        self.true: dict[int, Any] = {}
        """By the id of its group, each rate that is lowered now."""
        self._groups: list[dict[str, Any]] = []

    def lower(self, *_: Any) -> None:
        self.restore()  # the hooks run twice where a step calls its parent's
        groups = self._optimizer.param_groups
        self._groups = [group for group in groups if group.get("lr") is not None]
        for group in self._groups:  # first, since groups may share one tensor
            rate = group["lr"]
            self.true[id(group)] = rate.clone() if isinstance(rate, Tensor) else rate
        for group, ceiling in zip(groups, self._ceilings, strict=False):
            if (rate := self.true.get(id(group))) is not None:
                capped = rate.clamp(max=ceiling) if isinstance(rate, Tensor) else min(rate, ceiling)
                _set_rate(group, capped * self._factor)

    def restore(self, *_: Any) -> None:
        for group in self._groups:
            _set_rate(group, self.true[id(group)])
        self._groups, self.true = [], {}


# After the graph break in a compiled step, each would be compiled by itself, and for each group.
never_compile_from(_Rates.lower)
never_compile_from(_Rates.restore)


def _set_rate(group: dict[str, Any], rate: Any) -> None:
    """A tensor is written in place, for a compiled or captured step."""
    if isinstance(rate, Tensor):
        group["lr"].copy_(rate)  # a compiled assignment would also write back `capturable`
    else:
        group["lr"] = rate
