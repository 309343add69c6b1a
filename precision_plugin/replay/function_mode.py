"""A torch function mode that is turned on in one place and off in another, with no `with`."""

import gc
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from precision_plugin.base.patches import Patches
from precision_plugin.base.torch_internals import insert_function_mode, remove_function_mode


class OpenEndedMode(TorchFunctionMode):
    """It must never be left on: a mode slows every function, and has graphs compiled again."""

    def __init__(self) -> None:
        super().__init__()
        self.is_on = self._is_on_stack = False
        self._thread = threading.get_ident()
        self._patches = Patches()

    def turn_on(self) -> None:
        self.is_on = self._is_on_stack = True
        insert_function_mode(self, depth=0)
        self._patches.wrap(torch.overrides, "has_torch_function", self._ask_without_us)

    def turn_off(self) -> None:
        """This may be called at any time, and from any thread.

        A mode cannot leave from inside its own handler, which torch would put back, or while a
        function is on its way there. So it then tries again whenever the collector runs.
        """
        was_on, self.is_on = self.is_on, False
        self._patches.close()
        if was_on and self._is_on_stack and not self._try_to_leave():
            gc.callbacks.append(self._try_again)

    @contextmanager
    def set_aside(self) -> Iterator[bool]:
        """Yield whether it was in force here."""
        depth = self._remove()
        try:
            yield depth is not None
        finally:
            if depth is not None and self.is_on:
                self._is_on_stack = True
                insert_function_mode(self, depth)

    def _ask_without_us(self, has_torch_function: Any, tensors: Any) -> Any:
        """Attention and `TransformerEncoder` would leave their fast path, which has other bits."""
        if torch.compiler.is_compiling():
            return has_torch_function(tensors)
        with self.set_aside():
            return has_torch_function(tensors)

    def _remove(self) -> int | None:
        depth = remove_function_mode(self) if threading.get_ident() == self._thread else None
        self._is_on_stack &= depth is None
        return depth

    def _try_again(self, *_: Any) -> None:
        if not self._is_on_stack or self._try_to_leave():
            gc.callbacks.remove(self._try_again)

    def _try_to_leave(self) -> bool:
        return not _may_be_dispatching() and self._remove() is not None


def _may_be_dispatching() -> bool:
    """torch's Python functions ask if there is a mode, and raise if it has gone a moment later.

    The collector can run, and so bring us here, between any two of their lines.
    """
    frames = traceback.walk_stack(sys._getframe(1))
    return any("handle_torch_function" in frame.f_code.co_names for frame, _ in frames)
