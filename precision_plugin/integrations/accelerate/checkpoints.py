"""Go back to what `save_state` wrote, with `load_state`, and keep a good one from rotation."""

import os
import shutil
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from typing_extensions import override

from precision_plugin.base.patches import Patches
from precision_plugin.integrations.accelerate import compat
from precision_plugin.integrations.rotation import Folders, guarded_rotation
from precision_plugin.rollback.reader import Reader
from precision_plugin.rollback.training_state import TrainingState
from precision_plugin.training.run import Run

_STATE = ("model*.safetensors", "pytorch_model*", "optimizer*", "custom_checkpoint_*.pkl")
_THE_REST = ("scaler.pt", "scheduler*.bin", "sampler*.bin", "dl_state_dict*", "random_states_*")
_LEFT_ALONE = SimpleNamespace(load_state_dict=lambda _: None)


class StateReader(Reader):
    """The folder is the user's choice, and may hold other things too."""

    def __init__(self, accelerator: Any, state: TrainingState, load: Callable[..., Any]) -> None:
        self._accelerator, self._state, self._load_state = accelerator, state, load

    @staticmethod
    def has_optimizer(path: str | Path) -> bool:
        return any(Path(path).glob("optimizer*"))

    @override
    def describe(self) -> str:
        return "the last good save_state() of this run, and could lose all the steps since"

    @override
    def load(self, path: str) -> None:
        saved = len(list(Path(path).glob("custom_checkpoint_*.pkl")))
        going_back = set(map(id, self._state.objects.values()))
        custom = compat.custom_objects(self._accelerator)[:saved]
        with Patches() as patches:
            chosen = [each if id(each) in going_back else _LEFT_ALONE for each in custom]
            compat.load_only(patches, self._accelerator, chosen)
            self._load_state(path, map_location="cpu")

    @override
    def covers(self, stateful: object) -> bool:
        return any(each is stateful for each in compat.custom_objects(self._accelerator))

    @override
    def parts(self, path: str) -> list[str]:
        entries = (str(entry) for pattern in _STATE for entry in Path(path).glob(pattern))
        return [part for entry in entries for part in Reader.parts(self, entry)]

    @override
    def set_aside(self, path: str, aside: str) -> None:
        """Copy it, since another rank may be writing there already."""
        os.makedirs(aside, exist_ok=True)
        for entry in (each for name in (*_STATE, *_THE_REST) for each in Path(path).glob(name)):
            (shutil.copytree if entry.is_dir() else shutil.copy)(entry, Path(aside, entry.name))


def checkpointed(accelerator: Any) -> dict[str, Any]:
    """Label each registered object with the name of its file."""
    objects = compat.custom_objects(accelerator)
    return {f"custom_checkpoint_{index}": each for index, each in enumerate(objects)}


def rotation_of(accelerator: Any, run: Run) -> AbstractContextManager[None]:
    project, folders = accelerator.project_configuration, None
    if project.automatic_checkpoint_naming and accelerator.is_main_process:
        prefix = Path(accelerator.project_dir, "checkpoints", "checkpoint_")
        folders = Folders(prefix, accelerator.save_iteration)
    return guarded_rotation(run, project, "total_limit", folders)
