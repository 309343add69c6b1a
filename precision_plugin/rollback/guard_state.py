"""The guard's own state as it is stored: plain data that loads under `weights_only=True`."""

import math
import reprlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple, Self, TypeVar

import torch

from precision_plugin.base.model import ROOT, ModelTree
from precision_plugin.errors import SettingsError, did_you_mean
from precision_plugin.numerics.loss_scale import LossScale
from precision_plugin.numerics.regions import Plan, Scope
from precision_plugin.rollback.budgets import Budgets
from precision_plugin.settings import DTYPE_NAMES

FORMAT = 1

T = TypeVar("T")
_DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}


class KeptFile(NamedTuple):
    """A framework's checkpoint, with enough of its digests to tell it from another run's."""

    path: str
    step: int
    digests: dict[str, int]


class SavedHold(NamedTuple):
    """Says that the state around it is not known to be good, and which checkpoint is."""

    levels: dict[int, float]
    file: KeptFile | None


@dataclass(frozen=True)
class GuardState:
    """What `Guard.state_dict` holds. docs/formats.md describes each field."""

    step: int
    dtype: torch.dtype
    hardware: list[str]
    scale: LossScale
    plan: Plan
    lr_factor: float
    budgets: Budgets
    counts: Mapping[str, int]
    hold: SavedHold | None = None

    def to_dict(self) -> dict[str, Any]:
        stored = {
            "format": FORMAT,
            "step": self.step,
            "dtype": DTYPE_NAMES[self.dtype],
            "hardware": list(self.hardware),
            "loss_scale": self.scale.value,
            "good_steps": self.scale.good_steps,
            "regions": {name: scope.value for name, scope in self.plan.items()},
            "lr_factor": self.lr_factor,
            "budgets": self.budgets.to_dict(),
            "incident_counts": dict(self.counts),
        }
        if (hold := self.hold) is not None:
            levels = {str(index): level for index, level in hold.levels.items()}
            stored["hold"] = {"levels": levels, "file": hold.file and hold.file._asdict()}
        return stored

    @classmethod
    def from_dict(cls, state: Mapping[str, Any]) -> Self:
        version = state.get("format") if isinstance(state, Mapping) else None
        if version is None:
            raise SettingsError("This is not the result of guard.state_dict(): it has no 'format'.")
        if type(version) is not int or version != FORMAT:
            raise SettingsError(
                f"This state has format {reprlib.repr(version)}, and this version of "
                f"precision-plugin reads format {FORMAT}. Upgrade it."
            )
        scale, good_steps = _field(state, "loss_scale", _scale), _field(state, "good_steps", _count)
        return cls(
            _field(state, "step", _count),
            _DTYPES[_field(state, "dtype", _one_of(_DTYPES))],
            _field(state, "hardware", _list_of(str)),
            LossScale(scale, good_steps=good_steps),
            _field(state, "regions", _dict_of(lambda x: Scope(_one_of(list(Scope))(x)))),
            _field(state, "lr_factor", _fraction),
            _field(state, "budgets", _budgets),
            _field(state, "incident_counts", _dict_of(_count)),
            _field(state, "hold", _hold) if "hold" in state else None,
        )

    def check_against(self, tree: ModelTree) -> None:
        for name in self.plan:
            if name != ROOT and name not in tree.modules:
                raise SettingsError(
                    f"The saved state promotes {name!r}, which this model does not have. "
                    f"Is it from another model?{did_you_mean(name, tree.modules)}"
                )


def read_stock_scaler(state: Any) -> tuple[float, int]:
    """Return the scale and the good steps in the state of a `GradScaler`."""
    return _field(state, "scale", _scale), _field(state, "_growth_tracker", _count)


def _field(state: Any, key: str, read: Callable[[Any], T]) -> T:
    if not isinstance(state, Mapping) or key not in state:
        raise SettingsError(f"The guard's saved state is damaged: it has no {key!r}.")
    try:
        return read(state[key])
    except SettingsError:
        raise
    except (ValueError, OverflowError) as error:
        found = f"{key!r} is {reprlib.repr(state[key])}"
        raise SettingsError(f"The guard's saved state is damaged: {found}, {error}.") from None


def _number(value: Any) -> float:
    """A framework may have made a tensor of it."""
    value = value.item() if isinstance(value, torch.Tensor) and value.numel() == 1 else value
    if isinstance(value, bool) or not isinstance(value, Real) or not math.isfinite(value):
        raise ValueError("where a finite number belongs")
    return float(value)


def _count(value: Any) -> int:
    if not (_number(value) >= 0 and _number(value).is_integer()):
        raise ValueError("where a whole number of at least 0 belongs")
    return int(value)


def _scale(value: Any) -> float:
    if not 0 < _number(value) <= torch.finfo(torch.float32).max:
        raise ValueError("where a positive number that fits in fp32 belongs")
    return float(value)


def _fraction(value: Any) -> float:
    if not 0 < _number(value) <= 1:
        raise ValueError("where a number above 0, and at most 1, belongs")
    return float(value)


def _one_of(choices: Collection[str]) -> Callable[[Any], str]:
    def read(value: Any) -> str:
        if not isinstance(value, str) or value not in choices:
            raise ValueError(f"where one of {', '.join(choices)} belongs")
        return value

    return read


def _list_of(read: Callable[[Any], T]) -> Callable[[Any], list[T]]:
    def read_all(value: Any) -> list[T]:
        if not isinstance(value, list | tuple):
            raise ValueError("where a list belongs")
        return list(map(read, value))

    return read_all


def _dict_of(read: Callable[[Any], T]) -> Callable[[Any], dict[str, T]]:
    def read_all(value: Any) -> dict[str, T]:
        if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
            raise ValueError("where a dict by name belongs")
        return {key: read(each) for key, each in value.items()}

    return read_all


def _budgets(value: Any) -> Budgets:
    given = {"lr_ceiling": 1.0, "lr_on_trial": False} | _dict_of(lambda each: each)(value)
    return Budgets(
        _field(given, "recent_skips", _list_of(_count)),
        _field(given, "rollbacks", _count),
        _field(given, "since_rollback", _count),
        _field(given, "lr_ceiling", _fraction),
        _field(given, "lr_on_trial", lambda each: each is True),
    )


def _hold(value: Any) -> SavedHold:
    levels = {int(key): each for key, each in _field(value, "levels", _dict_of(_number)).items()}
    if (file := value.get("file")) is None:
        return SavedHold(levels, None)
    digests = _field(file, "digests", _dict_of(_digest))
    return SavedHold(
        levels, KeptFile(_field(file, "path", str), _field(file, "step", _count), digests)
    )


def _digest(value: Any) -> int:
    if type(value) is not int:
        raise ValueError("where a whole number belongs")
    return value
