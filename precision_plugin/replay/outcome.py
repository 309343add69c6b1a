"""How one run of the user's code went, the same on all the ranks that made it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from precision_plugin.base import error_kinds
from precision_plugin.base.error_sites import ErrorSite
from precision_plugin.base.model import ModelTree
from precision_plugin.base.ranks import ALONE, Ranks, could_not_be_shared, site_of
from precision_plugin.replay.origin import Origin


@dataclass(slots=True)
class Outcome:
    """How one run went."""

    loss: float = math.nan
    norm: float = math.nan
    """The norm of the gradients, still scaled."""
    error: Exception | None = None
    origins: Sequence[Origin] = ()
    """After a traced run that failed, the likeliest cause first."""
    site: ErrorSite | None = None
    """Where `error` was raised."""
    stack: str = ""
    """Its traceback, after a probe has let go of the frames."""
    loss_is_excused: bool = False
    """Whether only the gradients count."""
    torchs_norm: Tensor | None = None
    """The norm as `clip_grad_norm_` takes it, if that is how it was read."""

    def repeats(self, first: "Outcome") -> bool:
        """Whether this replay raised the same type at the same line as the `first` run did."""
        return bool(first.site and self.site and first.site.is_repeated_by(self.site))

    @property
    def forward_ok(self) -> bool:
        return self.error is None and (math.isfinite(self.loss) or self.loss_is_excused)

    @property
    def gradients_ok(self) -> bool:
        return self.error is None and math.isfinite(self.norm)

    @property
    def ok(self) -> bool:
        return self.forward_ok and math.isfinite(self.norm)


SOUND = Outcome(0.0, 0.0)
"""That of a run in which nothing was found wrong, or was looked at."""


def run_checked(
    tree: ModelTree,
    ranks: Ranks,
    work: Callable[[], Outcome],
    replayable: Callable[[Exception], bool] = error_kinds.may_be_precision,
) -> Outcome:
    """Do `work`, which ends with a collective of `ranks`. A replayable error is an outcome too.

    It is then that of every rank, and DDP and FSDP have been reset for another pass.
    """
    try:
        return ranks.raising_together(work, replayable)
    except Exception as error:
        if could_not_be_shared(error) or not replayable(error):
            raise
        tree.wrappers.reset(with_ddp=ranks is not ALONE)
        return Outcome(error=error, site=site_of(error))
