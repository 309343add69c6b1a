"""What has been learned of each kind of call, and when to look at it closely again."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from precision_plugin.replay.call_inputs import CallInputs

_SECOND_AT = 100
_THEN_EVERY = 1000
_GROWTH = 8


def kind_key(module: nn.Module, values: Mapping[str, Any], inputs: CallInputs) -> Hashable:
    """A prompt and a next token differ in how many tensors the cache holds."""
    return module, module.training, len(inputs.fields).bit_length(), *map(type, values.values())


@dataclass
class CallKind:
    """A call is studied to learn what it writes, and is audited at the same time. It is due:

    - if it is the first of its kind, the 100th, or a 1,000th
    - if the study before it ended in a repair, or was the first and saw a write
    - if its inputs are eight times as large as any that were studied
    """

    calls: int = 0
    next_study: int = 0
    largest_studied: int = 0
    writes_state: bool = False
    """Whether it changes the model or draws random numbers."""
    edits_inputs: bool = False
    masks: bool = False
    """Whether its output holds -inf on purpose."""
    hands_on_masks: bool = False
    """Whether it may, if its input does. That excuses no call whose input is finite."""

    def note_masks(self, inputs: CallInputs) -> None:
        """A call has returned -inf in fp32 too."""
        if inputs.hold_infinity:
            self.hands_on_masks = True
        else:
            self.masks = True

    def is_due(self, size: int) -> bool:
        return self.calls >= self.next_study or size > _GROWTH * self.largest_studied

    def note_study(self, size: int, wrote: bool) -> None:
        """A first call often fills a cache or installs hooks, which later ones do not."""
        is_first = self.next_study == 0
        self.largest_studied = max(self.largest_studied, size)
        self.writes_state |= wrote and not is_first
        later = (self.calls // _THEN_EVERY + 1) * _THEN_EVERY
        self.next_study = _SECOND_AT if self.calls < _SECOND_AT else later
        if wrote and is_first:
            self.study_next()

    def study_next(self) -> None:
        self.next_study = 1
