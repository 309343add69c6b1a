"""Decide what a raised loss means, and what the `divergence` setting does about it.

                       "warn"     "rollback"   "eager"
    strong evidence    warn       roll back    roll back
    weak evidence      warn       warn         roll back
    a spike            nothing    nothing      skip the update

Weak evidence is a loss that stays raised while the gradient blames the updates since the snapshot.
A warm restart looks like that too. It becomes strong in any of three ways:

- The loss is also worse than at the start of the run, and the weights have grown.
- Half of what was learned stays lost, after a learning rate far above any that the run has borne.
- The loss is very high, and passes the tests of `divergence.py`.
"""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Hashable
from typing import NamedTuple

from precision_plugin.replay.replay import Replay
from precision_plugin.replay.undo import Undo
from precision_plugin.reporting import rollback_messages as messages
from precision_plugin.rollback.divergence import (
    DivergenceTest,
    ReplayVerdict,
    learning_rate_of,
    margins_needed,
)
from precision_plugin.rollback.dropped_step import DroppedStep
from precision_plugin.rollback.loss_monitor import LossMonitor
from precision_plugin.rollback.loss_rise import Baseline, LossRise
from precision_plugin.rollback.snapshots import Snapshot, Snapshots
from precision_plugin.rollback.training_state import TrainingState
from precision_plugin.rollback.weight_growth import Norms, greatest_growth, growth, weight_norms

Evidence = Callable[[], Replay | None]
"""Returns what computes the step's loss again, if anything can. A healthy step never asks."""


class _BlowUp(NamedTuple):
    """The least that makes a rise strong evidence."""

    steps: int
    excess: float
    """In multiples of the loss at the snapshot."""
    growth: float
    overflows: int = 0


_BLOW_UPS = (
    _BlowUp(steps=5, excess=3, growth=4),
    _BlowUp(steps=25, excess=3, growth=2),
    _BlowUp(steps=25, excess=0, growth=8),
    _BlowUp(steps=2, excess=3, growth=2, overflows=2),
)
_RATE_JUMP = 3
_STEPS_AFTER_RATE_JUMP = 25
_WEAK_STEPS = 5
_PATIENCE = 50
"""For how many raised steps snapshots wait for a verdict, and "eager" skips spikes."""
_SUSPECT_GROWTH = 2
_WRECK_GROWTH = 4
_RELAPSE_STEPS = 200
"""For this long after a blow-up, a rise need not last, and the weights need not have grown."""
_RECENT_LOSSES = 20


class _Loss:
    """All that is known of one loss. Each optimizer of a GAN has its own."""

    def __init__(self) -> None:
        self.monitor = LossMonitor()
        self.recent: deque[float] = deque(maxlen=_RECENT_LOSSES)
        self.first: float | None = None
        """That of the untrained model, or of the weights that were loaded or accepted."""
        self.rise: LossRise | None = None
        self.verdict: ReplayVerdict | None = None

    def see(self, step: int, loss: float, baseline: Baseline | None) -> LossRise | None:
        """Return the rise that this step adds to, if its loss is raised."""
        self.monitor.see(step, loss)
        self.first = loss if self.first is None else self.first
        if self.rise is not None and self.rise.jumps_again(loss):
            self.rise = None
        raised = baseline is not None and baseline.is_raised(loss)
        if self.rise is None and baseline is not None and raised:
            self.rise = LossRise(baseline, step)
        if self.rise is not None:
            self.rise.see(step, loss)
            self.rise = None if self.rise.has_ended else self.rise
        return self.rise if raised else None

    @property
    def in_doubt(self) -> bool:
        rise = self.rise
        blamed = rise is not None and rise.blames_updates and rise.lasted <= _PATIENCE
        return blamed or bool(self.monitor.lasted)


