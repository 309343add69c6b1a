"""Shallow copies of containers and of objects' attributes, and how to go back to them."""

import functools
from collections.abc import Iterator, Mapping, MutableMapping
from types import MemberDescriptorType
from typing import Any


def attributes_of(value: Any) -> list[MutableMapping[str, Any]]:
    """Return live views of an object's `__dict__` and `__slots__`, where it has them."""
    own, cls = getattr(value, "__dict__", None), type(value)
    views: list[MutableMapping[str, Any]] = [own] if isinstance(own, dict) else []
    if views and own is value:  # as in the usual AttrDict
        return []
    slots = _slots_of(cls)  # type: ignore[arg-type]
    return [*views, _Slots(value, slots)] if slots else views


def shallow_copy(live: Any) -> Any:
    if type(live) is dict:
        return live.copy()
    return dict(live.items()) if isinstance(live, Mapping) else list(live)


def differs(live: Any, saved: Any) -> bool:
    """Whether a container holds other objects than its shallow copy does."""
    if len(live) != len(saved):
        return True
    if isinstance(saved, dict):
        return any(key not in live or live[key] is not member for key, member in saved.items())
    if isinstance(live, set):
        return not live.issuperset(saved)
    return any(now is not then for now, then in zip(live, saved, strict=True))


def refill(live: Any, saved: Any) -> None:
    """Make a container hold what its shallow copy does, in the same order."""
    if differs(live, saved):
        live.clear()
        if isinstance(saved, dict):
            for key, member in saved.items():  # `Counter.update` would add, and others refuse
                live[key] = member
        else:
            (live.update if isinstance(live, set) else live.extend)(saved)


class _Slots(MutableMapping[str, Any]):
    """Goes straight to the descriptors, since the class may be frozen."""

    def __init__(self, owner: Any, slots: Mapping[str, MemberDescriptorType]) -> None:
        self._owner, self._slots = owner, slots

    def __getitem__(self, key: str) -> Any:
        try:
            return self._slots[key].__get__(self._owner)
        except AttributeError:
            raise KeyError(key) from None

    def __setitem__(self, key: str, value: Any) -> None:
        self._slots[key].__set__(self._owner, value)

    def __delitem__(self, key: str) -> None:
        self._slots[key].__delete__(self._owner)

    def __iter__(self) -> Iterator[str]:
        return (key for key in self._slots if key in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)


@functools.lru_cache(maxsize=4096)
def _slots_of(cls: type) -> dict[str, MemberDescriptorType]:
    """A type that is written in C has such descriptors too, but most of those are read-only."""
    declared = (vars(base) for base in reversed(cls.__mro__) if "__slots__" in vars(base))
    pairs = (pair for own in declared for pair in own.items())
    return {key: each for key, each in pairs if isinstance(each, MemberDescriptorType)}
