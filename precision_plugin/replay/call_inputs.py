"""Keep the arguments of a call that needs no gradient as they were, with its KV cache."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from precision_plugin.numerics.finite import can_overflow
from precision_plugin.replay.inputs import InplaceEditTracker, Inputs
from precision_plugin.replay.tensors import EditDetector, SavedTensor, can_be_saved
from precision_plugin.replay.undo import Undo, chain_undo


class CallInputs(Inputs):
    """Also covers tensors of `inference_mode`, such as a static cache, which count no edits.

    So edits are found by checksum, and only in the calls for which `keep_tensors` is called.
    """

    def __init__(self, values: Mapping[str, Any]) -> None:
        super().__init__(values, InplaceEditTracker(edits_inputs=False))
        self.size = sum(tensor.numel() for _, tensor in self.fields)
        self._kept: list[SavedTensor] | None = None
        self._detector: EditDetector | None = None
        self._kept_late = False
        self.were_edited = False
        """Whether a run has been seen to edit a tensor in place."""

    @property
    def hold_infinity(self) -> bool:
        return any(can_overflow(each) and bool(each.isinf().any()) for _, each in self.fields)

    def keep_tensors(self, to_compare: bool) -> None:
        """Call before the first run."""
        self._kept = _copies([tensor for _, tensor in self.fields])
        self._detector = EditDetector(self._kept) if to_compare else None
        self.were_edited = not to_compare

    def note_edits(self) -> None:
        if self._detector is not None and self._kept:
            self._detector.mark_edited()
            self.were_edited |= any(each.edited for each in self._kept)

    @property
    def can_be_restored(self) -> bool:
        """An edit of a tensor that has a graph is in that graph for good."""
        edited = [self._watched[index] for index in self._edited()]
        self.were_edited |= bool(edited)
        if self._kept is None or self._kept_late:
            return not self.were_edited
        return all(map(can_be_saved, edited))

    def restore(self) -> bool:
        if self._kept is None:  # the first replay will show whether the first run made edits
            self.keep_tensors(to_compare=True)
            self._kept_late = True
        self.note_edits()
        if not self.can_be_restored:
            return False
        for each in self._kept or () if self.were_edited else ():
            each.restore()
        self.restore_containers()
        return True

    def capture(self) -> Undo:
        """Return what puts the arguments as they are now, after a run."""
        tensors = _copies([tensor for _, tensor in self.fields])
        edited = [each.restore for each in tensors]
        undo_edits = chain_undo(*edited)
        return chain_undo(
            self.capture_containers(), lambda: undo_edits() if self.were_edited else None
        )


def _copies(tensors: list[Tensor]) -> list[SavedTensor]:
    saved = [SavedTensor(tensor) for tensor in tensors if can_be_saved(tensor)]
    for each in saved:
        each.keep_copy()
    return saved
