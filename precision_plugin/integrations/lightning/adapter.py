"""The run behind a `SafeMixedPrecision`, shared by the plugin, the callback and strategies."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import torch
from torch import nn

from precision_plugin.base import stand_ins
from precision_plugin.base.model import ModelTree
from precision_plugin.base.parallel import is_a
from precision_plugin.base.patches import Patches
from precision_plugin.base.ranks import Ranks
from precision_plugin.drivers.observer.loop import loop_for
from precision_plugin.drivers.user_loop.loop import UserLoop
from precision_plugin.errors import PrecisionError
from precision_plugin.guard import Guard, guard_for
from precision_plugin.integrations.lightning import compat
from precision_plugin.integrations.lightning.checkpoint_gate import CheckpointGate
from precision_plugin.integrations.lightning.checkpoints import TrainerReader, checkpointed
from precision_plugin.integrations.lightning.drawn_batches import keep_drawn_batches
from precision_plugin.integrations.lightning.stock import (
    cache_of_stock,
    placement_under,
    suspend_during_lr_find,
)
from precision_plugin.integrations.model_registry import idle_run
from precision_plugin.policy import master_weights
from precision_plugin.reporting.incidents import IncidentLog, Listener
from precision_plugin.reporting.listeners import check_listener
from precision_plugin.rollback.guard_state import GuardState
from precision_plugin.settings import Settings
from precision_plugin.training.host import Host
from precision_plugin.training.run import Run


class LightningAdapter:
    """Holds what would otherwise be public attributes of the plugin."""

    def __init__(self, settings: Settings, keywords: Mapping[str, Any]) -> None:
        self.settings, self.keywords = settings, keywords
        self.log = IncidentLog()
        self.listeners: list[Listener] = []
        """They hear of every run that the plugin has."""
        self.loop: UserLoop | None = None
        self._guard: Guard | None = None
        self.inherited: GuardState | None = None
        """In a spawned worker, the state that the main process had."""
        self.patches = Patches()
        """They last for one call of `fit`, `validate`, `test` or `predict`."""
        self.waits_for = "the Trainer"
        self._idle: Guard | None = None
        """The guard, where the run cannot be protected."""

    @property
    def guard(self) -> Guard:
        return self._guard or self._idle or self._too_early()

    @property
    def run(self) -> Run:
        return (self.loop or self._too_early()).run

    def follow(self, loop: UserLoop | None) -> None:
        """Make this the run that `plugin.guard` gives."""
        self.loop, self._guard = loop, None if loop is None else guard_for(loop)
        for function in self.listeners:
            self.listen(function)

    def listen(self, function: Listener) -> None:
        check_listener(function)
        if function not in self.listeners:
            self.listeners.append(function)
        if self.loop is not None:
            self.run.log.listen(function)

    def stand_aside(self, obstacle: str, rank: int) -> None:
        self._idle = idle_run(obstacle, self.settings.dtype, rank).guard

    def settings_under(self, strategy: Any) -> Settings:
        """After a fit on several ranks, one of them may go on by itself with one device."""
        return replace(self.settings, alone=is_a(strategy, "SingleDeviceStrategy"))

    def join(self, module: Any) -> None:
        """Go on with the run that has `module`, or else begin one."""
        settings, saved = self.settings_under(module.trainer.strategy), self.inherited
        if self.protects(module):
            if self.run.ranks.size == Ranks.world(settings.alone).size:
                return
            saved = self.run.guard_state()
            self.run.release_models()
        self.start(module, module.trainer, settings)
        if saved is not None:
            self.run.load_guard_state(saved)

    def protects(self, module: nn.Module) -> bool:
        if self.loop is None or self.run.precision.closed:
            return False
        return module in self.run.tree.roots.values()

    def start(self, module: nn.Module, trainer: Any, settings: Settings) -> Run:
        """Begin a new run. After `ddp_spawn`, the main process's module knows no Trainer."""
        if self.loop is not None and self.run.precision.closed:
            self.log = IncidentLog()
        self.follow(loop_for(Run(module, settings, log=self.log)))
        self.run.precision.cache_enabled = cache_of_stock(trainer)
        return self.run

    def upcast(self, module: nn.Module) -> None:
        strategy = getattr(compat.trainer_of(module), "strategy", None)
        settings, placement = self.settings_under(strategy), placement_under(strategy)
        is_made_double = settings.preferred == torch.float64
        if not (is_made_double or settings.observe):
            master_weights.prepare(ModelTree(module), settings, self.log, placement=placement)

    def prepare_for_fit(self, module: Any) -> None:
        """Upcast before an EMA copies the model, and before a checkpoint is rounded into it.

        Modules made in `setup` or `configure_model` do not exist yet, hence the hook.
        """
        if not is_a(module.trainer.strategy, "DeepSpeedStrategy"):
            self.upcast(module)
            hook = module.register_load_state_dict_pre_hook(stand_ins.Attachment(_upcast_first))
            stand_ins.filter_copies(module)
            self.patches.on_close(stand_ins.stop_filtering, module)
            self.patches.on_close(hook.remove)

    def bind(self, trainer: Any, host: Host, schedulers: Sequence[Any] = ()) -> None:
        """Add to `host` what every strategy supplies. In `fit`, also guard the checkpoints."""
        fitting, observes = trainer.state.fn == "fit", self.run.settings.observe
        self.run.bind(
            replace(
                host,
                capture_logs=partial(compat.capture_logs, trainer),
                schedulers=schedulers or host.schedulers,
                averages=compat.averaged_models(trainer) if fitting else {},
                checkpointed=partial(checkpointed, trainer) if fitting else dict,
                reader=host.reader
                or (None if observes else TrainerReader(trainer, self.run.state)),
                log_dir=trainer.log_dir if fitting else None,
                has_logger=bool(trainer.loggers),
                rescue_dir=trainer.default_root_dir,
            )
        )
        self.run.patches.on_close(self.patches.close)
        if fitting:
            suspend_during_lr_find(self.run, trainer, self.patches)
        if fitting and not observes:
            CheckpointGate(self.run, trainer.strategy, self.patches)
            keep_drawn_batches(self.run, trainer, self.patches)

    def watch_calls(self) -> AbstractContextManager[None]:
        return (self.loop or self._too_early()).autocast(may_train=False)

    def teardown(self) -> None:
        self.patches.close()
        if self.loop is not None:
            self.run.bind(replace(self.run.host, capture_logs=None))
            self.run.finish()

    def _too_early(self) -> NoReturn:
        raise PrecisionError(f"There is no guard until {self.waits_for} has been given a model.")


def adapter_of(plugin: Any) -> LightningAdapter | None:
    """Return the adapter of one of our precision plugins, and None for any other."""
    adapter: LightningAdapter | None = vars(plugin).get("_adapter")
    return adapter


def _upcast_first(module: Any, *_: Any) -> None:
    trainer = compat.trainer_of(module)  # a copy, such as an EMA, has none
    if trainer is not None and (adapter := adapter_of(trainer.precision_plugin)) is not None:
        adapter.upcast(module)
