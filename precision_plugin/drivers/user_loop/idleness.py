"""Notice a guard that the loop goes round, and say so once."""

import weakref
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from precision_plugin.reporting import idle_messages
from precision_plugin.reporting.idle_messages import Advice
from precision_plugin.reporting.incidents import logger

_ENOUGH = 3
"""A set-up may have a backward or two of its own."""
_MOST_BACKWARDS_IN_A_STEP = 1024
"""A fused optimizer does not count its edits of a weight, so there must be another sign."""


class Idleness:
    """Counts what a `UserLoop` is shown."""

    def __init__(self, advice: Advice) -> None:
        self._advice = advice
        self._said: set[str] = set()
        self.has_seen_a_call = False
        self._backwards = self._unseen_backwards = self._unseen_updates = 0
        self._version = 0
        self._hook: RemovableHandle | None = None

    @property
    def has_seen_enough(self) -> bool:
        return self._backwards >= _ENOUGH

    def say(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            logger.warning("%s", text)

    def note_backward(self, number_in_step: int, weight: Tensor | None) -> None:
        """`weight` is any that an update would edit."""
        self.stop_watching()
        self._backwards += 1
        if self._backwards == _ENOUGH and not self.has_seen_a_call:
            self.say(idle_messages.no_forward(self._advice))
        version = 0 if weight is None else weight._version
        has_moved, self._version = version != self._version, version
        self._unseen_updates = self._unseen_updates + has_moved if number_in_step > 1 else 0
        if self._unseen_updates > _ENOUGH or number_in_step > _MOST_BACKWARDS_IN_A_STEP:
            self.say(idle_messages.no_update(self._advice))

    def watch(self, weights: Iterable[Tensor]) -> None:
        """Count the backwards that reach these, until the guard is given one."""
        link = weakref.ref(self)

        def count(_: Any) -> None:
            if (idleness := link()) is not None:
                idleness._note_unseen_backward()

        trained = [each for each in weights if each.requires_grad and each.is_leaf]
        if trained and not nn.parameter.is_lazy(trained[-1]):
            self._hook = trained[-1].register_post_accumulate_grad_hook(count)

    def stop_watching(self) -> None:
        if self._hook is not None:
            self._hook.remove()
            self._hook = None

    def _note_unseen_backward(self) -> None:
        self._unseen_backwards += 1
        if self._unseen_backwards > _ENOUGH:
            self.say(idle_messages.NO_STEP_THROUGH_GUARD)
