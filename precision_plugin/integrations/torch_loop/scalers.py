"""Keep a run's loss scale in step with the user's `GradScaler`.

[Note: the user's scaler]
The scaler has the scale, and every backward runs at its value. The run's own copy follows it, and
keeps the history that tells a fault from an overflow. In a healthy run that is all.

A diagnosis may move the run's copy: up again after a fall that did no good, or down for a redo. The
gradients that the user sees stay at the scaler's value, which is what it will divide by. It is
given the new one at its next `update`.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from precision_plugin.base.patches import Patches
from precision_plugin.drivers.user_loop.loss_graph import linear_part
from precision_plugin.numerics.loss_scale import LossScale
from precision_plugin.training.counters import Counters

_KEY = "precision_plugin.scaler"


def mark(scaled: Any, scaler: GradScaler) -> None:
    """Note on the result of `scaler.scale` who made it."""
    for each in scaled if isinstance(scaled, list | tuple) else [scaled]:
        if isinstance(each, Tensor) and (node := each.grad_fn) is not None:
            metadata: Any = node.metadata
            metadata[_KEY] = scaler


def scaler_of(root: Tensor) -> GradScaler | None:
    """A scaled loss may have been divided, or added to another, before its backward."""
    found = (node.metadata.get(_KEY) for node in linear_part(root))
    return next(filter(None, found), None)


@contextmanager
def complex_as_real(optimizer: Optimizer) -> Iterator[None]:
    """A scaler has no kernel for complex gradients, so show it their real and imaginary parts."""

    def stand_in(weight: Tensor) -> Tensor:
        if not weight.is_complex() or weight.grad is None:
            return weight
        weight.grad = weight.grad.resolve_conj()
        pairs = torch.view_as_real(weight.detach())
        pairs.grad = torch.view_as_real(weight.grad)
        return pairs

    with Patches() as patches:
        groups = [
            {"params": list(map(stand_in, each["params"]))} for each in optimizer.param_groups
        ]
        patches.set(optimizer, "param_groups", groups)
        yield


@dataclass
class _Followed:
    """What the run knows of one scaler."""

    value: float
    """The scaler's own, when it was last read."""
    scale: LossScale
    """The run's copy. That of the scaler in use is in the counters instead."""
    to_set: float | None = None
    was_updated: bool = False
    """Whether `value` may be out of date."""


class Scalers:
    """A GAN may have one for each network. The run's scale is that of the latest backward."""

    def __init__(self, counters: Counters) -> None:
        self._counters = counters
        self._followed: weakref.WeakKeyDictionary[GradScaler, _Followed] = (
            weakref.WeakKeyDictionary()
        )
        self._in_use: tuple[GradScaler, _Followed] | None = None
        self._as_left = 1.0
        """The run's value as this left it. Any other is a diagnosis's doing."""

    @property
    def exist(self) -> bool:
        return self._in_use is not None

    def follow(self, scaler: GradScaler, value: float) -> None:
        """Call before a backward or a step with this scaler, which now has this value."""
        counters, followed = self._counters, self._followed.get(scaler)
        self._note_change()
        if followed is None:
            counters.begin_users_scale(value, scaler.get_growth_interval(), self._next_value)
            followed = self._followed[scaler] = _Followed(value, counters.scale)
        elif self._in_use is not None and self._in_use[0] is not scaler:
            counters.replace_scale(followed.scale)
        if value != counters.scale.value or value != followed.value:
            counters.replace_scale(counters.scale.moved_by_scaler(followed.value, value))
        followed.value = self._as_left = value
        followed.was_updated = False
        self._in_use = scaler, followed
        if len(self._followed) > 1:
            counters.lowest_of_scalers = min(each.value for each in self._followed.values())

    def last_read(self, scaler: GradScaler) -> float | None:
        followed = self._followed.get(scaler)
        return None if followed is None or followed.was_updated else followed.value

    def is_in_use(self, scaler: GradScaler) -> bool:
        return self._in_use is not None and self._in_use[0] is scaler

    def overrule(self) -> None:
        """The scaler has not seen this step's gradients, and so is to take the run's value."""
        self._note_change()
        if self._in_use is not None:
            followed = self._in_use[1]
            followed.to_set = followed.to_set or self._counters.scale.value

    def take_value_to_set(self, scaler: GradScaler) -> float | None:
        self._note_change()
        if (followed := self._followed.get(scaler)) is None:
            return None
        value, followed.to_set = followed.to_set, None
        followed.value, followed.was_updated = value or followed.value, True
        return value

    def _next_value(self, overflowed: bool) -> float:
        """What the scaler will make of a step. Its growth is seen at the next backward."""
        assert self._in_use is not None
        self._note_change()
        (scaler, followed), value = self._in_use, self._counters.scale.value
        if overflowed:
            value *= scaler.get_backoff_factor()
            followed.to_set = followed.to_set and value
        self._as_left = value
        return value

    def _note_change(self) -> None:
        if self._in_use is not None:
            followed, scale = self._in_use[1], self._counters.scale
            followed.scale = scale
            if scale.value != self._as_left:
                followed.to_set = self._as_left = scale.value
