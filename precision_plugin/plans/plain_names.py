"""The name that a module or weight would have without PEFT and `torch.compile`."""

from collections.abc import Iterable
from typing import NamedTuple

_WRAPPED = ("base_layer", "original_module")
"""Where a PEFT layer keeps the module that it has replaced."""


class PlainName(NamedTuple):
    """For a part of an adapter, `name` is that of the layer which it adapts."""

    name: str
    in_adapter: bool


class PlainNames:
    """Learns where the wrappers are from names alone, since a stored plan has nothing else."""

    def __init__(self, names: Iterable[str]) -> None:
        self._layers: set[tuple[str, ...]] = set()
        self._tuners: set[tuple[str, ...]] = set()
        for path in map(_path, names):
            for index, key in enumerate(path):
                if key in _WRAPPED:
                    self._layers.add(path[:index])
                elif path[index : index + 2] == ("base_model", "model"):
                    self._tuners.add(path[: index + 1])

    def is_peft_layer(self, name: str) -> bool:
        return _path(name) in self._layers

    def of(self, name: str) -> PlainName:
        path, kept = _path(name), list[str]()
        for index, key in enumerate(path):
            above = path[:index]
            if above in self._layers:
                if key not in (*_WRAPPED, "modules_to_save"):
                    return PlainName(".".join(kept), True)
            elif not (
                (*above, key) in self._tuners
                or (above in self._tuners and key == "model")
                or (above[:-1] in self._layers and above[-1:] == ("modules_to_save",))
            ):
                kept.append(key)
        return PlainName(".".join(kept), False)


def _path(name: str) -> tuple[str, ...]:
    return tuple(key for key in name.split(".") if key not in ("", "_orig_mod"))
