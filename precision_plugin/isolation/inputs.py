"""Keep the inputs of a forward as they were, for a replay.

A forward may pop a key from its batch, append to a KV cache or edit a tensor in place. The first
two are undone from shallow copies, which are cheap. The third needs a real copy, so tensors are
copied on first use, and after that only if they have been seen to change.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

_MAX_DEPTH = 6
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
        self._containers: dict[int, tuple[Any, Any]] = {}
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
        return not self._edited() and not any(_differs(*pair) for pair in self._containers.values())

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
        _refill(self._containers.values())

    def capture_containers(self) -> Callable[[], None]:
        """Return what puts the lists, dicts and objects as they are now, after a forward."""
        now = [
            (live, list(live) if isinstance(live, list) else dict(live))
            for live, _ in self._containers.values()
        ]
        return lambda: _refill(now)

    def _edited(self) -> list[int]:
        return [i for i, t in enumerate(self._watched) if t._version != self._versions[i]]

    def _visit(self, path: str, value: Any, depth: int) -> None:
        if isinstance(value, Tensor):
            self.fields.append((path, value))
            return
        if isinstance(value, _PLAIN) or callable(value) or id(value) in self._containers:
            return
        if depth == 0 or len(self._containers) >= _MAX_CONTAINERS:
            return
        if isinstance(value, list | tuple):
            if isinstance(value, list):
                self._containers[id(value)] = value, list(value)
            if value and isinstance(value[0], _PLAIN) and len(value) > 64:
                return  # token ids or texts
            names = getattr(value, "_fields", None)
            members = [(f".{names[i]}" if names else f"[{i}]", v) for i, v in enumerate(value)]
        elif isinstance(value, dict):
            self._containers[id(value)] = value, dict(value)
            members = [(f"[{key!r}]", member) for key, member in value.items()]
        elif isinstance(attributes := getattr(value, "__dict__", None), dict):
            self._containers[id(value)] = attributes, dict(attributes)
            # A mapping such as UserDict keeps its items in an attribute that nobody types.
            named = not isinstance(value, Mapping)
            members = [(f".{key}" if named else "", v) for key, v in attributes.items()]
        else:
            return
        for suffix, member in members:
            self._visit(path + suffix, member, depth - 1)


def _refill(pairs: Iterable[tuple[Any, Any]]) -> None:
    for container, contents in pairs:
        if isinstance(container, list):
            container[:] = contents
        elif _differs(container, contents):
            for key in container.keys() - contents.keys():
                del container[key]
            for key, member in contents.items():
                container.pop(key, None)  # to keep the order
                container[key] = member


def _differs(live: Any, saved: Any) -> bool:
    if isinstance(live, list):
        live, saved = dict(enumerate(live)), dict(enumerate(saved))
    return live.keys() != saved.keys() or any(live[key] is not saved[key] for key in saved)
