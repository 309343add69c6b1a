"""Autocast's cache of the half copies of weights.

[Note: weight cache]
With the cache, the gradients of a weight that is used twice are summed in half, and without it in
fp32. So a run has stock's bits only if the cache is on where stock has it on, and lives as long.
torch drops it when the outermost autocast of a thread ends, whether or not that one is enabled.
We also drop it where a cast would be stale: at an update, a replay, a promotion and a rollback.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

import torch


@contextmanager
def switched(enabled: bool | None) -> Iterator[None]:
    """Like autocast's `cache_enabled`, where None leaves the cache as it is."""
    before = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(before if enabled is None else enabled)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(before)


@dataclass(frozen=True)
class CacheState:
    """Whether the cache is on, and how many autocast contexts keep it alive."""

    enabled: bool
    nesting: int

    @classmethod
    def now(cls) -> Self:
        torch.autocast_increment_nesting()  # torch has no getter
        return cls(torch.is_autocast_cache_enabled(), torch.autocast_decrement_nesting())

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Run a block as if the contexts that were entered since `now` were not open."""
        surplus = range(self.now().nesting - self.nesting)
        for _ in surplus:
            torch.autocast_decrement_nesting()
        try:
            with switched(self.enabled):
                yield
        finally:
            for _ in surplus:
                torch.autocast_increment_nesting()
