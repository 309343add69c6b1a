"""Which modules are protected already. Two guards would undo each other's promotions."""

import weakref
from collections.abc import Collection
from typing import Protocol

from torch import nn


class Claim(Protocol):
    """Something that has attached itself to modules."""

    def holds(self, module: nn.Module) -> bool: ...

    def give_way(self, modules: Collection[nn.Module], to_training: bool) -> None:
        """A newer guard has taken `modules`. Let go of those that it will look after."""


_claims: weakref.WeakSet[Claim] = weakref.WeakSet()


def add(claim: Claim) -> None:
    """It counts until it is collected."""
    _claims.add(claim)


def is_held(module: nn.Module) -> bool:
    return any(claim.holds(module) for claim in list(_claims))


def take_over(modules: Collection[nn.Module], to_training: bool) -> None:
    for claim in list(_claims):
        claim.give_way(modules, to_training)
