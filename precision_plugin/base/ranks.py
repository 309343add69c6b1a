"""How the processes of a run reach one verdict.

Every rank replays in step with the others, and every result that a decision rests on is shared
before it is looked at. So the same code makes the same decisions everywhere, and collectives inside
the model (DDP, FSDP, SyncBatchNorm) always find their partners.

The ranks communicate on the host, in a side channel, where our collectives cannot be paired with
the model's.

[Note: collectives that only queue]
NCCL returns from a collective at once, and the host waits at its next read of the device. So if one
rank raises before a collective, the others go on, with a device that will never answer.

- They meet before they read how a pass went, and so hear of the error while they still can.
- A rank that has raised is then met, but may be some collectives behind. Those of a replay would be
  paired with the wrong ones. So the ranks compare their counts, and if these differ, all raise.
"""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NoReturn, Self, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from precision_plugin.base.error_sites import ErrorSite
from precision_plugin.base.parallel import collectives_by_group
from precision_plugin.base.side_channel import SideChannel, side_channel_of

T = TypeVar("T")

ERROR_TIMEOUT = timedelta(seconds=20)
"""How long a rank that has raised waits for the others, which may be stuck waiting for it."""

_FIGURES = 4
_WIDTH = 2 + _FIGURES
"""Whether a rank has raised, whether it has news, and the figures."""
_ERRORS = (
    *(torch.OutOfMemoryError, MemoryError, AssertionError, TypeError, KeyError, IndexError),
    *(ValueError, RuntimeError, Exception),
)


