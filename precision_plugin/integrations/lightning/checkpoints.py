"""Go back to a checkpoint of a Lightning Trainer or of Fabric, with its strategy's own reader."""

import inspect
import pickle
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import IO, Any

from torch import nn
from torch.optim import Optimizer
from typing_extensions import override

from precision_plugin.base.model import unwrap
from precision_plugin.base.parallel import is_a
from precision_plugin.integrations.lightning import compat
from precision_plugin.rollback.files import normalised
from precision_plugin.rollback.reader import Reader
from precision_plugin.rollback.training_state import Stateful, TrainingState


class _LightningReader(Reader):
    """A strategy's reader knows shards, remote storage and the user's `CheckpointIO`."""

    def __init__(self, strategy: Any, namespace: compat.Namespace) -> None:
        self._strategy = strategy
        self._storage = namespace.from_fabric("utilities.cloud_io.get_filesystem")
        self._vouched_for: set[str] = set()

    def vouch_for(self, path: Any) -> None:
        """This process has written it, or the user has had it resume from there."""
        self._vouched_for.add(normalised(path))

    @override
    def exists(self, path: str) -> bool:
        """Only its own `CheckpointIO` knows where another kind puts a file."""
        return not self._has_plain_io or bool(self._storage(path).exists(path))

    @override
    def parts(self, path: str) -> list[str]:
        if not self._has_plain_io:
            return []
        return [path] if "://" in path else super().parts(path)

    @override
    def open(self, part: str) -> IO[bytes]:
        file: IO[bytes] = self._storage(part).open(part, "rb")
        return file

    @override
    def set_aside(self, path: str, aside: str) -> None:
        self._storage(path).mv(path, aside, recursive=True)
        if path in self._vouched_for:
            self.vouch_for(aside)

    @override
    def remove(self, path: str) -> None:
        self._storage(path).rm(path, recursive=True)

    def _read(self, load: Callable[..., Any], path: str, *args: Any) -> Any:
        """Hyperparameters may be of any class, so this run's file may need the whole of pickle."""
        try:
            return load(path, *args)
        except pickle.UnpicklingError:
            has_option = "weights_only" in inspect.signature(load).parameters
            if not (has_option and path in self._vouched_for):
                raise
        return load(path, *args, weights_only=False)

    @property
    def _has_plain_io(self) -> bool:
        with suppress(NotImplementedError):  # Fabric's sharded strategies have none
            return type(self._strategy.checkpoint_io).__name__ == "TorchCheckpointIO"
        return True


class FabricReader(_LightningReader):
    """What a checkpoint holds is the user's choice, at each call of `fabric.save`."""

    def __init__(self, fabric: Any, state: TrainingState, load: Callable[..., Any]) -> None:
        super().__init__(fabric.strategy, compat.fabric_namespace_of(fabric))
        self._state, self._load = state, load
        self.objects: dict[str, Any] = {}
        """Those of the latest checkpoint that had an optimizer."""

    def note_contents(self, contents: Mapping[str, Any]) -> bool:
        """Return whether a rollback can use a checkpoint of them."""
        if is_whole := any(isinstance(each, Optimizer) for each in contents.values()):
            self.objects = {key: x for key, x in contents.items() if isinstance(x, Stateful)}
        return is_whole

    @override
    def describe(self) -> str:
        return "the last good fabric.save() of this run, and could lose all the steps since"

    @override
    def load(self, path: str) -> None:
        going_back = {
            key: each
            for key, each in self.objects.items()
            if isinstance(each, Optimizer)
            or (isinstance(each, nn.Module) and unwrap(each) in self._state.tree.names)
            or any(each is other for other in self._state.objects.values())
        }
        self._read(self._load, path, going_back)

    @override
    def covers(self, stateful: object) -> bool:
        return any(each is stateful for each in self.objects.values())


class TrainerReader(_LightningReader):
    """It calls the hooks that the model and its averages need, and no others."""

    def __init__(self, trainer: Any, state: TrainingState) -> None:
        super().__init__(trainer.strategy, compat.namespace_of(trainer))
        self._trainer, self._state = trainer, state

    @override
    def describe(self) -> str | None:
        savers = self._trainer.checkpoint_callbacks
        if not (savers := [x for x in savers if not getattr(x, "save_weights_only", False)]):
            return None
        return f"Lightning's last good checkpoint, and could lose {compat.interval_of(savers)}"

    @override
    def load(self, path: str) -> None:
        trainer, module = self._trainer, self._trainer.lightning_module
        checkpoint = self._read(trainer.strategy.load_checkpoint, path)
        module.on_load_checkpoint(checkpoint)
        trainer.strategy.load_model_state_dict(checkpoint, strict=module.strict_loading)
        going_back: list[Any] = [x for x in self._state.objects.values() if is_a(x, "Callback")]
        # WeightAveraging has saved the average as the weights, and its hook puts both right.
        for callback in (*compat.averaging_callbacks(trainer), *going_back):
            callback.on_load_checkpoint(trainer, module, checkpoint)
        for callback in going_back:
            if state := checkpoint.get("callbacks", {}).get(callback.state_key):
                callback.load_state_dict(state)
        trainer.strategy.load_optimizer_state_dict(checkpoint)

    @override
    def covers(self, stateful: object) -> bool:
        trainer = self._trainer
        modules = trainer.lightning_module.modules() if isinstance(stateful, nn.Module) else ()
        saved = [*trainer.callbacks, *compat.averaged_models(trainer).values(), *modules]
        return any(each is stateful for each in saved)


def checkpointed(trainer: Any) -> dict[str, Any]:
    return {callback.state_key: callback for callback in trainer.callbacks}
