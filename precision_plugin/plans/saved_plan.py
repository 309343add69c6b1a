"""What a plan file holds. docs/formats.md describes each field."""

import json
import os
import reprlib
import uuid
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from torch import nn

from precision_plugin.base.model import ModelTree, join
from precision_plugin.numerics.regions import Plan, Scope
from precision_plugin.numerics.twins import true_shape

FORMAT = 1
FILE_NAME = "precision_plan.json"

_DEEPEST_NAME = 64
_MOST_MODELS = 256

Shape = tuple[int, ...] | None
"""None for a lazy weight that has no shape yet."""


@dataclass(frozen=True)
class SavedPlan:
    """Promotions, with enough of the model to tell it from another."""

    regions: Plan
    models: list[str]
    """The names of the top modules. A single model has the name ""."""
    weights: Mapping[str, Shape]
    lists_every_weight: bool = True
    """False for a checkpoint, from which frozen weights may have been left out."""

    @classmethod
    def of(cls, tree: ModelTree, plan: Plan) -> Self:
        """Auxiliary models are left out. They get their promotions back as twins, or by healing."""

        def is_own(name: str) -> bool:
            return name.partition(".")[0] not in tree.auxiliaries

        weights = {
            join(name, key): None if nn.parameter.is_lazy(weight) else true_shape(weight)
            for name, module in tree.aliases.items()
            if is_own(name)
            for key, weight in module._parameters.items()
            if weight is not None
        }
        return cls({k: scope for k, scope in plan.items() if is_own(k)}, list(tree.roots), weights)

    @classmethod
    def from_dict(cls, stored: Any) -> Self:
        """Raise `ValueError` with the reason if it is not a plan that this release can read."""
        if not isinstance(stored, dict) or "format" not in stored:
            raise ValueError("it has no 'format', so guard.save_plan() did not write it.")
        if type(stored["format"]) is not int or stored["format"] != FORMAT:
            raise ValueError(
                f"it has format {stored['format']!r}, and this version of precision-plugin reads "
                f"format {FORMAT}. Upgrade it."
            )
        models, weights = _field(stored, "models", list), _field(stored, "weights", dict)
        if not models or not all(isinstance(name, str) for name in models):
            raise ValueError(f"'models' must be a list of names, not {reprlib.repr(models)}.")
        if len(models) > _MOST_MODELS:
            raise ValueError(f"it lists {len(models):,} models.")
        check_names([*models, *weights])
        shapes = {name: _shape(name, shape) for name, shape in weights.items()}
        return cls(read_regions(stored), models, shapes)

    def write(self, path: str | os.PathLike[str]) -> Path:
        """Write the whole file or none of it. A folder is one that exists, or has no suffix."""
        file = Path(path).expanduser()
        if file.is_dir() or not (file.suffix or file.exists()):
            file /= FILE_NAME
        file.parent.mkdir(parents=True, exist_ok=True)
        stored = {
            "format": FORMAT,
            "regions": {name: scope.value for name, scope in self.regions.items()},
            "models": self.models,
            "weights": self.weights,
        }
        draft = file.with_name(f".{file.name}.{uuid.uuid4().hex}")
        try:
            draft.write_text(json.dumps(stored, indent=1) + "\n")
            draft.replace(file)
        finally:
            draft.unlink(missing_ok=True)
        return file


def read_regions(stored: Mapping[str, Any]) -> Plan:
    regions = _field(stored, "regions", dict)
    check_names(regions)
    for name, scope in regions.items():
        if not isinstance(scope, str) or scope not in list(Scope):
            choices = ", ".join(repr(each.value) for each in Scope)
            raise ValueError(f"{name!r} has the scope {scope!r}, which is none of {choices}.")
    return {name: Scope(scope) for name, scope in regions.items()}


def check_names(names: Iterable[Any]) -> None:
    """The time that it takes to match a name grows with the square of its depth."""
    for name in names:
        if not isinstance(name, str) or name.count(".") > _DEEPEST_NAME:
            raise ValueError(f"{reprlib.repr(name)} is not the name of a module or a weight.")


def _field(stored: Mapping[str, Any], key: str, kind: type) -> Any:
    if key not in stored:
        raise ValueError(f"it has no {key!r}.")
    if not isinstance(stored[key], kind):
        raise ValueError(f"{key!r} must be a {kind.__name__}, not {type(stored[key]).__name__}.")
    return stored[key]


def _shape(name: str, stored: Any) -> Shape:
    if stored is None:
        return None
    if not isinstance(stored, list) or any(type(size) is not int for size in stored):
        raise ValueError(f"the shape of {name!r} must be a list of whole numbers, not {stored!r}.")
    return tuple(stored)
