"""All that is known of one loss. Each optimizer of a GAN has its own."""

from collections import deque

from precision_plugin.rollback.divergence import ReplayVerdict
from precision_plugin.rollback.loss_monitor import LossMonitor
from precision_plugin.rollback.loss_rise import LEVEL_STEPS, Baseline, LossRise

PATIENCE = 50
"""For how many raised steps snapshots wait for a verdict, and "eager" skips spikes."""

_RECENT_LOSSES = 20
_LEAST_SWING_STEPS = 5
_SWING_HALF_LIFE = 500


class LossHistory:
    """Measures each loss against its recent level, and against its level at a good state."""

    def __init__(self) -> None:
        self.monitor = LossMonitor()
        self.recent: deque[float] = deque(maxlen=_RECENT_LOSSES)
        self.first = 0.0
        """That of the untrained model, or of the weights that were loaded or accepted."""
        self.rise: LossRise | None = None
        self.verdict: ReplayVerdict | None = None
        self._seen = 0
        self._swing, self._swing_step = 0.0, 0

    def see(self, step: int, loss: float, baseline: Baseline | None) -> LossRise | None:
        """Return the rise that this step adds to, if its loss is raised."""
        self.monitor.see(step, loss)
        self.first = self.first if self._seen else loss
        self._seen += 1
        if self.rise is not None and self.rise.jumps_again(loss):
            self.end_rise()
        raised = baseline is not None and baseline.is_raised(loss)
        if self.rise is None and baseline is not None and raised:
            self.rise = LossRise(baseline, step)
        if self.rise is not None:
            self.rise.see(step, loss)
            if self.rise.has_ended:
                self.end_rise()
        return self.rise if raised else None

    def end_rise(self) -> None:
        """The run has got over it, or has gone on from there."""
        rise, self.rise = self.rise, None
        if rise is not None and rise.lasted >= _LEAST_SWING_STEPS and rise.peak > self.swing:
            self._swing, self._swing_step = rise.peak, rise.step

    def note_rollback(self) -> None:
        self.monitor.lasted, self.rise, self.verdict = 0, None, None
        self.recent.clear()

    def baseline(self, learning_rate: float = 0) -> Baseline:
        """Return the level now. It falls fast in the first steps, so then only the latest count."""
        steps = min(max(self._seen // 3, 1), LEVEL_STEPS)
        return Baseline.of(list(self.recent), steps, learning_rate)

    def is_usual(self, loss: float) -> bool:
        """Whether a loss is like the recent ones, which may have a long tail."""
        return loss <= max(self.recent, default=loss) or not self.baseline().is_raised(loss)

    def learned(self, baseline: Baseline) -> float:
        """Return how far the loss had fallen. That is next to nothing in a GAN, or on a resume."""
        return self.first - baseline.level

    @property
    def swing(self) -> float:
        """The greatest rise that the run has lived through. It is slowly forgotten."""
        age = self.monitor.step - self._swing_step
        return float(self._swing * 0.5 ** (max(age, 0) / _SWING_HALF_LIFE))

    @property
    def in_doubt(self) -> bool:
        rise = self.rise
        blamed = rise is not None and rise.blames_updates and rise.lasted <= PATIENCE
        return blamed or bool(self.monitor.lasted)
