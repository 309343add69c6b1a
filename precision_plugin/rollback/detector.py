"""Decide what a raised loss means, and what the `divergence` setting does about it.

A run has diverged if its loss stays up after one of three things:

    burst     the learning rate jumped far above any that the run has borne
    leap      the loss left its recent level far behind, and the good state does far better
    runaway   the loss and the weights have doubled, and the gradient blames the updates

Soon after a leap or a runaway, it is enough that the updates have lost half of what was learned.
Any other rise that the gradient blames on the updates is weak evidence, since a warm restart and
a GAN's swings look like that too.

                       "warn"     "rollback"   "eager"
    it has diverged    warn       roll back    roll back
    weak evidence      warn       warn         roll back
    a spike            nothing    nothing      skip the update
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable

from precision_plugin.replay.replay import Replay
from precision_plugin.replay.undo import Undo
from precision_plugin.reporting import rollback_messages as messages
from precision_plugin.rollback.burst_harm import Harm
from precision_plugin.rollback.bursts import Burst, Bursts, Stage
from precision_plugin.rollback.divergence import DivergenceTest
from precision_plugin.rollback.dropped_step import DroppedStep
from precision_plugin.rollback.loss_history import PATIENCE, LossHistory
from precision_plugin.rollback.loss_monitor import LONGEST, margins_needed
from precision_plugin.rollback.loss_rise import Baseline, LossRise
from precision_plugin.rollback.snapshots import Snapshot, Snapshots
from precision_plugin.rollback.training_state import TrainingState
from precision_plugin.rollback.weight_sizes import WeightSizes

Evidence = Callable[[], Replay | None]
"""Returns what computes the step's loss again, if anything can. A healthy step never asks."""

_FEW_STEPS = 5
_SUSPECT_GROWTH = 2
_LONG_WAIT = 200
"""For how many steps a damaged state is not trusted, a relapse is feared, or "eager" gives up."""


