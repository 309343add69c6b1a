"""With `observe=True`, an `Accelerator` keeps its own backward, scaler and checkpoints."""

from typing import Any

import torch
from torch import nn
from typing_extensions import override

from precision_plugin.base.patches import Patches
from precision_plugin.integrations.accelerate.watched import Watched
from precision_plugin.integrations.torch_loop.steps import LoopSteps


class Observed(Watched):
    """If the guard was given another dtype, it gets what Accelerate has for that one."""

    _steps: LoopSteps | None

    @property
    @override
    def mixed_precision(self) -> str:
        if self._registry.run.settings.preferred is None:
            return super().mixed_precision
        return str(self.state.mixed_precision)

    def choose_scaler(self, patches: Patches) -> None:
        settings, name = self._registry.run.settings, self.mixed_precision
        patches.set(self, "_steps", None)
        if settings.preferred is not None:
            return
        patches.set(self, "native_amp", name != "no")
        if name != "fp16":
            patches.set(self, "scaler", None)
        elif self.scaler is None:
            device, interval = self.device.type, settings.growth_interval
            scaler = torch.amp.GradScaler(device, settings.init_scale, growth_interval=interval)
            patches.set(self, "scaler", scaler)

    def prepare(self, *args: Any, **kwargs: Any) -> Any:
        """FSDP2 does not go through `prepare_model`."""
        results = super().prepare(*args, **kwargs)
        for each in (results if len(args) > 1 else [results]) if self.is_fsdp2 else ():
            if isinstance(each, nn.Module):
                self.take_in(each)
        return results

    def prepare_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return self.take_in(super().prepare_model(model, *args, **kwargs))

    def load_state(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().load_state(*args, **kwargs)
        finally:
            self._registry.run.after_load()

    @override
    def free_memory(self, *objects: Any) -> Any:
        run, result = self._registry.run, super().free_memory(*objects)
        if self._registry.run is not run:
            self._steps = None
        return result

    @override
    def _add_optimizer(self, optimizer: Any) -> None:
        super()._add_optimizer(optimizer)
        if self._steps is None:
            loop, patches = self._registry.loop, self._registry.model_patches
            self._steps = LoopSteps(loop, patches, tells_listeners=self._owner is None)
        self._steps.take(optimizer)
