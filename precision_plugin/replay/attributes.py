"""Save the attributes of modules and other objects, one level deep, and the modules' hooks."""

from collections.abc import Collection, Sequence
from typing import Any

from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.utils.hooks import RemovableHandle

from precision_plugin.replay.containers import differs, refill

TORCHS_OWN = frozenset(vars(nn.Module()))
"""The attributes that every module has: its children, weights, buffers and hooks."""

PATCHED = frozenset(
    {
        *("forward", "_old_forward", "generate", "compile"),
        *("_compiled_call_impl", "__prepare_scriptable__", "__getstate__"),
    }
)
"""Promotions and adapters change these between a capture and its undo, so they are left alone."""

_HOOK_DICTS = tuple(key for key in TORCHS_OWN if "hooks" in key)
_LAZY = "_initialize_hook"


class SavedAttributes:
    """Cheap enough for every step: it copies each object's `__dict__`, and no hook dict.

    Hooks are numbered as they are registered, so those of a step are known by their numbers.
    They must go together with any flag that says they are installed.
    """

    def __init__(self, holders: Sequence[Any], modules: Collection[nn.Module]) -> None:
        """The attributes of `holders` are saved, and the hooks of `modules`."""
        self._holders, self._modules = holders, modules
        self._live: list[dict[str, Any]] = list(map(vars, holders))
        self._saved = list(map(dict.copy, self._live))
        self._first_hook = RemovableHandle.next_id
        self._end_hook: int | None = None
        self._hooks: list[tuple[Any, Any]] = []

    def end_first_run(self) -> None:
        """Hooks that are registered from now on are not its own."""
        if self._end_hook is None:
            self._end_hook = RemovableHandle.next_id

    def save_hooks(self) -> None:
        """Also be able to put back hooks that are removed."""
        self._hooks = [(hooks, _theirs(hooks)) for hooks in self._hook_dicts() if hooks]

    def changed(self) -> list[Any]:
        """Return the holders that have other attributes than they had."""
        triples = zip(self._holders, self._live, self._saved, strict=True)
        return [holder for holder, live, saved in triples if differs(live, saved)]

    def restore(self) -> None:
        for live, saved in zip(self._live, self._saved, strict=True):
            if _LAZY not in saved and differs(live, saved):  # a lazy module's first run stands
                for key in live.keys() - saved.keys() - PATCHED:
                    del live[key]
                live.update({key: value for key, value in saved.items() if key not in PATCHED})
        end = RemovableHandle.next_id if self._end_hook is None else self._end_hook
        added = range(self._first_hook, end)
        for hooks in self._hook_dicts() if added else ():
            for number in [number for number in hooks if number in added]:
                del hooks[number]
        for hooks, theirs in self._hooks:
            if differs(_theirs(hooks), theirs):
                refill(hooks, theirs | {key: hook for key, hook in hooks.items() if key < 0})

    def _hook_dicts(self) -> list[Any]:
        lazy = {
            id(live) for live, saved in zip(self._live, self._saved, strict=True) if _LAZY in saved
        }
        modules = (own for own in map(vars, self._modules) if id(own) not in lazy)
        return [own[key] for own in modules for key in _HOOK_DICTS if key in own]


def keeps_its_attributes(module: nn.Module) -> bool:
    """Whether it is one of torch's own layers or containers, whose forward sets no attribute."""
    is_torchs = type(module).__module__.startswith("torch.nn.modules.")
    return is_torchs and not isinstance(module, nn.RNNBase | LazyModuleMixin)


def _theirs(hooks: dict[int, Any]) -> dict[int, Any]:
    """Leave out a promotion's hook, whose number is negative."""
    return {number: hook for number, hook in hooks.items() if number >= 0}
