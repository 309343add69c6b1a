"""Stand in for a method of one object."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, update_wrapper
from typing import Any


def shadow(patches: ExitStack, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Until `patches` closes, send `owner.name(...)` to `wrapper(original, ...)`."""
    original, own = getattr(owner, name), vars(owner).get(name)
    setattr(owner, name, update_wrapper(partial(wrapper, original), original))
    patches.callback(lambda: setattr(owner, name, own) if own else delattr(owner, name))
