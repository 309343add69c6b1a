"""Which guard a module belongs to. Two on one module would undo each other's promotions."""

import weakref
from collections.abc import Collection
from typing import Protocol

from torch import nn


class Owner(Protocol):
    """Something that has attached itself to modules."""

    def holds(self, module: nn.Module) -> bool: ...

    def give_way(self, modules: Collection[nn.Module], to_training: bool) -> None:
        """A newer guard has taken `modules`. Let go of those that it will look after."""


_owners: weakref.WeakSet[Owner] = weakref.WeakSet()
_any_was_used = False


def note_protected() -> None:
    """A guard has had a model to protect."""
    global _any_was_used
    _any_was_used = True


def any_was_protected() -> bool:
    """For the runner of unmodified scripts, which must not be idle in silence."""
    return _any_was_used


def add(owner: Owner) -> None:
    """It counts until it is collected."""
    _owners.add(owner)


def is_held(module: nn.Module) -> bool:
    return any(owner.holds(module) for owner in list(_owners))


def take_over(modules: Collection[nn.Module], to_training: bool, by: Owner | None = None) -> None:
    for owner in list(_owners):
        if owner is not by:
            owner.give_way(modules, to_training)
