"""A run whose models and optimizers arrive one by one, as under Fabric and Accelerate."""

import torch
from torch import nn
from torch.optim import Optimizer

from precision_plugin.guard import Guard
from precision_plugin.model import ROOT, ModelTree, unwrap
from precision_plugin.reporting.incidents import IncidentLog
from precision_plugin.settings import Settings
from precision_plugin.stepping import admission
from precision_plugin.stepping.supervisor import Supervisor


class Assembly:
    """The first model's names have no prefix. Later ones are `model_2`, `model_3` and so on."""

    def __init__(self, settings: Settings, device: torch.device) -> None:
        self._settings, self._device = settings, device
        self.models: dict[str, nn.Module] = {}
        self.optimizers: list[Optimizer] = []
        self.guard = Guard._over(self._new_run())

    @property
    def run(self) -> Supervisor:
        return self.guard._run

    def upcast(self, model: nn.Module) -> None:
        """Call before the framework wraps it."""
        admission.make_masters(ModelTree(model), self._settings, self.run.log, self.run.step)

    def add_model(self, wrapped: nn.Module) -> None:
        known = (name for name, each in self.models.items() if unwrap(each) is unwrap(wrapped))
        self.models[next(known, f"model_{len(self.models) + 1}" if self.models else ROOT)] = wrapped
        self.run.tree.roots = dict(self.models)
        self.set_optimizers(self.optimizers)
        self.run.survey()

    def add_optimizer(self, optimizer: Optimizer) -> None:
        admission.check_optimizer(optimizer)
        self.set_optimizers(list(dict.fromkeys([*self.optimizers, optimizer])))

    def set_optimizers(self, optimizers: list[Optimizer]) -> None:
        self.run.awaited = self.optimizers = optimizers

    def start_afresh(self) -> None:
        """Let go of everything. The user's handle stays the same."""
        self.run.close()
        self.models, self.optimizers = {}, []
        self.guard._hand_to(self._new_run())

    def _new_run(self) -> Supervisor:
        placeholder = nn.Module()
        placeholder.register_buffer("anchor", torch.empty(0, device=self._device))
        return Supervisor(placeholder, self._settings, IncidentLog(), awaited=[])
