"""Notice a learning rate that jumps far above any that the run has borne, and follow it.

    HIGH    the rate is up. If it stays so, it is the schedule that was meant
    PASSED  it has come back, and the loss has yet to show whether harm was done
    UNDONE  the run was rolled back while it was up, so the rest of it is left out

Nothing is changed unless the run is rolled back.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field
from enum import Enum
from operator import gt

from precision_plugin.reporting import rollback_messages as messages
from precision_plugin.rollback.backoff import scheduled_rates
from precision_plugin.rollback.burst_harm import Harm
from precision_plugin.rollback.training_state import TrainingState

_JUMP, _WILD_JUMP = 3, 20
_FIRST_STEPS = 10
"""A warm-up may begin from next to nothing, so no rate is a jump in these."""


class Stage(Enum):
    """How far a burst has got."""

    HIGH = "high"
    PASSED = "passed"
    UNDONE = "undone"


_LONGEST_HIGH, _LONGEST_PASSED, _LONGEST_UNDONE = 50, 25, 500
"""After this many steps, the rate counts as borne."""


@dataclass
class Burst:
    """Each list has a rate for each parameter group."""

    first_step: int
    last_step: int
    """Until when it is followed."""
    before: list[float]
    peaks: list[float]
    stage: Stage = Stage.HIGH
    harms: dict[Hashable, Harm] = field(default_factory=dict)
    """What each loss has shown in this stage."""
    began_calmly: bool = False
    """Whether the loss was at its usual level until the first of these updates."""
    is_wild: bool = False
    """Whether it went higher than any schedule would mean. This is known once it has passed."""

    def begins_calmly_at(self, step: int) -> bool:
        """Whether the weights are good, and the coming update is the first of the burst."""
        return self.began_calmly and step == self.first_step

    def enter(self, stage: Stage, last_step: int) -> None:
        self.stage, self.last_step = stage, last_step
        self.harms.clear()

    @property
    def jump(self) -> tuple[float, float]:
        """The rate before and at its peak, of the group that jumped most."""
        pairs = [pair for pair in zip(self.before, self.peaks, strict=True) if pair[0] > 0]
        return max(pairs, key=lambda pair: pair[1] / pair[0], default=(0, max(self.peaks)))


class Bursts:
    """Watches the learning rates. All the ranks agree, even if only one has a burst."""

    def __init__(self, state: TrainingState) -> None:
        self._state = state
        state.ranks.news["burst"] = self._is_high_here
        self.reset()

    def reset(self) -> None:
        self.current: Burst | None = None
        self.ceilings: list[float] | None = None
        """The most that each group's updates may use, while the rest of a burst is left out."""
        self.rates: list[float] = []
        """Those of the latest step."""
        self._limits: list[float] = []
        """Above these a rate has jumped. A group that has yet to have a rate has no limit."""
        self._highest: list[float] = []
        self._seen = 0

    def see(self, step: int) -> Burst | None:
        """Call before each update. Returns the burst that it is in, or that has just passed."""
        ranks, before = self._state.ranks, self.rates
        rates = scheduled_rates(self._state.optimizers)
        self._seen += 1
        if len(rates) != len(before):  # other optimizers, or a new group
            before, self._highest, self._limits = rates, rates, []
            if self.current is not None:
                self.current.before = self.current.peaks = rates
        is_high = is_high_here = any(map(gt, rates, self._limits))
        if ranks.size > 1:
            is_high = (self.current is not None or ranks.heard_news) and not ranks.all(not is_high)
        if self.current is None and is_high:
            self.current = Burst(step, step + _LONGEST_HIGH, before, rates)
        if self.current is not None:
            self._follow(self.current, step, rates, is_high)
        elif not is_high_here and (not self._limits or any(map(gt, rates, self._highest))):
            self._bear(rates)
        if self.current is not None or not is_high_here:
            self.rates = rates
        return self.current

    def note_rollback(self, may_be_its_doing: bool) -> None:
        """The schedule goes on, so a burst that is not over would do its harm again."""
        if (burst := self.current) is None or burst.stage is Stage.PASSED:
            self.current = None
        elif burst.stage is Stage.HIGH and may_be_its_doing:
            burst.enter(Stage.UNDONE, burst.first_step + _LONGEST_UNDONE)
            pairs = zip(burst.before, burst.peaks, strict=True)
            self.ceilings = [before or peak for before, peak in pairs]

    def explain(self, rollback: str) -> str:
        """Add to the message of a rollback, if the rest of a burst is being left out."""
        if (burst := self.current) is None:
            return rollback
        rest = messages.rest_of_burst(burst.first_step, burst.jump, _LONGEST_UNDONE)
        return f"{rollback}\n  {rest}"

    def _follow(self, burst: Burst, step: int, rates: list[float], is_high: bool) -> None:
        burst.peaks = list(map(max, burst.peaks, rates))
        if burst.stage is Stage.HIGH and not is_high:
            last_step = min(step, burst.first_step + _LONGEST_HIGH) + _LONGEST_PASSED
            burst.enter(Stage.PASSED, last_step)
            before, peak = burst.jump
            burst.is_wild = not self._state.ranks.all(peak <= _WILD_JUMP * before)
        elif burst.stage is Stage.PASSED and is_high:
            burst.enter(Stage.HIGH, burst.last_step)
        if burst.stage is Stage.UNDONE and not is_high:
            self.current = self.ceilings = None
        elif step > burst.last_step:
            self._bear(rates if burst.stage is Stage.UNDONE else burst.peaks)
            self.current = self.ceilings = None

    def _bear(self, rates: list[float]) -> None:
        self._highest = list(map(max, self._highest, rates))
        if self._seen >= _FIRST_STEPS:
            self._limits = [_JUMP * rate or float("inf") for rate in self._highest]

    def _is_high_here(self) -> bool:
        rates = scheduled_rates(self._state.optimizers)
        return len(rates) == len(self._limits) and any(map(gt, rates, self._limits))
