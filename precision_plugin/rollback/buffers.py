"""Tell the buffers that training writes, such as running statistics, from those that a user sets.

A rollback rewinds the first kind. The second kind, such as a loss weight or a mask, was meant.
"""

from collections import Counter
from collections.abc import Iterable

from torch import Tensor, nn

from precision_plugin.numerics.finite import can_overflow, checksum, is_plain

_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")

_Slot = tuple[str, nn.Module, str]


class BufferWrites:
    """Counts in how many steps, and between how many, each buffer was edited or replaced.

    At each step it looks only at version counters. A write through `.data` bumps none, so at each
    snapshot it also takes checksums.
    """

    def __init__(self) -> None:
        self._slots: list[_Slot] = []
        self._marks: dict[str, tuple[int, int]] = {}
        self._in_steps: Counter[str] = Counter()
        self._between_steps: Counter[str] = Counter()
        self._steps = 0
        self._checksums: dict[str, int] = {}
        self._intervals: Counter[str] = Counter()
        """How many intervals between snapshots each buffer was seen through."""
        self._intervals_changed: Counter[str] = Counter()

    def watch(self, modules: Iterable[tuple[str, nn.Module]]) -> None:
        """Call at each snapshot."""
        self._slots = [
            (f"{name}.{key}" if name else key, module, key)
            for name, module in modules
            for key in module._buffers
            if key not in _STATISTICS
        ]
        before, self._checksums = self._checksums, {}
        for name, module, key in self._slots:
            buffer = module._buffers[key]
            if buffer is not None and can_overflow(buffer) and is_plain(buffer):
                self._checksums[name] = checksum(buffer)
        seen = before.keys() & self._checksums.keys()
        self._intervals.update(seen)
        self._intervals_changed.update(n for n in seen if before[n] != self._checksums[n])

    def note_step_begins(self) -> None:
        if self._slots:
            self._between_steps.update(self._changed())

    def note_step_ends(self) -> None:
        self._steps += 1
        if self._slots:
            self._in_steps.update(self._changed())

    def is_statistic(self, name: str) -> bool:
        """Whether forwards write it again and again. BatchNorm does, but bumps no version."""
        return name.endswith(_STATISTICS) or self._in_steps[name] > self._steps / 2

    def was_set_between_steps(self, name: str) -> bool:
        return 0 < self._between_steps[name] <= self._steps / 2

    def is_users(self, name: str, buffer: Tensor) -> bool:
        """Whether it is a float scalar that no forward writes, or is set only now and then.

        What is written after every step, such as an EMA, follows the weights.
        """
        if self.is_statistic(name):
            return False
        if buffer.numel() == 1 and buffer.is_floating_point():
            return True
        if writes := self._between_steps[name] + self._in_steps[name]:
            return writes <= self._steps / 2
        return self._intervals_changed[name] < self._intervals[name] / 2

    def _changed(self) -> list[str]:
        before, self._marks = self._marks, {}
        for name, module, key in self._slots:
            if (buffer := module._buffers.get(key)) is not None:
                self._marks[name] = id(buffer), 0 if buffer.is_inference() else buffer._version
        return [name for name, mark in self._marks.items() if before.get(name, mark) != mark]