class Ranks:
    """Each method must be called by all the ranks. With one process they cost nothing.

    Each begins with a sum of one fixed shape, which is where a rank that has raised meets them.
    """

    def __init__(self, channel: SideChannel | None = None) -> None:
        self._channel: Any = channel
        self._group: Any = channel.group if channel else None
        self.rank: int = channel.group.rank() if channel else 0
        self.size: int = channel.group.size() if channel else 1
        self.news: dict[str, Callable[[], bool]] = {}
        """By topic, whether this rank has something to share. That goes along with every sum."""
        self.meetings = 0
        """How many collectives there have been."""
        self.heard_news = False
        """Whether any rank had, at the latest sum."""
        self.are_out_of_step = False
        """Whether an error has left a collective unpaired. A read of the device may never end."""
        self._in_step_at: dict[str, int] = {}
        """How many collectives the model's groups had had, at the latest sum with no error."""

    @classmethod
    def world(cls, alone: bool = False) -> Self:
        """`alone` is for a run that the other processes of the group take no part in."""
        return cls(None if alone or process_rank() is None else side_channel_of(dist.group.WORLD))

    def sync(self, meanwhile: Callable[[], object] = bool) -> None:
        """A barrier. If a rank came to it with an error, all raise that.

        `meanwhile` is called now and then, for as long as another rank is late.
        """
        if self.size > 1:
            self.all_reduce_sum(meanwhile=meanwhile)

    def all_come(self) -> bool:
        """A barrier that the others may never come to. After False, do not meet again."""
        if self.size == 1:
            return True
        try:
            self._group.monitored_barrier(ERROR_TIMEOUT)
        except RuntimeError:
            return False
        return True

    def all_reduce_sum(
        self, *figures: float, meanwhile: Callable[[], object] = bool
    ) -> list[float]:
        """Sum up to four floats over the ranks. If a rank came with an error, all raise that."""
        if self.size == 1:
            return list(figures)
        self.meetings += 1
        has_news = any(each() for each in self.news.values())
        padded = [0, has_news, *figures, *[0] * _WIDTH][:_WIDTH]
        failed, news, *sums = self._channel.sum(
            torch.tensor(padded, dtype=torch.float64, device="cpu"), meanwhile=meanwhile
        ).tolist()
        self.heard_news = news > 0
        if failed:
            self._raise_first(None)
        self._in_step_at = collectives_by_group()
        return list(sums[: len(figures)])

    def meet_before_reading(self) -> None:
        """Call between a pass and the read of it. See [Note: collectives that only queue]."""
        if self.size > 1 and self._channel.model_only_queues:
            self.sync()

    def everywhere(self, flags: list[bool]) -> list[bool]:
        """Return which of `flags` are true on all ranks."""
        if self.size == 1 or not flags:
            return flags
        if len(flags) <= _FIGURES:
            return [count == self.size for count in self.all_reduce_sum(*flags)]
        self.sync()
        counts = self._channel.sum(torch.tensor(flags, dtype=torch.int64, device="cpu"))
        return [count == self.size for count in counts.tolist()]

    def all(self, flag: bool) -> bool:
        return flag if self.size == 1 else self.everywhere([flag])[0]

    def gather(self, value: T) -> list[T]:
        if self.size == 1:
            return [value]
        self.sync()
        values: list[T] = self._channel.gather(value)
        return values

    def first(self, value: T | None) -> T | None:
        """Return the value of the lowest rank that has one."""
        if self.all(value is None):
            return None
        return next(each for each in self.gather(value) if each is not None)

    def broadcast_object(self, value: T) -> T:
        """Return rank 0's value."""
        box = [value]
        if self.size > 1:
            self.sync()
            dist.broadcast_object_list(box, 0, self._group)
        return box[0]

    def broadcast(self, tensor: Tensor, source: int) -> None:
        """Overwrite a dense host tensor with that of the rank `source`."""
        as_bytes = tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)
        self.sync()
        dist.broadcast(as_bytes, source, self._group)

    def raising_together(
        self, work: Callable[[], T], worth_sharing: Callable[[Exception], bool]
    ) -> T:
        """Do `work`, which ends with a collective. If it raises, the others do too from theirs."""
        try:
            return work()
        except Exception as error:
            if self.size == 1 or hasattr(error, "_on_rank") or not worth_sharing(error):
                raise
            has_failed = torch.eye(_WIDTH, dtype=torch.float64, device="cpu")[0]
            try:
                self._channel.sum(has_failed, ERROR_TIMEOUT)
            except RuntimeError:
                self._rule_out_replay(
                    error,
                    f"Rank {self.rank} raised this, and the others did not come to replay it. They "
                    "are probably waiting for it in a collective inside the model.",
                )
                raise error from error.__cause__
            self._raise_first(error)

    def raised_elsewhere(self, error: Exception) -> bool:
        return bool(getattr(error, "_on_rank", self.rank) != self.rank)

    def _raise_first(self, own: Exception | None) -> NoReturn:
        """Raise the lowest rank's error, with the site that every rank's verdict will rest on."""
        told = None
        if own is not None:
            told = (
                next(kind for kind in _ERRORS if isinstance(own, kind)),
                str(own),
                ErrorSite.of(own),
            )
        everyone, begun = zip(
            *self._channel.gather((told, self._begun_since_in_step())), strict=True
        )
        rank, (kind, text, site) = next((i, each) for i, each in enumerate(everyone) if each)
        error: Any = own
        if told is None or told[0] is not kind:
            error = kind(text)
            error.add_note(f"It was raised on rank {rank}.")
        error._on_rank, error._site = self.rank if error is own else rank, site
        if _counts_differ(begun):
            self._rule_out_replay(
                error,
                f"Rank {rank} raised this, and the ranks have begun different numbers of the "
                "model's collectives. None can replay it or go on, so all of them raise.",
            )
        raise error

    def _rule_out_replay(self, error: Any, why: str) -> None:
        error.add_note(why)
        error._ranks_disagree = self.are_out_of_step = True

    def _begun_since_in_step(self) -> dict[str, int]:
        """Not since the start, as gloo also counts a `send`, which only two ranks take part in."""
        now = collectives_by_group()
        now.pop(self._group.group_name, None)
        return {name: count - self._in_step_at.get(name, 0) for name, count in now.items()}


def _counts_differ(by_rank: Sequence[dict[str, int]]) -> bool:
    """Each rank knows only of the groups that it is in."""
    counts = {pair for groups in by_rank for pair in groups.items()}
    return len(counts) > len({name for name, _ in counts})


def site_of(error: Exception) -> ErrorSite:
    """Return where an error was raised, on whichever rank that was."""
    return getattr(error, "_site", None) or ErrorSite.of(error)


def could_not_be_shared(error: BaseException) -> bool:
    """Whether this has left the other ranks out of reach or out of step, so none can replay."""
    return hasattr(error, "_ranks_disagree")


ALONE = Ranks()


def process_rank() -> int | None:
    """Return this process's rank, if it is one of several."""
    several = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
    return dist.get_rank() if several else None
