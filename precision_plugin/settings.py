"""The settings that every entry point takes, checked in one place."""

import contextlib
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal, Self

import torch
from torch import nn

from precision_plugin.errors import SettingsError, did_you_mean

Rule = str | type[nn.Module]

DTYPE_NAMES = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32"}

_SPELLINGS = {
    spelling: dtype
    for dtype, spellings in {
        None: ("auto", "probe", "none"),
        torch.float16: ("fp16", "float16", "half", "16", "16-mixed"),
        torch.bfloat16: ("bf16", "bfloat16", "bf16-mixed"),
        torch.float32: ("fp32", "float32", "float", "32", "32-true", "no", "false"),
    }.items()
    for spelling in spellings
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Checked settings. Build them with `parse`."""

    dtype: torch.dtype | None = None
    """What autocast computes in. None asks the hardware."""
    master_weights: bool | Literal["compensated"] = True
    """Whether half trainable weights are upcast to fp32, or keep extra bits beside them."""
    exclude: tuple[Rule, ...] = ()
    """Modules kept in fp32 with their subtrees: globs, classes or class names."""
    observe: bool = False
    """Whether to change nothing, and only record what would have been done."""
    heal: bool = True
    """Whether a module found at fault is promoted, or only named."""
    audit: bool = True
    """Whether the half run is compared with fp32 now and then, for faults that stay finite."""
    check: Literal["call", "step"] = "call"
    """Whether to wait for the device after each model call, or once for each optimizer step."""
    plan: Path | None = None
    """Saved promotions to start with: a plan, a folder that has one, or a Lightning checkpoint."""
    init_scale: float = 65536.0
    """The loss scale that an fp16 run starts with."""
    growth_interval: int = 2000
    """Steps without overflow after which the scale doubles."""
    min_scale: float | None = None
    """The least that the scale may be. None is 1, or less where a replay shows the need."""
    snapshot_every: int | None = 100
    """Steps between snapshots in host memory. None keeps none there."""
    checkpoint_dir: Path | None = None
    """Where good snapshots are written, and the last good state if the run has to stop."""
    checkpoint_every: int = 1000
    """Steps between checkpoints."""
    keep_checkpoints: int = 2
    """How many recent checkpoints are kept, beside one that is held because of a warning."""
    divergence: Literal["rollback", "eager", "warn"] = "rollback"
    """How much evidence of damaged weights it takes to roll back."""
    max_skips: int = 100
    """Skips allowed in the last 1,000 steps."""
    max_rollbacks: int = 5
    """Rollbacks allowed with no healthy stretch between them."""
    lr_backoff: float = 0.5
    """The factor on the learning rate each time that a run diverges again soon."""
    log_dir: Path | None = None
    """Where `incidents.jsonl` and the first failing batches go."""
    log_metrics: bool = True
    """Whether the `precision/` figures are sent to the framework's logger."""

    preferred: torch.dtype | None = None
    """Not a setting: the framework's dtype, which "auto" takes unless it is known to break here."""
    alone: bool = False
    """Not a setting: the framework runs this in one process, whatever process group there is."""
    scale_factors: tuple[float, float] = (2.0, 0.5)
    """Not a setting: the growth and back-off that the framework's scaler was given."""
    follows_autocast: bool = False
    """Not a setting: the loop has an autocast of its own, or none, which `dtype` never changes."""
    has_stock_scaler: bool = False
    """Not a setting: any loss scale is that of the user's or the framework's own scaler."""
    source: str = ""
    """Not a setting: where the settings came from."""

    @property
    def as_found(self) -> bool:
        """Whether the framework has no mixed precision, and the user has asked for none."""
        return self.preferred in (torch.float32, torch.float64)

    @property
    def sets_the_scale(self) -> bool:
        return not (self.follows_autocast or self.has_stock_scaler)

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        settings = cls(**cls.read(given))
        if settings.min_scale is not None and settings.init_scale < settings.min_scale:
            raise SettingsError(
                f"init_scale={settings.init_scale:g} is below min_scale={settings.min_scale:g}."
            )
        return settings

    @staticmethod
    def read(given: Mapping[str, Any]) -> dict[str, Any]:
        """Check each setting as people type it, in Python or in a config file."""
        values = {}
        for name, value in given.items():
            if name not in _READERS:
                raise SettingsError(
                    f"Unknown setting {name!r}.{did_you_mean(str(name), _READERS)} "
                    f"The settings are: {', '.join(_READERS)}."
                )
            try:
                values[name] = _READERS[name](value)
            except ValueError as error:
                raise SettingsError(f"{name}={value!r} is not valid: {error}") from None
        return values

    def changes(self) -> str:
        """List the settings, other than the dtype, that differ from their defaults."""
        changed = [
            f"{field.name}={value!r}"
            for field in fields(self)
            if field.name in NAMES - {"dtype"}
            and (value := getattr(self, field.name)) != field.default
        ]
        return ", ".join(changed)


def _dtype(value: Any) -> torch.dtype | None:
    spelling = str(value).strip().lower().removeprefix("torch.")
    if spelling in _SPELLINGS:
        return _SPELLINGS[spelling]
    near = did_you_mean(spelling, _SPELLINGS)
    raise ValueError(f"the dtype is one of 'auto', 'bf16', 'fp16' or 'fp32'.{near}")


def _flag(value: Any) -> bool:
    spelling = str(value).strip().lower()
    if spelling not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ValueError("it must be true or false.")
    return spelling in ("true", "yes", "on", "1")


def _master_weights(value: Any) -> bool | str:
    if str(value).strip().lower() == "compensated":
        return "compensated"
    try:
        return _flag(value)
    except ValueError:
        near = did_you_mean(str(value), ["compensated"])
        raise ValueError(f"it must be true or false, or 'compensated'.{near}") from None


def _one_of(*choices: str) -> Callable[[Any], str]:
    def read(value: Any) -> str:
        if (spelling := str(value).strip().lower()) not in choices:
            near = did_you_mean(spelling, choices)
            raise ValueError(f"it must be one of {', '.join(map(repr, choices))}.{near}")
        return spelling

    return read


def _number(value: Any) -> float:
    if not isinstance(value, bool):
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            return float(value)  # YAML reads 1e4 as a string
    return math.nan


def _scale(value: Any) -> float:
    limits = torch.finfo(torch.float32)
    if not limits.tiny <= _number(value) <= limits.max:
        raise ValueError("it must be a positive number that fits in fp32.")
    return _number(value)


def _fraction(value: Any) -> float:
    if not 0 < _number(value) <= 1:
        raise ValueError("it must be above 0, and at most 1.")
    return _number(value)


def _count(least: int) -> Callable[[Any], int]:
    def read(value: Any) -> int:
        number = _number(value)
        if not (number >= least and number.is_integer()):
            raise ValueError(f"it must be a whole number, at least {least}.")
        return int(number)

    return read


def expand_path(given: str | os.PathLike[str]) -> Path:
    """Expand `~` and environment variables. One that is not set is a ValueError."""
    path = Path(os.path.expanduser(os.path.expandvars(given)))
    if (unset := re.search(r"\$(\{[^}]*\}|[A-Za-z_]\w*)", str(path))) and not path.exists():
        raise ValueError(f"the environment variable {unset[0]} is not set.")
    return path


def _folder(value: Any) -> Path:
    if not isinstance(value, str | os.PathLike) or "://" in str(value) or value == "":
        raise ValueError("it must be the path of a local folder.")
    return expand_path(value).absolute()


def _file_or_folder(value: Any) -> Path:
    try:
        return _folder(value)
    except ValueError:
        raise ValueError("it must be the path of a local file or folder.") from None


def _optional(read: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda value: (
        None if str(value).strip().lower() in ("none", "null", "false") else read(value)
    )


def _rules(value: Any) -> tuple[Rule, ...]:
    if value is None:
        return ()
    many = isinstance(value, Iterable) and not isinstance(value, str | nn.Module | type)
    rules = tuple(value) if many else (value,)
    for rule in rules:
        if not (isinstance(rule, str) or (isinstance(rule, type) and issubclass(rule, nn.Module))):
            raise ValueError(
                f"each rule is a name, a glob or an nn.Module class, not {type(rule).__name__}."
            )
    return tuple(rule.strip() if isinstance(rule, str) else rule for rule in rules)


_READERS: dict[str, Callable[[Any], Any]] = {
    "dtype": _dtype,
    "master_weights": _master_weights,
    "exclude": _rules,
    "observe": _flag,
    "heal": _flag,
    "audit": _flag,
    "check": _one_of("call", "step"),
    "plan": _optional(_file_or_folder),
    "init_scale": _scale,
    "growth_interval": _count(1),
    "min_scale": _optional(_scale),
    "snapshot_every": _optional(_count(1)),
    "checkpoint_dir": _optional(_folder),
    "checkpoint_every": _count(1),
    "keep_checkpoints": _count(1),
    "divergence": _one_of("rollback", "eager", "warn"),
    "max_skips": _count(0),
    "max_rollbacks": _count(0),
    "lr_backoff": _fraction,
    "log_dir": _optional(_folder),
    "log_metrics": _flag,
}
NAMES = frozenset(_READERS)
