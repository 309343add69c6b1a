"""A run whose models and optimizers arrive one by one, as under Fabric and Accelerate."""

import torch
from torch import nn
from torch.optim import Optimizer

from precision_plugin.base.model import ROOT, ModelTree, unwrap
from precision_plugin.base.patches import Patches
from precision_plugin.base.ranks import process_rank
from precision_plugin.drivers.observer.loop import loop_for
from precision_plugin.guard import guard_for
from precision_plugin.numerics import masters
from precision_plugin.numerics.device_memory import Placement
from precision_plugin.policy import master_weights, validation
from precision_plugin.reporting.incidents import logger, speak_for
from precision_plugin.settings import Settings
from precision_plugin.training.run import Run


class ModelRegistry:
    """Names the models: the first has no prefix, and later ones are `model_2`, `model_3`..."""

    def __init__(self, settings: Settings, device: torch.device) -> None:
        self._settings, self._device = settings, device
        self.models: dict[str, nn.Module] = {}
        self.optimizers: list[Optimizer] = []
        self.patches = Patches()
        """Those of the framework, which last until the guard is closed."""
        self.model_patches = self.patches.child()
        """Those of the present models."""
        self.loop = loop_for(self._new_run())
        self.guard = guard_for(self.loop)

    @property
    def run(self) -> Run:
        return self.loop.run

    def upcast(self, model: nn.Module, placement: Placement | None = None) -> None:
        """Call before the framework wraps it in DDP."""
        log, step = self.run.log, self.run.counters.step
        placement = placement or Placement(self._device)
        master_weights.prepare(ModelTree(model), self._settings, log, step, placement=placement)

    def add_model(self, wrapped: nn.Module) -> None:
        known = (name for name, each in self.models.items() if unwrap(each) is unwrap(wrapped))
        name = next(known, f"model_{len(self.models) + 1}" if self.models else ROOT)
        self.models[name] = wrapped
        self.set_optimizers(self.optimizers)
        self.run.add_model(name, wrapped)
        masters.widen_twins(self.run.tree)  # now, since a reference may be used before a step

    def add_optimizer(self, optimizer: Optimizer) -> None:
        validation.check_optimizer(optimizer)
        self.set_optimizers(list(dict.fromkeys([*self.optimizers, optimizer])))

    def set_optimizers(self, optimizers: list[Optimizer]) -> None:
        self.optimizers = optimizers
        self.run.set_optimizers(optimizers, more_to_come=True)

    def start_afresh(self) -> None:
        """Let go of the models and optimizers. The user's handle stays the same."""
        self.run.release_models()
        self.model_patches.close()
        self.models, self.optimizers = {}, []
        self.loop.switch_to(self._new_run())

    def _new_run(self) -> Run:
        placeholder = nn.Module()
        placeholder.register_buffer("anchor", torch.empty(0, device=self._device))
        return Run(placeholder, self._settings, patches=self.patches, more_to_come=True)


NOT_PROTECTED = "This run is not protected, and trains as it would in stock"


def idle_run(
    obstacle: str,
    dtype: torch.dtype | None,
    rank: int | None = None,
    missing: str = NOT_PROTECTED,
) -> ModelRegistry:
    """Warn, and return a run that holds nothing, so that the code which uses a guard still runs."""
    settings = Settings(dtype=dtype, preferred=torch.float32, alone=True)
    registry = ModelRegistry(settings, torch.device("cpu"))
    speak_for((process_rank() or 0) if rank is None else rank)
    logger.warning("%s.\n  %s", missing, obstacle)
    return registry
