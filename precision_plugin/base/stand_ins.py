"""Put our objects in a module's call slot and methods, and take them out. Nothing else does.

[Note: stand-ins]
A stand-in sits in one attribute of one module, in front of whatever was there. So each attribute
holds a chain, linked by `previous`, that ends in the user's own function or in the class's method:

    module.forward -> a promotion -> our other stand-ins, newest first -> the module's own

A promotion is always in front, since it is swapped many times in a search while the others stay.
Another library may wrap the chain, and then hides it from us. A stand-in that cannot be taken out
must therefore be able to go inert.

Stand-ins stay out of pickles and copies, unless a promotion needs them there. A model with nothing
promoted is then saved as stock saves it, and opens without this package. Pickle and `copy` look
for `__getstate__` on the instance first, so that is where the filter goes.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import repeat
from operator import attrgetter
from types import MethodType
from typing import Any

from torch import nn

GET_STATE = "__getstate__"
_HOOKS = "_load_state_dict_pre_hooks"
_HOOKED_FORWARD = "_old_forward"
_previous = attrgetter("previous")


class StandIn:
    """Sits in an attribute of a module, in front of whatever was there."""

    __slots__ = ()

    previous: Any
    """What it displaced in the module's `__dict__`, or None."""
    stays_in_front = False

    @property
    def goes_into_copies(self) -> bool:
        return False


class Attachment(partial[Any], StandIn):
    """A method, or a pre-hook of `load_state_dict`, that only the original is to have."""

    previous = None


def forward_key(module: nn.Module) -> str:
    """Return the attribute that holds a module's own `forward`.

    A hook of Accelerate's moves it aside, and loads offloaded weights only for the length of its
    call. So ours go inside the hook, which is also where a hook that comes later leaves them.
    """
    return _HOOKED_FORWARD if _HOOKED_FORWARD in vars(module) else "forward"


def attach(module: nn.Module, key: str, value: Any) -> None:
    """Add a stand-in to the chain of an attribute. `value` is the stand-in, or a method of it."""
    own, new = vars(module), stand_in_behind(value)
    assert new is not None
    front = stand_in_behind(own.get(key))
    if front is not None and front.stays_in_front and not new.stays_in_front:
        new.previous, front.previous = front.previous, value
    else:
        new.previous, own[key] = own.get(key), value


def detach(module: nn.Module, key: str, stand_in: StandIn) -> None:
    """Take it out of its chain, unless another library has wrapped that."""
    own = vars(module)
    for place in (key, _HOOKED_FORWARD) if key == "forward" else (key,):
        found = list(chain(module, place))
        for before, each in zip([None, *found], found, strict=False):
            if each is not stand_in:
                continue
            previous = stand_in.previous
            if previous is None and place == _HOOKED_FORWARD:  # the hook came after us
                previous = MethodType(type(module).forward, module)
            if before is not None:
                before.previous = previous
            elif previous is not None:
                own[place] = previous
            else:
                del own[place]


@contextmanager
def staying_in_front(module: nn.Module, key: str) -> Iterator[None]:
    """If the block overwrites an attribute, put what it wrote at the end of our chain instead."""
    own, found = vars(module), list(chain(module, key))
    front = own.get(key)
    yield
    if found and own.get(key) is not front:
        found[-1].previous, own[key] = own.get(key), front


def chain(module: nn.Module, key: str) -> Iterator[StandIn]:
    """Yield the stand-ins in an attribute, from the front."""
    value = vars(module).get(key)
    while (found := stand_in_behind(value)) is not None:
        yield found
        value = found.previous


def behind_stand_ins(value: Any) -> Any:
    """Return the end of a chain: the user's own function, or None for the class's method."""
    while (found := stand_in_behind(value)) is not None:
        value = found.previous
    return value


def stand_in_behind(value: Any) -> StandIn | None:
    """A promotion's wrapper is in its attribute as one of its methods."""
    owner = value.__self__ if isinstance(value, MethodType) else value
    return owner if isinstance(owner, StandIn) else None


class Bulk:
    """Stand-ins for one attribute of many modules, which come and go in every step.

    The loops run in C, since there may be thousands. Nothing else may be attached to that attribute
    while these are.
    """

    def __init__(self, key: str, stand_ins: Mapping[nn.Module, StandIn]) -> None:
        self._key, self._by_module = key, stand_ins
        self._stand_ins, self._dicts = list(stand_ins.values()), list(map(vars, stand_ins))

    def attach(self) -> None:
        found = list(map(dict.setdefault, self._dicts, repeat(self._key), self._stand_ins))
        if found != self._stand_ins:
            for own, value, stand_in in zip(self._dicts, found, self._stand_ins, strict=True):
                if value is not stand_in:
                    stand_in.previous, own[self._key] = value, stand_in

    def detach(self) -> None:
        found = list(map(dict.pop, self._dicts, repeat(self._key), repeat(None)))
        if found != self._stand_ins or any(map(_previous, self._stand_ins)):
            for own, value, stand_in in zip(self._dicts, found, self._stand_ins, strict=True):
                # Something else is there if the user has compiled the module meanwhile.
                left = stand_in.previous if value is stand_in else value
                stand_in.previous = None
                if left is not None:
                    own[self._key] = left

    def among(self, modules: Iterable[nn.Module]) -> "Bulk":
        known = self._by_module
        return Bulk(self._key, {module: known[module] for module in modules if module in known})


def filter_copies(module: nn.Module) -> None:
    """Call on giving `module` a stand-in."""
    vars(module)[GET_STATE] = Attachment(_state_for_a_copy, module)


def stop_filtering(module: nn.Module) -> None:
    """Call on taking one away. The filter stays for as long as any other does."""
    own = vars(module)
    if isinstance(own.get(GET_STATE), Attachment):
        others = (value for key, value in own.items() if key != GET_STATE)
        if not any(map(stand_in_behind, others)) and not any(map(_is_ours, own[_HOOKS].values())):
            del own[GET_STATE]


def _state_for_a_copy(module: nn.Module) -> Any:
    state = type(module).__getstate__(module)
    if not isinstance(state, dict):
        return state
    kept = dict(state)
    for key, value in state.items():
        while (found := stand_in_behind(value)) is not None and not found.goes_into_copies:
            kept[key] = value = found.previous
            if value is None:
                del kept[key]
    if _HOOKED_FORWARD in state:  # a hook of Accelerate's calls it
        kept.setdefault(_HOOKED_FORWARD, MethodType(type(module).forward, module))
    if hooks := state.get(_HOOKS):
        kept[_HOOKS] = type(hooks)((key, hook) for key, hook in hooks.items() if not _is_ours(hook))
    return kept


def _is_ours(hook: Any) -> bool:
    """torch keeps such a hook inside an object of its own."""
    return isinstance(getattr(hook, "hook", None), Attachment)
