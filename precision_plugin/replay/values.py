"""Save what can be reached from one attribute: containers, objects, generators and tensors."""

import functools
import io
import random
import threading
from collections import deque
from collections.abc import Iterable
from enum import Enum
from functools import partial
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from precision_plugin.replay import generators
from precision_plugin.replay.containers import attributes_of, differs, refill, shallow_copy
from precision_plugin.replay.tensors import SavedTensor, can_be_saved

CONSTANT_TYPES = frozenset({int, float, bool, str, bytes, type(None), torch.dtype, torch.device})

_MAX_DEPTH = 8
_MAX_MEMBERS = 256
"""A longer container is a log or a data set. It is saved, but its members are not looked into."""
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


class SavedValue:
    """The state below one value. What `seen` holds is left to whoever saw it first."""

    def __init__(self, value: Any, seen: set[int]) -> None:
        self.value = value
        self.tensors: list[SavedTensor] = []
        self._containers: list[tuple[Any, Any]] = []
        self._generators: list[tuple[Any, Any]] = []
        self._seen = seen
        self._visit(value, _MAX_DEPTH)

    def __bool__(self) -> bool:
        return bool(self.tensors or self._containers or self._generators)

    def has_changed(self) -> bool:
        """An edit of a tensor in place counts once its `SavedTensor` has been told."""
        return (
            any(differs(live, saved) for live, saved in self._containers)
            or any(not generators.same(_get_state(each), state) for each, state in self._generators)
            or any(each.edited or each.repointed for each in self.tensors)
        )

    def restore(self) -> None:
        for live, saved in self._containers:
            refill(live, saved)
        for generator, state in self._generators:
            _set_state(generator, state)
        for each in self.tensors:
            each.restore()

    def _visit(self, value: Any, depth: int) -> None:
        if type(value) in CONSTANT_TYPES or id(value) in self._seen:
            return
        if depth == 0 or len(self._containers) >= _MAX_CONTAINERS:
            return
        if not isinstance(value, tuple):  # a tuple's id may be that of a dead one
            self._seen.add(id(value))
        if isinstance(value, Tensor):
            self.tensors += [SavedTensor(value)] if can_be_saved(value) else []
        elif is_generator(value):
            self._generators.append((value, _get_state(value)))
        else:
            for member in self._save_members(value):
                self._visit(member, depth - 1)

    def _save_members(self, value: Any) -> Iterable[Any]:
        """Save a container or an object, and return what it holds."""
        if isinstance(value, dict | list | set | deque):
            return self._save_container(value)
        if isinstance(value, tuple):
            return value if len(value) <= _MAX_MEMBERS else ()
        cls: type = type(value)
        if not holds_step_state(cls):
            return ()
        views = attributes_of(value)
        if any(isinstance(each, _SHARED_WITH_OTHERS) for view in views for each in view.values()):
            return ()
        return [member for view in views for member in self._save_container(view)]

    def _save_container(self, live: Any) -> Iterable[Any]:
        self._containers.append((live, saved := shallow_copy(live)))
        members = list(saved.values()) if isinstance(saved, dict) else saved
        return members if len(members) <= _MAX_MEMBERS else ()


@functools.lru_cache(maxsize=4096)
def holds_step_state(cls: type) -> bool:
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
