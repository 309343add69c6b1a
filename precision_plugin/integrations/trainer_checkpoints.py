"""Go back to a checkpoint of `transformers.Trainer`, with the Trainer's own readers."""

from operator import methodcaller
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from typing_extensions import override

from precision_plugin.base.patches import Patches
from precision_plugin.integrations.accelerate import compat
from precision_plugin.rollback.reader import Reader

_LEFT_ALONE = SimpleNamespace(load_state_dict=lambda _: None)


class TrainerReader(Reader):
    """They know shards, FSDP's folders and PEFT's adapters."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    @staticmethod
    def has_optimizer(path: str) -> bool:
        return any(Path(path).glob("optimizer*"))

    @override
    def describe(self) -> str | None:
        options = self._trainer.args
        if options.save_strategy == "no" or options.save_only_model:
            return None
        steps = f"{self._trainer.state.save_steps:,} steps"
        lost = {"steps": steps, "epoch": "an epoch"}.get(options.save_strategy, "the steps since")
        return f"the Trainer's last good checkpoint, and could lose {lost}"

    @override
    def load(self, path: str) -> None:
        trainer = self._trainer
        # As in `train`. That of sentence-transformers takes no model.
        model = [trainer.model_wrapped] if trainer.is_fsdp_enabled else []
        methodcaller("_load_from_checkpoint", path, *model)(trainer)
        with Patches() as patches:
            patches.set(trainer, "lr_scheduler", _LEFT_ALONE)
            compat.read_moments_by_name(
                patches, trainer.accelerator, trainer.model, trainer.optimizer
            )
            if trainer.args.device.type == "cpu":
                # On several ranks an older Trainer maps the file to "cpu:0", which torch refuses.
                patches.set(trainer.args, "_setup_devices", torch.device("cpu"))
            methodcaller("_load_optimizer_and_scheduler", path)(trainer)
