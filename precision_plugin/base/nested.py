"""Tensors inside nested containers.

torch's pytree stops at plain dataclasses and at mappings such as a tokenizer's output, and it
rebuilds containers that have not changed. Batches and module arguments need both done otherwise.
"""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor

_LEAVES = frozenset({int, float, bool, str, type(None)})


def items(value: Any) -> list[tuple[Any, Any]]:
    """Return the keys and members of a container, or nothing for any other value."""
    if type(value) in _LEAVES:
        return []
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, list | tuple):
        return list(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(f.name, getattr(value, f.name, None)) for f in dataclasses.fields(value)]
    return []


def tensors(value: Any) -> Iterator[Tensor]:
    """Yield every tensor in `value`, in a stable order."""
    if isinstance(value, Tensor):
        yield value
    else:
        for _, member in items(value):
            if type(member) not in _LEAVES:
                yield from tensors(member)


def named(value: Any, path: str = "") -> Iterator[tuple[str, Tensor]]:
    """Yield every tensor with its path, such as "optimizers/0/state/3/exp_avg"."""
    if isinstance(value, Tensor):
        yield path, value
    else:
        for key, member in items(value):
            if type(member) not in _LEAVES:
                yield from named(member, f"{path}/{key}" if path else str(key))


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Apply `function` to every tensor. A container in which nothing changed is not copied."""
    return _mapped(function, value)[0]


def _mapped(function: Callable[[Tensor], Tensor], value: Any) -> tuple[Any, bool]:
    """Also return whether anything changed, since `torch.compile` cannot trace `is` on tuples."""
    if isinstance(value, Tensor):
        result = function(value)
        return result, result is not value
    changed = {}
    for key, member in items(value):
        mapped, differs = _mapped(function, member)
        if differs:
            changed[key] = mapped
    return (_replaced(value, changed), True) if changed else (value, False)


def _replaced(value: Any, changed: dict[Any, Any]) -> Any:
    if isinstance(value, tuple) or type(value) is list:
        members = [changed.get(index, member) for index, member in enumerate(value)]
        return type(value)(*members) if hasattr(value, "_fields") else type(value)(members)
    if type(value) is dict:
        return {**value, **changed}
    result = copy.copy(value)
    if isinstance(value, dict):  # under `torch.compile`, the copy of a subclass has no items
        changed = {**value, **changed}
    for key, member in changed.items():
        if isinstance(value, Mapping | list):
            result[key] = member
        else:
            object.__setattr__(result, key, member)  # the dataclass may be frozen
    return result
