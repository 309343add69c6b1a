"""Compare the size of the weights with that at the good state. Its figures are all this needs."""

from precision_plugin.rollback.snapshots import Snapshot, Snapshots
from precision_plugin.rollback.training_state import TrainingState
from precision_plugin.rollback.weight_growth import Norms, greatest_growth, growth, weight_norms

_BLOWN_UP = 4
_OUTGROWN = 100


class WeightSizes:
    """Each question reads every weight, and all the ranks must ask it."""

    def __init__(self, state: TrainingState, snapshots: Snapshots) -> None:
        self._state, self._snapshots = state, snapshots
        self._innocent_norms: Norms | None = None

    def note_innocent(self) -> None:
        """The updates so far were seen to help, so count growth from here."""
        self._innocent_norms = self._norms_now()

    def forget_innocent(self) -> None:
        self._innocent_norms = None

    def growth(self, until: Snapshot | None = None) -> float:
        """Return how much most matrices have grown: by now, or `until` a later snapshot."""
        if (good := self._snapshots.good) is None:
            return 1.0
        after = self._norms_now() if until is None else self._norms_of(until)
        return growth(self._innocent_norms or self._norms_of(good), after)

    def any_has_blown_up(self) -> bool:
        """Whether some one weight has grown many times over."""
        if (good := self._snapshots.good) is None:
            return False
        if self._state.largest_weight() > _BLOWN_UP * max(good.largest_weight, 1):
            return True
        return greatest_growth(self._state, self._norms_of(good), self._norms_now()) > _BLOWN_UP

    def is_outgrown(self) -> bool:
        """Whether the largest weight is a hundred times as large. Alone, this proves nothing."""
        if (good := self._snapshots.good) is None:
            return False
        return self._state.largest_weight() > _OUTGROWN * max(good.largest_weight, 1)

    def _norms_now(self) -> Norms:
        return weight_norms(self._state, self._state.weights())

    def _norms_of(self, snapshot: Snapshot) -> Norms:
        if snapshot.norms is None:
            self._snapshots.wait()
            snapshot.norms = weight_norms(self._state, snapshot.copy.value["model"])
        return snapshot.norms