class DivergenceDetector:
    """Watches the losses and the learning rates. It reads the weights while a loss is raised."""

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
        self.bursts = Bursts(state)
        self.reset()

    def reset(self) -> None:
        self.bursts.reset()
        self._sizes = WeightSizes(self._state, self._snapshots)
        self._losses: dict[Hashable, LossHistory] = defaultdict(LossHistory)
        self._latest = LossHistory()
        self._patient_until = self._relapse_until = 0
        self._data_changed_at = -1
        """The first step of the latest lasting rise that the updates were not to blame for."""

    # Questions.

    def loss_is_normal(self, step: int) -> bool:
        """Whether no loss is in doubt. Optimizers may take turns, each with a loss of its own."""
        recent, in_burst = step - len(self._losses), self.bursts.current is not None
        return not any(
            (x.in_doubt or (in_burst and x.rise is not None)) and x.monitor.step >= recent
            for x in self._losses.values()
        )

    @property
    def blames_updates(self) -> bool:
        """Whether the gradient blames the updates for a loss that is raised now."""
        return any(x.rise is not None and x.rise.blames_updates for x in self._losses.values())

    def is_high(self, loss: float, key: Hashable) -> bool:
        """Whether a loss that has yet to be checked has just left its recent level far behind."""
        if (history := self._losses.get(key)) is None:
            return False
        monitor = history.monitor
        return loss - monitor.level - (monitor.excess if monitor.lasted else 0) > monitor.margin

    def is_wreck(self, loss: float, key: Hashable) -> bool:
        """Whether weights have grown many times over, and do worse than those the run began with.

        Nobody means that, so it is damage even if no optimizer did it.
        """
        history = self._losses.get(key)
        return (history is None or loss > history.first) and self._sizes.any_has_blown_up()

    def is_damaged(self, candidate: Snapshot, step: int) -> bool:
        """Whether a state has a raised loss, and weights that have doubled since the good one."""
        rise = self._latest.rise
        if self._snapshots.good is candidate or rise is None or rise.lasted > _LONG_WAIT:
            return False
        is_raised = rise.baseline.is_raised(self._latest.baseline().level)
        return is_raised and self._sizes.growth(until=candidate) >= _SUSPECT_GROWTH

    # Verdicts.

    def check_loss(
        self, step: int, loss: float, norm: float, evidence: Evidence, key: Hashable
    ) -> DroppedStep | None:
        good, history = self._snapshots.good, self._losses[key]
        baseline = good.baselines.get(key) if good else None
        self._latest = history
        rise, burst = history.see(step, loss, baseline), self.bursts.see(step)
        if burst is not None and burst.first_step == step:
            burst.began_calmly = history.is_usual(loss)
        drop = None
        if history.monitor.lasted or rise is not None or burst is not None:
            replay = evidence()
            drop = self._check_leap(step, loss, norm, replay)
            if drop is None and burst is not None and baseline is not None:
                harm = burst.harms.setdefault(key, Harm(baseline))
                harm.see(loss, baseline)
                drop = self._check_burst(step, burst, harm, norm, replay)
            if drop is None and rise is not None:
                drop = self._check_rise(rise, norm, replay) or self._skip_if_spike(rise)
        if drop is None:
            history.recent.append(loss)
        return drop

    def check_overflow(self, step: int, replay: Replay | None) -> DroppedStep | None:
        """An overflow is a leap with no loss to measure, or the end of a runaway."""
        if (test := self._test()) is None:
            return None
        found = None if replay is None else test.by_replay(replay, margins_needed(lasted=1))
        if found:
            return self._diverged(step, messages.EXPLODED)
        if found is None and self._sizes.is_outgrown():
            return self._diverged(step, messages.OVERFLOWED_AND_OUTGROWN)
        if (rise := self._latest.rise) is None:
            return None
        rise.overflows.add(step)
        return self._check_runaway(rise, replay)

    def check_outgrown(self, step: int) -> DroppedStep | None:
        return self._diverged(step, messages.OUTGROWN) if self._sizes.is_outgrown() else None

    def check_before_save(self, step: int, latest: Replay | None) -> DroppedStep | bool:
        if (test := self._test()) is None:
            return True
        if self.loss_is_normal(step) and not self._sizes.is_outgrown():
            return True
        if latest is None or not test.by_replay(latest, margins_needed(lasted=1)):
            return False
        return self._diverged(step, messages.EXPLODED) or False

    # What has been done.

    def note_trusted(self, snapshot: Snapshot, step: int) -> None:
        """Measure each loss against this state from now on."""
        self._sizes.forget_innocent()
        rates = self.bursts.current.before if self.bursts.current else self.bursts.rates
        for key, each in self._losses.items():
            each.end_rise()
            if each.recent:
                snapshot.baselines[key] = each.baseline(max(rates, default=0))

    def note_rollback(self) -> None:
        self._sizes.forget_innocent()
        for each in self._losses.values():
            each.note_rollback()

    def stop_being_eager(self, step: int) -> None:
        """Rollbacks on weak evidence have not helped, so only warn for a while."""
        self._patient_until = step + _LONG_WAIT

    # The three rules.

    def _check_burst(
        self, step: int, burst: Burst, harm: Harm, norm: float, replay: Replay | None
    ) -> DroppedStep | None:
        """The rate has come back and the loss has not, or else both have long stayed far up."""
        if burst.stage is Stage.UNDONE or (test := self._test()) is None:
            return None
        rise, baseline = self._latest.rise, harm.baseline
        if not burst.began_calmly and (rise is None or not rise.blamed_at_first):
            return None  # the data changed along with the rate
        has_passed = burst.stage is Stage.PASSED
        if has_passed and burst.is_wild and math.isfinite(norm):
            harm.blamed.append(test.rise_from_updates(norm))
        if harm.steps % _FEW_STEPS or not (has_passed or harm.steps >= LONGEST):
            return None
        growth = self._sizes.growth()
        if not has_passed:  # it may be the schedule that was meant
            gap = max(abs(baseline.level), self._half_of_learned(baseline))
        else:  # inflated weights learn slowly, so then the loss must have fallen
            gap = 0 if growth >= _SUSPECT_GROWTH else baseline.margin_of_median(harm.steps)
        if harm.excess > gap and not self._is_refuted(replay, gap / 2):
            found = messages.not_back(baseline.level, baseline.level + harm.excess)
        elif harm.is_hidden_in_noise:
            found = messages.blamed_for(harm.share_blamed)
        else:
            return None
        cause = messages.burst(burst.first_step, burst.jump, found, growth)
        if test.snapshot.is_whole or harm.excess > self._half_of_learned(baseline):
            return self._diverged(step, cause, burst.first_step)
        self._warn(step, burst.first_step, cause)  # a checkpoint may lie too far back to be a gain
        return None

    def _check_leap(
        self, step: int, loss: float, norm: float, replay: Replay | None
    ) -> DroppedStep | None:
        """The further the loss is above its recent level, the less long it must stay there."""
        history, monitor = self._latest, self._latest.monitor
        margins = margins_needed(monitor.lasted)
        if not monitor.lasted or monitor.excess < margins * monitor.margin:
            return None
        if (test := self._test()) is None or self._may_have_forgotten(test.snapshot):
            return None
        found = None
        if replay is not None:
            history.verdict = test.judge(replay, margins, history.verdict)
            found = history.verdict.found
        if by_gradient := found is None:
            found = monitor.is_vast and test.updates_explain(monitor.excess, norm)
        cause = messages.leap(monitor.level, loss, by_gradient)
        return self._diverged(step, cause) if found else None

    def _check_runaway(self, rise: LossRise, replay: Replay | None) -> DroppedStep | None:
        """As with a leap, a greater loss need not last as long. Nor need one that overflows."""
        lasted = LONGEST if len(rise.overflows) > 1 else rise.lasted
        is_relapse = rise.step < self._relapse_until
        has_lasted = lasted >= _FEW_STEPS or (is_relapse and len(rise.tests) > 1)
        if not (has_lasted and rise.blames_updates and rise.always_blamed):
            return None
        least = self._half_of_learned(rise.baseline)
        if not is_relapse:
            least = margins_needed(lasted) * max(least, abs(rise.baseline.level))
            if self._sizes.growth() < _SUSPECT_GROWTH or not self._is_more_than_a_swing(rise):
                return None
        if rise.excess < least or self._is_refuted(replay, rise.baseline.margin):
            return None
        return self._diverged(rise.step, self._describe(rise))

    # Weaker evidence.

    def _check_rise(self, rise: LossRise, norm: float, replay: Replay | None) -> DroppedStep | None:
        """Ask the gradient whether the updates are to blame, and judge the rise if they are."""
        if not rise.test_is_due or (test := self._test()) is None:
            return None
        # Gradients that overflowed cannot be tested. Where the updates are under suspicion already,
        # that they have outgrown the scale counts against them.
        has_overflowed = not math.isfinite(norm)
        if has_overflowed and not (rise.blames_updates or rise.step < self._relapse_until):
            return None
        if rise.baseline.noise is None and self._sizes.growth() < _SUSPECT_GROWTH:
            return None  # in the first steps of a run, the rise may be nothing but noise
        rise.tests.append(has_overflowed or test.updates_explain(rise.excess, norm))
        if not any(rise.latest_tests):
            self._sizes.note_innocent()
            if rise.lasted >= _FEW_STEPS:
                self._data_changed_at = rise.first_step
        if not rise.blames_updates:
            return None
        return self._check_runaway(rise, replay) or self._on_weak_evidence(rise, replay)

    def _on_weak_evidence(self, rise: LossRise, replay: Replay | None) -> DroppedStep | None:
        if not self._is_eager(rise.step):
            if rise.lasted >= LONGEST and rise.always_blamed and self._is_more_than_a_swing(rise):
                self._warn(rise.step, rise.first_step, self._describe(rise))
        elif rise.lasted >= _FEW_STEPS and len(rise.tests) >= _FEW_STEPS - 1:
            if not self._is_refuted(replay, rise.baseline.margin / 2):
                cause = self._describe(rise)
                return DroppedStep("rollback", cause, on_weak_evidence=True, may_be_meant=True)
            rise.tests.clear()
        return None

    def _is_more_than_a_swing(self, rise: LossRise) -> bool:
        """Whether it is large beside the loss, what was learned and the run's earlier rises."""
        history, baseline = self._latest, rise.baseline
        least = abs(baseline.level) / 4, history.learned(baseline) / 10, 2 * history.swing
        has_all_but_passed = rise.excess < rise.peak / 100
        return rise.excess > max(least) and not has_all_but_passed

    def _skip_if_spike(self, rise: LossRise) -> DroppedStep | None:
        baseline = rise.baseline
        if self._is_eager(rise.step) and baseline.is_spike(rise.loss) and rise.lasted <= PATIENCE:
            cause = messages.spike(baseline.level, rise.loss)
            return DroppedStep("skip", cause, on_weak_evidence=True)
        return None

    def _is_eager(self, step: int) -> bool:
        return self._mode == "eager" and step >= self._patient_until

    # What the rules share.

    def _diverged(self, step: int, cause: str, since: int | None = None) -> DroppedStep | None:
        if self._mode != "warn":
            if self.bursts.current is None:  # a burst's cause goes away by itself
                self._relapse_until = step + _LONG_WAIT
            return DroppedStep("rollback", cause, may_be_meant=True)
        rise = self._latest.rise
        self._warn(step, since or (rise.first_step if rise else step), cause)
        return None

    def _half_of_learned(self, baseline: Baseline) -> float:
        """After a resume little was learned, so this is at least a quarter of the loss itself."""
        return max(self._latest.learned(baseline) / 2, abs(baseline.level) / 4, baseline.margin)

    def _is_refuted(self, replay: Replay | None, gap: float) -> bool:
        """Whether a replay shows that going back would not gain `gap`."""
        test = None if self._mode == "warn" else self._test()
        return test is not None and not test.is_not_refuted(replay, gap)

    def _may_have_forgotten(self, good: Snapshot) -> bool:
        """Whether the run has learned another task since the good state, with no sign of damage.

        If the first task then comes back, that state does better though nothing is wrong.
        """
        return self._data_changed_at >= good.step and self._sizes.growth() < _SUSPECT_GROWTH

    def _describe(self, rise: LossRise) -> str:
        good = self._snapshots.good
        return messages.loss_rose(
            steps=(good.step if good else 0, rise.first_step),
            losses=(rise.baseline.level, rise.loss),
            learning_rates=(rise.baseline.learning_rate, max(self.bursts.rates, default=0)),
            growth=self._sizes.growth(),
            overflows=len(rise.overflows),
        )

    def _test(self) -> DivergenceTest | None:
        if (good := self._snapshots.good) is None:
            return None
        self._snapshots.wait()
        allocate = self._snapshots.allocate
        return DivergenceTest(self._state, good, self._latest.monitor, allocate, self._capture)
