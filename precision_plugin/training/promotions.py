"""Record promotions, and make every rank's the same."""

from collections import ChainMap
from collections.abc import Iterable
from typing import NamedTuple

from precision_plugin.base.ranks import Ranks
from precision_plugin.numerics.regions import merged
from precision_plugin.policy.precision import Precision
from precision_plugin.replay.origin import Origin
from precision_plugin.reporting.incidents import IncidentLog
from precision_plugin.training.run_state import RunState


class Promotion(NamedTuple):
    """The message for one promoted module, which is `origin.module`."""

    text: str
    origin: Origin


class PromotionLog:
    """A promotion is in force before it comes here. This tells the user and the other ranks."""

    def __init__(self, precision: Precision, run: RunState, ranks: Ranks, log: IncidentLog) -> None:
        self._precision, self._run, self._ranks, self._log = precision, run, ranks, log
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

    def announce(self, promotions: Iterable[Promotion], alone: bool) -> None:
        """`alone` says that the other ranks took no part in the replay."""
        for promotion in promotions:
            self._log.record(self._run.step, "promote", *promotion)
            if alone and self._ranks.size > 1:
                self._unshared.append(promotion)

    def widen_buffer(self, name: str, promotion: Promotion) -> None:
        """This waits for `share`, since DDP broadcasts buffers and needs one dtype for each."""
        self._unshared_buffers[name] = promotion

    def confirm(self) -> None:
        confirmed, self.provisional = self.provisional, []
        self.announce(confirmed, alone=True)

    def share_if_any(self) -> None:
        """Like `share`, with no collective unless the ranks' latest sum told of a promotion."""
        if self._ranks.size == 1 or self._ranks.heard_news:
            self.share()

    def share(self) -> None:
        """Take over what other ranks have promoted by themselves. All ranks call this together."""
        self.confirm()
        if self._ranks.all(not (self._unshared or self._unshared_buffers)):
            return
        regions = self._precision.regions
        own = regions.plan
        unshared = own, self._unshared, self._unshared_buffers
        plans, news, buffers = zip(*self._ranks.gather(unshared), strict=True)
        self._unshared, self._unshared_buffers = [], {}
        for name, promotion in ChainMap(*buffers).items():
            if name not in self.wide_buffers:
                self.wide_buffers.append(name)
                self._log.record(self._run.step, "upcast", *promotion)
        regions.apply(merged(plans))
        firsts = {each.origin.module: each for told in news[::-1] for each in told}
        self.announce([each for name, each in firsts.items() if name not in own], alone=False)
