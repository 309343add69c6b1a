"""`is_replaying`: let the user's code tell a replay from a first run."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from precision_plugin.base.torch_internals import get_flag, set_flag

_KEY = "precision_plugin.replaying"


class _Thread(threading.local):
    """What `torch.compile` can read, and guard a graph on."""

    def __init__(self) -> None:
        self.replaying = False


_thread = _Thread()


def is_replaying() -> bool:
    """Whether this code is being run again, on a batch that it has already seen.

    What a replay does to the model and the batch is undone. Use this to hold back what cannot be,
    such as writing a file or counting in a global. It is true in the thread that replays and in
    the autograd threads that work for it, and in no other.
    """
    if torch.compiler.is_compiling():
        return _thread.replaying
    return get_flag(_KEY)


@contextmanager
def replaying() -> Iterator[None]:
    before = is_replaying()
    _set(True)
    try:
        yield
    finally:
        _set(before)


def catch_up() -> None:
    """The rest of any `replaying()` block is code that the first run never reached."""
    _set(False)


def _set(value: bool) -> None:
    _thread.replaying = value
    set_flag(_KEY, value)
