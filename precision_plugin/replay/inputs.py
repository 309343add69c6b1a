"""Keep the inputs of a forward as they were, for a replay.

A forward may pop a key from its batch, append to a KV cache or edit a tensor in place. The first
two are undone from shallow copies, which are cheap. The third needs a real copy, so tensors are
copied on first use, and after that only if they have been seen to change.
"""

from collections import deque
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from precision_plugin.replay.containers import attributes_of, differs, refill, shallow_copy
from precision_plugin.replay.undo import chain_undo
from precision_plugin.replay.values import SavedValue, holds_step_state, is_generator

_MAX_DEPTH = 8
_MAX_CONTAINERS = 10_000
_PLAIN = (int, float, str, bytes, type(None))


class InplaceEditTracker:
    """Remembers whether a forward edits its input tensors in place."""

    def __init__(self, edits_inputs: bool | None = None) -> None:
        self.edits_inputs = edits_inputs

    def note(self, edited: bool) -> None:
        self.edits_inputs = self.edits_inputs or edited


class Inputs:
    """The state of some named values, taken before a forward sees them."""

    def __init__(self, values: Mapping[str, Any], edit_tracker: InplaceEditTracker) -> None:
        self.values = values
        self.fields: list[tuple[str, Tensor]] = []
        """Each tensor, with the expression that reaches it."""
        self._edit_tracker = edit_tracker
        self._containers: list[tuple[Any, Any]] = []
        self._generators: list[SavedValue] = []
        self._seen: set[int] = set()
        for name, value in values.items():
            self._visit(name, value, _MAX_DEPTH)
        # An inference tensor has no version counter, and cannot be edited outside inference mode.
        self._watched = [tensor for _, tensor in self.fields if not tensor.is_inference()]
        self._versions = [tensor._version for tensor in self._watched]
        copying = edit_tracker.edits_inputs is not False
        self._copies = [
            t.clone() if copying and not t.requires_grad else None for t in self._watched
        ]

    def note_edits(self) -> None:
        """Call after the first forward."""
        self._edit_tracker.note(bool(self._edited()))

    @property
    def untouched(self) -> bool:
        return not self._edited() and not any(differs(*pair) for pair in self._containers)

    @property
    def can_be_restored(self) -> bool:
        edited = self._edited()
        self._edit_tracker.note(bool(edited))
        return all(self._copies[index] is not None for index in edited)

    def restore(self) -> bool:
        """Returns False if a tensor was edited in place, and there is no copy of it."""
        if not self.can_be_restored:
            return False
        for index in self._edited():
            if (original := self._copies[index]) is not None:
                with torch.no_grad():
                    self._versions[index] = self._watched[index].copy_(original)._version
        self.restore_containers()
        return True

    def restore_containers(self) -> None:
        _refill(self._containers)
        for generator in self._generators:
            generator.restore()

    def capture_containers(self) -> Callable[[], None]:
        """Return what puts the lists, dicts and objects as they are now, after a forward."""
        now = [(live, shallow_copy(live)) for live, _ in self._containers]
        drawn_from = [SavedValue(each.value, set()).restore for each in self._generators]
        return chain_undo(partial(_refill, now), *drawn_from)

    def _edited(self) -> list[int]:
        return [i for i, t in enumerate(self._watched) if t._version != self._versions[i]]

    def _visit(self, path: str, value: Any, depth: int) -> None:
        if isinstance(value, Tensor):
            self.fields.append((path, value))
            return
        if is_generator(value):
            self._generators.append(SavedValue(value, self._seen))
            return
        if isinstance(value, _PLAIN) or id(value) in self._seen or not is_data(value):
            return
        if depth == 0 or len(self._containers) >= _MAX_CONTAINERS:
            return
        if not isinstance(value, tuple):  # a tuple's id may be that of a dead one
            self._seen.add(id(value))
        members = self._save_items(value)
        if type(value) not in (dict, list, tuple):
            members += self._save_attributes(value, members)
        for suffix, member in members:
            self._visit(path + suffix, member, depth - 1)

    def _save_items(self, value: Any) -> list[tuple[str, Any]]:
        if isinstance(value, dict | list | set | deque):
            self._containers.append((value, shallow_copy(value)))
        if isinstance(value, dict):
            return [(f"[{k!r}]", each) for k, each in value.items() if not isinstance(each, _PLAIN)]
        if not isinstance(value, list | tuple | deque):
            return []
        if len(value) > 64 and isinstance(value[0], _PLAIN):
            return []  # token ids or texts
        names = getattr(value, "_fields", None)
        return [(f".{names[i]}" if names else f"[{i}]", each) for i, each in enumerate(value)]

    def _save_attributes(self, value: Any, items: list[tuple[str, Any]]) -> list[tuple[str, Any]]:
        """Some dicts show their `items` as attributes too."""
        known, members = {id(each) for _, each in items}, []
        # A mapping such as UserDict keeps its items in an attribute that nobody types.
        named = isinstance(value, dict) or not isinstance(value, Mapping)
        for attributes in attributes_of(value):
            self._containers.append((attributes, saved := shallow_copy(attributes)))
            members += [
                (f".{k}" if named else "", v) for k, v in saved.items() if id(v) not in known
            ]
        return members


def is_data(value: Any) -> bool:
    """A batch may be callable, as a graph of torch_geometric is. Code and models are not data."""
    if not callable(value):
        return True
    cls: type = type(value)
    return not isinstance(value, nn.Module) and holds_step_state(cls)


def _refill(pairs: Iterable[tuple[Any, Any]]) -> None:
    for live, saved in pairs:
        refill(live, saved)
