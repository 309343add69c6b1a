"""Find out whether a call changes its model. Most do not, and then need no save point."""

from collections.abc import Sequence

import torch
from torch import nn

from precision_plugin.replay import generators
from precision_plugin.replay.containers import differs
from precision_plugin.replay.tensors import EditDetector, SavedTensor, can_be_saved
from precision_plugin.replay.undo import is_always_saved, is_metric


class WriteDetector:
    """Covers what a save point copies without looking: attributes, buffers and generators."""

    def __init__(self, modules: Sequence[nn.Module], devices: Sequence[torch.device]) -> None:
        self._dicts = [(own, dict(own)) for each in modules for own in (vars(each), each._buffers)]
        buffers = (b for each in modules for b in each._buffers.values() if b is not None)
        self._buffers = [SavedTensor(b) for b in buffers if is_always_saved(b) and can_be_saved(b)]
        self._edits = EditDetector(self._buffers)
        self._devices, self._states = devices, generators.get_states(devices)
        self._has_metrics = any(map(is_metric, modules))

    def saw_a_write(self) -> bool:
        self._edits.mark_edited()
        return (
            self._has_metrics
            or any(differs(live, saved) for live, saved in self._dicts)
            or any(each.edited or each.repointed for each in self._buffers)
            or not generators.same(self._states, generators.get_states(self._devices))
        )
