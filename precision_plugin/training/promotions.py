"""Record promotions, and make every rank's the same."""

from collections import ChainMap
from collections.abc import Iterable

from precision_plugin.base.ranks import ALONE, Ranks
from precision_plugin.healing.healer import Promotion
from precision_plugin.numerics.loss_scale import LossScale
from precision_plugin.numerics.regions import merged, promoted_in
from precision_plugin.policy.precision import Precision
from precision_plugin.replay.origin import Origin
from precision_plugin.reporting.incidents import Action, IncidentLog, logger
from precision_plugin.training.counters import Counters


class PromotionLog:
    """A promotion is in force before it comes here. This tells the user and the other ranks."""

    def __init__(
        self, precision: Precision, counters: Counters, ranks: Ranks, log: IncidentLog
    ) -> None:
        self._precision, self._counters, self._ranks, self._log = precision, counters, ranks, log
        self._unshared: list[Promotion] = []
        self.provisional: list[Promotion] = []
        """Those of model calls in the present step. If the weights turn out to have blown up,
        the step ends in a rollback, and these are never announced."""
        self._unshared_buffers: dict[str, Promotion] = {}
        self.wide_buffers: list[str] = []
        """Half buffers that all ranks keep in fp32, from the start of the next step."""
        ranks.news["promotion"] = lambda: self.has_unshared or bool(self._unshared_buffers)

    @property
    def has_unshared(self) -> bool:
        """Whether this rank has a promotion that the others lack."""
        return bool(self._unshared or self.provisional)

    @property
    def scale(self) -> LossScale:
        return self._counters.scale

    def announce(self, promotions: Iterable[Promotion], ranks: Ranks) -> None:
        """`ranks` are those that took part in the replay."""
        for promotion in promotions:
            self._log.record(self._counters.step, "promote", *promotion)
            if ranks.size < self._ranks.size:
                self._unshared.append(promotion)

    def record(self, action: Action, text: str, origin: Origin | None) -> None:
        self._log.record(self._counters.step, action, text, origin)

    def raise_scale(self, value: float, text: str, origin: Origin) -> None:
        self._counters.set_scale(value)
        self._log.record(self._counters.step, "rescale", text, origin)

    def note_plan(self) -> None:
        self._log.note_promoted(self._counters.step, promoted_in(self._precision.plan))

    def warn(self, text: str, ranks: Ranks) -> None:
        own = {"own": True} if ranks.size < self._ranks.size else {}
        logger.warning("step %d: %s", self._counters.step, text, extra=own)

    def widen_buffer(self, name: str, promotion: Promotion) -> None:
        """This waits for `share`, since DDP broadcasts buffers and needs one dtype for each."""
        self._unshared_buffers[name] = promotion

    def confirm(self) -> None:
        confirmed, self.provisional = self.provisional, []
        self.announce(confirmed, ALONE)

    def share_if_any(self) -> None:
        """Like `share`, with no collective unless the ranks' latest sum told of a promotion."""
        has_news = self.provisional or self._unshared_buffers
        if has_news if self._ranks.size == 1 else self._ranks.heard_news:
            self.share()

    def share(self) -> None:
        """Take over what other ranks have promoted by themselves. All ranks call this together."""
        self.confirm()
        if self._ranks.all(not (self._unshared or self._unshared_buffers)):
            return
        own = self._precision.plan
        unshared = own, self._unshared, self._unshared_buffers
        plans, news, buffers = zip(*self._ranks.gather(unshared), strict=True)
        self._unshared, self._unshared_buffers = [], {}
        for name, promotion in ChainMap(*buffers).items():
            if name not in self.wide_buffers:
                self.wide_buffers.append(name)
                self._log.record(self._counters.step, "upcast", *promotion)
        with self._precision.trial():
            self._precision.regions.apply(merged(plans))
        firsts = {each.origin.module: each for told in news[::-1] for each in told}
        self.announce([each for name, each in firsts.items() if name not in own], self._ranks)
