"""Run a forward that no backward will follow, without keeping its activations.

`torch.no_grad` would do that too, but models take other branches under it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

import torch

_HOOKS_REFUSED = "saved tensor hooks"
"""In the error of `torch.func.grad` and its kin."""


class Graphless:
    """Throws away what autograd saves, and notes whether the forward asked for it back."""

    def __init__(self) -> None:
        self._was_unpacked = False

    @contextmanager
    def running(self) -> Iterator[None]:
        with torch.autograd.graph.saved_tensors_hooks(lambda _: None, self._unpack):
            yield

    def got_in_the_way(self, error: Exception) -> bool:
        """Whether the forward raised because it holds a backward, as a gradient penalty does."""
        return self._was_unpacked or _HOOKS_REFUSED in str(error)

    def _unpack(self, _: None) -> NoReturn:
        self._was_unpacked = True
        raise RuntimeError("This tensor was made in a replay that kept no graph.")
