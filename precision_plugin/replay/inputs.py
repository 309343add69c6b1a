"""Keep the inputs of a forward as they were, for a replay.

A forward may pop a key from its batch, append to a KV cache or edit a tensor in place. The first
two are undone from shallow copies, which are cheap. The third needs a real copy, so tensors are
copied on first use, and after that only if they have been seen to change.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from torch import Tensor

from precision_plugin.replay.state import FROM_A_BATCH, SavedState
from precision_plugin.replay.tensors import EditDetector, SavedTensor, can_be_saved
from precision_plugin.replay.undo import Undo


class Edits(Enum):
    """What a forward does to its input tensors."""

    UNKNOWN = auto()
    NONE_SEEN = auto()
    IN_PLACE = auto()


@dataclass(slots=True)
class EditHistory:
    """What the runs of one loss function, or of one kind of call, have shown."""

    edits: Edits = Edits.UNKNOWN


class Inputs:
    """The state of some named values, taken before a forward sees them."""

    def __init__(self, values: Mapping[str, Any], history: EditHistory | None = None) -> None:
        """Without a `history`, no tensor is copied until `keep_copies` is given one."""
        self.values = values
        self._state = SavedState(values, FROM_A_BATCH, set())
        self.fields = self._state.fields
        """Each tensor, with the expression that reaches it."""
        # A tensor of `inference_mode`, such as a static cache, counts no edits.
        self._counted = [tensor for _, tensor in self.fields if not tensor.is_inference()]
        self._versions = [tensor._version for tensor in self._counted]
        self._history = history or EditHistory()
        self._copies: list[SavedTensor] | None = None
        self._detector: EditDetector | None = None
        self._copied_late = False
        if history is not None and history.edits is not Edits.NONE_SEEN:
            self.keep_copies(history)

    def keep_copies(self, history: EditHistory, by_checksum: bool = False) -> None:
        """Call before the first run. `by_checksum` also finds edits that no counter shows."""
        self._history = history
        if by_checksum or history.edits is not Edits.NONE_SEEN:
            self._copies = _copies_of([tensor for _, tensor in self.fields])
            self._detector = EditDetector(self._copies) if by_checksum else None

    def note_edits(self) -> None:
        """Call after the first run. With checksums, this waits for the device."""
        if self._detector is not None:
            self._detector.mark_edited()
        if self._bumped() or (self._copies and any(each.edited for each in self._copies)):
            self._history.edits = Edits.IN_PLACE
        elif self._history.edits is Edits.UNKNOWN:
            self._history.edits = Edits.NONE_SEEN

    @property
    def untouched(self) -> bool:
        """Whether a later step may replay this batch. A loader may have reused its memory."""
        return not (self._is_edited or self._bumped() or self._state.containers_have_changed())

    @property
    def can_be_restored(self) -> bool:
        self.note_edits()
        if self._copies is None or self._copied_late:
            return not (self._bumped() or any(each.edited for each in self._copies or ()))
        return {id(each.tensor) for each in self._copies} >= set(map(id, self._bumped()))

    def restore(self) -> bool:
        """Returns False if a tensor was edited in place, and there is no copy of it."""
        if self._copies is None:
            # The first replay will show whether the first run edited those that have no counter.
            self._copies, self._copied_late = _copies_of(self._uncounted()), True
            self._detector = EditDetector(self._copies)
        if not self.can_be_restored:
            return False
        for each in self._copies if self._is_edited else ():
            each.restore()
        self._versions = [tensor._version for tensor in self._counted]
        self._state.restore()
        return True

    @contextmanager
    def as_given(self) -> Iterator[None]:
        """For the length of the block, the containers hold what they did before the forward."""
        now = self._state.saved_again()
        self._state.restore()
        try:
            yield
        finally:
            now.restore()

    def capture(self) -> Undo:
        """Return what puts the inputs as they are now, after a run."""
        self.note_edits()
        state, tensors = self._state.saved_again(), [tensor for _, tensor in self.fields]
        copies = _copies_of(tensors if self._is_edited else self._uncounted())

        def undo() -> None:
            state.restore()
            for each in copies if self._is_edited else ():
                each.restore()

        return undo

    @property
    def _is_edited(self) -> bool:
        return self._history.edits is Edits.IN_PLACE

    def _bumped(self) -> list[Tensor]:
        pairs = zip(self._counted, self._versions, strict=True)
        return [tensor for tensor, version in pairs if tensor._version != version]

    def _uncounted(self) -> list[Tensor]:
        return [tensor for _, tensor in self.fields if tensor.is_inference()]


def _copies_of(tensors: list[Tensor]) -> list[SavedTensor]:
    saved = [SavedTensor(tensor) for tensor in tensors if can_be_saved(tensor)]
    for each in saved:
        each.keep_copy()
    return saved
