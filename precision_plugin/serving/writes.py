"""Find out what a call changes. Most change nothing, and then need no save point and no turn."""

import threading
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn
from typing_extensions import override

from precision_plugin.base.patches import NO_CONTEXT
from precision_plugin.numerics.finite import is_plain
from precision_plugin.replay import generators
from precision_plugin.replay.buffers import is_always_saved
from precision_plugin.replay.containers import differs
from precision_plugin.replay.dispatch import OpMode, run_as_asked
from precision_plugin.replay.tensors import EditDetector, SavedTensor, can_be_saved
from precision_plugin.replay.undo import is_metric


class WriteDetector:
    """Covers what a save point copies without looking: attributes, buffers and metrics."""

    def __init__(self, modules: Collection[nn.Module]) -> None:
        self._dicts = [(own, dict(own)) for each in modules for own in (vars(each), each._buffers)]
        buffers = (b for each in modules for b in each._buffers.values() if b is not None)
        small = (each for each in buffers if is_always_saved(each) and is_plain(each))
        self._buffers = [SavedTensor(each) for each in small if can_be_saved(each)]
        self._edits = EditDetector(self._buffers)
        self._has_metrics = any(map(is_metric, modules))

    def saw_a_write(self) -> bool:
        self._edits.mark_edited()
        return (
            self._has_metrics
            or any(differs(live, saved) for live, saved in self._dicts)
            or any(each.edited or each.repointed for each in self._buffers)
        )


class DrawDetector:
    """Tells whether a call draws from torch's generators, which other threads move too."""

    def __init__(self, devices: Sequence[torch.device], can_watch_ops: bool) -> None:
        self._devices, self._before = devices, self._states(devices)
        is_needed = can_watch_ops and threading.active_count() > 1
        self._watcher = _RandomOps() if is_needed else None

    def watching(self) -> AbstractContextManager[Any]:
        return self._watcher or NO_CONTEXT

    def saw_a_draw(self) -> bool:
        if self._watcher is not None:
            return self._watcher.saw_one
        return not generators.same(self._before, self._states(self._devices))

    @staticmethod
    def _states(devices: Sequence[torch.device]) -> dict[str, Any]:
        states = generators.get_states(devices)
        return {key: state for key, state in states.items() if generators.is_torchs(key)}


class _RandomOps(OpMode):
    """A dispatch mode sees the ops of its own thread alone."""

    saw_one = False

    @override
    def on_op(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not self.saw_one and torch.Tag.nondeterministic_seeded in func.tags:
            defaults = {each.name: each.default_value for each in func._schema.arguments}
            given = defaults | dict(zip(defaults, args, strict=False)) | kwargs
            # Attention and RNNs are tagged for a dropout that is usually off.
            is_off = given.get("train") is False or 0 in map(given.get, ("dropout_p", "dropout"))
            self.saw_one = not is_off and given.get("generator") is None
        return run_as_asked(func, args, kwargs)
