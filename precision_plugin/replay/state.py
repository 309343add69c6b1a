"""The one walk over what a step can write: containers, objects, generators and tensors.

It starts from a batch (`inputs.py`) or from a module's attribute (`save_point.py`). Containers and
generators are copied as they are met, which is cheap. Tensors are only listed, and the caller
decides which are worth a copy.
"""

import functools
import io
import math
import random
import threading
from collections import deque
from collections.abc import Callable, Mapping
from enum import Enum
from functools import partial
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from precision_plugin.replay import generators
from precision_plugin.replay.containers import attributes_of, differs, refill, shallow_copy

CONSTANT_TYPES = frozenset({int, float, bool, str, bytes, type(None), torch.dtype, torch.device})

_MAX_DEPTH = 8
_LONGEST_MIXED = 64
"""A longer sequence that begins with a number or a text is taken to hold nothing else."""
_PLAIN = (int, float, str, bytes, type(None))
_MAX_CONTAINERS = 10_000

_CODE = (type, ModuleType, FunctionType, BuiltinFunctionType, MethodType, partial, Enum, PurePath)
_SHARED_WITH_OTHERS = (io.IOBase, threading.Thread, type(threading.Lock()), type(threading.RLock()))
_PACKAGES_LEFT_ALONE = frozenset(
    {
        *("precision_plugin", "torch", "lightning", "pytorch_lightning", "lightning_fabric"),
        *("accelerate", "deepspeed", "bitsandbytes", "datasets", "tokenizers", "pandas"),
        *("logging", "threading", "queue", "multiprocessing", "concurrent", "asyncio", "tqdm"),
        *("wandb", "mlflow", "tensorboardX", "unittest"),
    }
)
"""Their objects stand for processes, files and the training loop, which a replay cannot rewind."""


class Reach(NamedTuple):
    """How far a walk goes."""

    enters: Callable[[Any], bool]
    """Whether the attributes of an object are state, which a replay may put back."""
    most_members: float
    """A longer container is saved, but its members are not looked into."""


class SavedState:
    """The containers and generators below some named values, and a list of the tensors there."""

    def __init__(self, values: Mapping[str, Any], reach: Reach, seen: set[int]) -> None:
        """The objects whose ids are in `seen` are left to whoever saw them first."""
        self.fields: list[tuple[str, Tensor]] = []
        """Each tensor, with the expression that reaches it."""
        self._containers: list[tuple[Any, Any]] = []
        self._generators: list[tuple[Any, Any]] = []
        self._reach, self._seen = reach, seen
        for name, value in values.items():
            self._visit(name, value, _MAX_DEPTH)

    @property
    def is_empty(self) -> bool:
        """Whether `restore` has nothing to do."""
        return not (self._containers or self._generators)

    def containers_have_changed(self) -> bool:
        return any(differs(live, saved) for live, saved in self._containers)

    def has_changed(self) -> bool:
        return self.containers_have_changed() or any(
            not generators.same(_get_state(each), state) for each, state in self._generators
        )

    def restore(self) -> None:
        for live, saved in self._containers:
            refill(live, saved)
        for generator, state in self._generators:
            _set_state(generator, state)

    def saved_again(self) -> "SavedState":
        """Return the present state of the same containers and generators."""
        now = SavedState({}, self._reach, self._seen)
        now._containers = [(live, shallow_copy(live)) for live, _ in self._containers]
        now._generators = [(each, _get_state(each)) for each, _ in self._generators]
        return now

    def _visit(self, path: str, value: Any, depth: int) -> None:
        if isinstance(value, Tensor):
            self.fields.append((path, value))
            return
        if type(value) in CONSTANT_TYPES or id(value) in self._seen:
            return
        if depth == 0 or len(self._containers) >= _MAX_CONTAINERS:
            return
        if not isinstance(value, tuple):  # a tuple's id may be that of a dead one
            self._seen.add(id(value))
        members = self._save_items(value)
        is_object = type(value) not in (dict, list, tuple)
        if is_object and is_generator(value):
            self._generators.append((value, _get_state(value)))
        elif is_object and self._reach.enters(value):
            members += self._save_attributes(value, members)
        for suffix, member in members if len(members) <= self._reach.most_members else ():
            if type(member) not in CONSTANT_TYPES:
                self._visit(path + suffix, member, depth - 1)

    def _save_items(self, value: Any) -> list[tuple[str, Any]]:
        if not isinstance(value, dict | list | tuple | set | deque):
            return []
        if not isinstance(value, tuple):
            self._containers.append((value, shallow_copy(value)))
        if len(value) > self._reach.most_members:
            return []
        if isinstance(value, dict):
            return [(f"[{k!r}]", each) for k, each in value.items() if not isinstance(each, _PLAIN)]
        if len(value) > _LONGEST_MIXED and isinstance(next(iter(value)), _PLAIN):
            return []
        names = getattr(value, "_fields", None)
        return [(f".{names[i]}" if names else f"[{i}]", each) for i, each in enumerate(value)]

    def _save_attributes(self, value: Any, items: list[tuple[str, Any]]) -> list[tuple[str, Any]]:
        """Some dicts show their `items` as attributes too."""
        known, members = {id(each) for _, each in items}, []
        # A mapping such as UserDict keeps its items in an attribute that nobody types.
        named = isinstance(value, dict) or not isinstance(value, Mapping)
        for attributes in attributes_of(value):
            self._containers.append((attributes, saved := shallow_copy(attributes)))
            members += [
                (f".{key}" if named else "", each)
                for key, each in saved.items()
                if type(each) not in CONSTANT_TYPES and id(each) not in known
            ]
        return members


def is_data(value: Any) -> bool:
    """A batch may be callable, as a graph of torch_geometric is. Code and models are not data."""
    if not callable(value):
        return True
    cls: type = type(value)
    return not isinstance(value, nn.Module) and _holds_step_state(cls)


def _is_private_state(value: Any) -> bool:
    """An object that has a file, a lock or a thread is shared with others, who may be using it."""
    cls: type = type(value)
    if not _holds_step_state(cls):
        return False
    members = (each for view in attributes_of(value) for each in view.values())
    return not any(isinstance(each, _SHARED_WITH_OTHERS) for each in members)


FROM_A_BATCH = Reach(is_data, most_members=math.inf)
"""Whatever the model is handed is there to be read or written."""

FROM_AN_ATTRIBUTE = Reach(_is_private_state, most_members=256)
"""An attribute may lead anywhere: to the training loop, a log or a data set."""


@functools.lru_cache(maxsize=4096)
def _holds_step_state(cls: type) -> bool:
    """Whether its objects are data, which a replay may put back."""
    if issubclass(cls, _CODE + _SHARED_WITH_OTHERS):
        return False
    ours = nn.Module.__module__.rpartition(".")[0]  # torch's layers, but not DDP
    return not any(
        each.__module__.partition(".")[0] in _PACKAGES_LEFT_ALONE
        and not each.__module__.startswith(ours)
        for each in cls.__mro__
    )


def is_generator(value: Any) -> bool:
    if isinstance(value, torch.Generator | random.Random):
        return not isinstance(value, random.SystemRandom)
    cls = type(value)
    return cls.__module__.startswith("numpy.random") and cls.__name__ in (
        "Generator",
        "RandomState",
    )


def _get_state(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    return (
        generator.get_state() if hasattr(generator, "get_state") else generator.bit_generator.state
    )


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif hasattr(generator, "set_state"):
        generator.set_state(state)
    else:
        generator.bit_generator.state = state
