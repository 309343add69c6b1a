"""Keep what we attach to a module out of its pickles and copies, unless a promotion needs it.

A model with nothing promoted is then saved as stock saves it, and opens without this package.
Pickle and `copy` look for `__getstate__` on the instance first, so that is where the filter goes.
"""

from functools import partial
from types import MethodType
from typing import Any

from torch import nn

GET_STATE = "__getstate__"
_HOOKS = "_load_state_dict_pre_hooks"


class StandIn:
    """Sits in an attribute of a module, in front of whatever was there."""

    __slots__ = ()

    previous: Any
    """What it displaced in the module's `__dict__`, or None."""

    @property
    def goes_into_copies(self) -> bool:
        return False


class Attachment(partial[Any], StandIn):
    """A method, or a pre-hook of `load_state_dict`, that only the original is to have."""

    previous = None


def filter_copies(module: nn.Module) -> None:
    """Call on giving `module` a stand-in."""
    vars(module)[GET_STATE] = Attachment(_state_for_a_copy, module)


def stop_filtering(module: nn.Module) -> None:
    """Call on taking one away. The filter stays for as long as any other does."""
    own = vars(module)
    if isinstance(own.get(GET_STATE), Attachment):
        others = (value for key, value in own.items() if key != GET_STATE)
        if not any(map(_stand_in, others)) and not any(map(_is_ours, own[_HOOKS].values())):
            del own[GET_STATE]


def _state_for_a_copy(module: nn.Module) -> Any:
    state = type(module).__getstate__(module)
    if not isinstance(state, dict):
        return state
    kept = dict(state)
    for key, value in state.items():
        while (found := _stand_in(value)) is not None and not found.goes_into_copies:
            kept[key] = value = found.previous
            if value is None:
                del kept[key]
    if "_old_forward" in state:  # a hook of Accelerate's calls it
        kept.setdefault("_old_forward", MethodType(type(module).forward, module))
    if hooks := state.get(_HOOKS):
        kept[_HOOKS] = type(hooks)((key, hook) for key, hook in hooks.items() if not _is_ours(hook))
    return kept


def _stand_in(value: Any) -> StandIn | None:
    """A promotion's wrapper is there as one of its methods."""
    owner = value.__self__ if isinstance(value, MethodType) else value
    return owner if isinstance(owner, StandIn) else None


def _is_ours(hook: Any) -> bool:
    """torch keeps such a hook inside an object of its own."""
    return isinstance(getattr(hook, "hook", None), Attachment)
