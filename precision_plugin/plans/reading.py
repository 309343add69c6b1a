"""Read a plan from its own file, or out of a Lightning checkpoint."""

import json
import stat
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from precision_plugin.base.model import ROOT
from precision_plugin.errors import SettingsError
from precision_plugin.plans.saved_plan import FILE_NAME, SavedPlan, check_names, read_regions

_LIGHTNING_KEY = "SafeMixedPrecision"
_STATE_FORMAT = 1
_LARGEST_FILE = 2**28


def read_plan(path: Path) -> SavedPlan:
    """`path` is a plan, a folder that holds one, or a checkpoint."""
    file = path / FILE_NAME if path.is_dir() else path
    try:
        if not stat.S_ISREG(file.stat().st_mode):  # a device or a pipe may have no end
            raise ValueError("it is not a regular file.")
        if zipfile.is_zipfile(file):
            return _from_checkpoint(_load_without_code(file))
        return SavedPlan.from_dict(_load_json(file))
    except FileNotFoundError:
        raise SettingsError(
            f"There is no plan at {file}. guard.save_plan(path) writes one."
        ) from None
    except (OSError, ValueError) as error:
        raise SettingsError(f"The plan {file} cannot be read: {error}") from error


def _load_json(file: Path) -> Any:
    if file.stat().st_size > _LARGEST_FILE:
        raise ValueError("it is too large for a plan, and is not a whole checkpoint.")
    try:
        return json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is neither JSON nor a whole checkpoint ({error}).") from error


class _Ignored(dict[Any, Any]):
    """Is built in place of any object of the user's, such as one among the hyperparameters."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def __setstate__(self, state: Any) -> None:
        pass


def _load_without_code(file: Path) -> Any:
    """No tensor's values are read, and nothing that the file names is imported or called."""
    try:
        unknown = torch.serialization.get_unsafe_globals_in_checkpoint(file)
        stand_ins = [(type("_Ignored", (_Ignored,), {}), name) for name in unknown]
        with torch.serialization.safe_globals([*stand_ins]):
            return torch.load(file, map_location="cpu", weights_only=True, mmap=True)
    except Exception as error:  # a damaged pickle can raise anything
        raise ValueError(
            f"torch cannot load it as plain data ({type(error).__name__}). "
            "Load it in its own program, and call guard.save_plan(path) there."
        ) from error


def _from_checkpoint(checkpoint: Any) -> SavedPlan:
    state = checkpoint.get(_LIGHTNING_KEY) if isinstance(checkpoint, Mapping) else None
    if not isinstance(state, Mapping):
        raise ValueError(f"it is not a checkpoint of a Lightning run with {_LIGHTNING_KEY}.")
    if type(state.get("format")) is not int or state["format"] != _STATE_FORMAT:
        raise ValueError(f"its {_LIGHTNING_KEY} state has format {state.get('format')!r}.")
    if not isinstance(stored := checkpoint.get("state_dict", {}), Mapping):
        raise ValueError(f"its 'state_dict' must be a dict, not {type(stored).__name__}.")
    check_names(stored)
    # Buffers look like weights here, and a quantised weight has lost its shape.
    weights = {
        name: tuple(value.shape)
        for name, value in stored.items()
        if name.rpartition(".")[2] == "weight"
        and isinstance(value, Tensor)
        and value.is_floating_point()
    }
    return SavedPlan(read_regions(state), [ROOT], weights, lists_every_weight=False)