class DivergenceDetector:
    """Watches the losses. It reads the weights only while one is raised."""

    def __init__(
        self,
        state: TrainingState,
        snapshots: Snapshots,
        mode: str,
        capture: Callable[[], Undo],
        warn: Callable[[int, int, str], None],
    ) -> None:
        """`warn` takes the step, the step at which the trouble began, and the cause."""
        self._state, self._snapshots, self._mode = state, snapshots, mode
        self._capture, self._warn = capture, warn
        self.reset()

    def reset(self) -> None:
        self._losses: dict[Hashable, _Loss] = defaultdict(_Loss)
        self._latest = _Loss()
        self._relapse_until = self._patient_until = 0
        self._highest_rate = 0.0
        """The highest learning rate of any trusted snapshot."""
        self._innocent_norms: Norms | None = None
        """The weights' norms when the updates since the snapshot were last seen to help."""
        self._data_changed_at = -1
        """The first step of the latest lasting rise that the updates were not to blame for."""

    def loss_is_normal(self, step: int) -> bool:
        """Whether no loss is in doubt. Optimizers may take turns, each with a loss of its own."""
        recent = step - len(self._losses)
        return not any(x.in_doubt and x.monitor.step >= recent for x in self._losses.values())

    @property
    def blames_updates(self) -> bool:
        """Whether the gradient blames the updates for a loss that is raised now."""
        return any(x.rise is not None and x.rise.blames_updates for x in self._losses.values())

    def is_high(self, loss: float, key: Hashable) -> bool:
        """Whether a loss that has yet to be checked has just left its recent level far behind."""
        if (tracked := self._losses.get(key)) is None:
            return False
        monitor = tracked.monitor
        return loss - monitor.level - (monitor.excess if monitor.lasted else 0) > monitor.margin

    def is_wreck(self, loss: float, key: Hashable) -> bool:
        """Whether weights have grown many times over, and do worse than those the run began with.

        Nobody means that, so it is damage even if no optimizer did it.
        """
        tracked, good = self._losses.get(key), self._snapshots.good
        first = tracked.first if tracked else None
        if good is None or (first is not None and loss <= first):
            return False
        self._snapshots.wait()
        if self._state.largest_weight() > _WRECK_GROWTH * max(good.largest_weight, 1):
            return True
        return greatest_growth(self._state, self._norms_of(good), self._norms_now()) > _WRECK_GROWTH

    def check_loss(
        self, step: int, loss: float, norm: float, evidence: Evidence, key: Hashable
    ) -> DroppedStep | None:
        good, tracked = self._snapshots.good, self._losses[key]
        self._latest = tracked
        rise = tracked.see(step, loss, good.baselines.get(key) if good else None)
        replay = evidence() if tracked.monitor.lasted or rise is not None else None
        drop = self._check_high_loss(step, loss, norm, replay)
        if drop is None and rise is not None:
            drop = self._check_rise(rise, norm, replay) or self._skip_if_spike(rise)
        if drop is None:
            tracked.recent.append(loss)
        return drop

    def check_overflow(self, step: int, replay: Replay | None) -> DroppedStep | None:
        if (test := self._test()) is None:
            return None
        found = None if replay is None else test.by_replay(replay, margins_needed(lasted=1))
        if found:
            return self._on_strong_evidence(step, messages.EXPLODED)
        if found is None and test.outgrown():
            return self._on_strong_evidence(step, messages.OVERFLOWED_AND_OUTGROWN)
        if (rise := self._latest.rise) is None:
            return None
        rise.overflows.add(step)
        rise.growth = self._growth(test.snapshot, self._norms_now())
        return self._check_blow_up(rise, test, replay) if rise.blames_updates else None

    def check_outgrown(self, step: int) -> DroppedStep | None:
        if (test := self._test()) is None or not test.outgrown():
            return None
        return self._on_strong_evidence(step, messages.OUTGROWN)

    def check_before_save(self, step: int, latest: Replay | None) -> DroppedStep | bool:
        if (test := self._test()) is None or (self.loss_is_normal(step) and not test.outgrown()):
            return True
        if latest is None or not test.by_replay(latest, margins_needed(lasted=1)):
            return False
        return self._on_strong_evidence(step, messages.EXPLODED) or False

    def is_damaged(self, candidate: Snapshot, step: int) -> bool:
        """Whether a snapshot has a raised loss, and weights that have doubled since the last."""
        good, rise = self._snapshots.good, self._latest.rise
        if good is None or good is candidate or rise is None or rise.lasted > _RELAPSE_STEPS:
            return False
        level = Baseline.of(list(self._latest.recent), step + 1 - candidate.step).level
        return (
            rise.baseline.is_raised(level)
            and self._growth(good, self._norms_of(candidate)) >= _SUSPECT_GROWTH
        )

    def note_trusted(self, snapshot: Snapshot, step: int) -> None:
        """Measure each loss against this snapshot from now on."""
        self._innocent_norms = None
        self._highest_rate = max(self._highest_rate, learning_rate_of(snapshot))
        for key, each in self._losses.items():
            each.rise = None
            if each.recent:
                steps = min(step + 1 - snapshot.step, _RECENT_LOSSES // 2)
                snapshot.baselines[key] = Baseline.of(list(each.recent), steps)

    def note_rollback(self) -> None:
        self._innocent_norms = None
        for each in self._losses.values():
            each.monitor.lasted, each.rise, each.verdict = 0, None, None
            each.recent.clear()

    def stop_being_eager(self, step: int) -> None:
        """Rollbacks on weak evidence have not helped, so only warn for a while."""
        self._patient_until = step + _RELAPSE_STEPS

    def _is_eager(self, step: int) -> bool:
        return self._mode == "eager" and step >= self._patient_until

    def _check_high_loss(
        self, step: int, loss: float, norm: float, replay: Replay | None
    ) -> DroppedStep | None:
        monitor = self._latest.monitor
        margins = margins_needed(monitor.lasted)
        if not monitor.lasted or monitor.excess < margins * monitor.margin:
            return None
        if (test := self._test()) is None or self._may_have_forgotten(test.snapshot):
            return None
        found, tracked = None, self._latest
        if replay is not None:
            tracked.verdict = test.judge(replay, margins, tracked.verdict)
            found = tracked.verdict.found
        if not (test.by_gradient(norm) if found is None else found):
            return None
        cause = messages.diverged(monitor.level, loss, by_replay=found is not None)
        return self._on_strong_evidence(step, cause)

    def _may_have_forgotten(self, snapshot: Snapshot) -> bool:
        """Whether the run has learned another task since `snapshot`, with no sign of damage.

        If the first task then comes back, the snapshot does better though nothing is wrong.
        """
        if self._data_changed_at < snapshot.step:
            return False
        return self._growth(snapshot, self._norms_now()) < _SUSPECT_GROWTH

    def _check_rise(self, rise: LossRise, norm: float, replay: Replay | None) -> DroppedStep | None:
        # Gradients that overflowed cannot be tested. Where the updates are under suspicion already,
        # that they have outgrown the scale counts against them.
        has_overflowed = not math.isfinite(norm)
        if has_overflowed and not (rise.blames_updates or rise.step < self._relapse_until):
            return None
        if not rise.test_is_due or (test := self._test()) is None:
            return None
        norms = self._norms_now()
        rise.growth = self._growth(test.snapshot, norms)
        if rise.baseline.noise is None and rise.growth < _SUSPECT_GROWTH:
            return None  # in the first steps of a run, the rise may be nothing but noise
        rise.tests.append(has_overflowed or test.updates_explain(rise.excess, norm))
        rise.learning_rate = max(rise.learning_rate, test.learning_rates()[1])
        if not any(rise.tests):
            self._innocent_norms = norms
            if rise.lasted >= _WEAK_STEPS:
                self._data_changed_at = rise.first_step
        if not rise.blames_updates:
            return None
        if (drop := self._check_blow_up(rise, test, replay)) is not None:
            return drop
        if rise.lasted < _WEAK_STEPS or len(rise.tests) < _WEAK_STEPS - 1:
            return None
        if not self._is_eager(rise.step):
            self._warn(rise.step, rise.first_step, _describe(rise, test))
        elif test.is_not_refuted(replay, rise.baseline.margin / 2):
            cause = _describe(rise, test)
            return DroppedStep("rollback", cause, on_weak_evidence=True, may_be_meant=True)
        else:
            rise.tests.clear()
        return None

    def _check_blow_up(
        self, rise: LossRise, test: DivergenceTest, replay: Replay | None
    ) -> DroppedStep | None:
        if (first := self._latest.first) is None:
            return None
        unit = max(abs(rise.baseline.level), rise.baseline.margin)
        relapse = rise.step < self._relapse_until and len(rise.tests) > 1
        blown_up = any(
            rise.lasted >= least.steps
            and rise.excess >= least.excess * unit
            and rise.growth >= least.growth
            and len(rise.overflows) >= least.overflows
            for least in _BLOW_UPS
        )
        lasting = rise.lasted >= _STEPS_AFTER_RATE_JUMP and rise.excess >= unit
        rate_jumped = (
            rise.learning_rate > _RATE_JUMP * self._highest_rate > 0
            and rise.excess >= (first - rise.baseline.level) / 2
            and (lasting or (relapse and rise.lasted >= _WEAK_STEPS))
        )
        worse_than_first = rise.loss > first
        if not (rate_jumped or (worse_than_first and (blown_up or relapse))):
            return None
        if self._mode != "warn" and not test.is_not_refuted(replay, rise.baseline.margin):
            return None
        cause = _describe(rise, test, first if worse_than_first else None)
        return self._on_strong_evidence(rise.step, cause)

    def _skip_if_spike(self, rise: LossRise) -> DroppedStep | None:
        baseline = rise.baseline
        if self._is_eager(rise.step) and baseline.is_spike(rise.loss) and rise.lasted <= _PATIENCE:
            cause = messages.spike(baseline.level, rise.loss)
            return DroppedStep("skip", cause, on_weak_evidence=True)
        return None

    def _on_strong_evidence(self, step: int, cause: str) -> DroppedStep | None:
        self._relapse_until = step + _RELAPSE_STEPS
        if self._mode != "warn":
            return DroppedStep("rollback", cause, may_be_meant=True)
        rise = self._latest.rise
        self._warn(step, rise.first_step if rise else step, cause)
        return None

    def _growth(self, snapshot: Snapshot, norms: Norms) -> float:
        return growth(self._innocent_norms or self._norms_of(snapshot), norms)

    def _norms_now(self) -> Norms:
        return weight_norms(self._state, self._state.weights())

    def _norms_of(self, snapshot: Snapshot) -> Norms:
        if snapshot.norms is None:
            snapshot.norms = weight_norms(self._state, snapshot.copy.value["model"])
        return snapshot.norms

    def _test(self) -> DivergenceTest | None:
        if (good := self._snapshots.good) is None:
            return None
        self._snapshots.wait()
        allocate = self._snapshots.allocate
        return DivergenceTest(self._state, good, self._latest.monitor, allocate, self._capture)


def _describe(rise: LossRise, test: DivergenceTest, first_loss: float | None = None) -> str:
    return messages.loss_rose(
        steps=(test.snapshot.step, rise.first_step),
        losses=(rise.baseline.level, rise.loss),
        learning_rates=(test.learning_rates()[0], rise.learning_rate),
        growth=rise.growth,
        overflows=len(rise.overflows),
        first_loss=first_loss,
    )
