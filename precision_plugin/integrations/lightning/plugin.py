"""`SafeMixedPrecision`: the precision plugin."""

import functools
import inspect
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from precision_plugin import config
from precision_plugin.diagnosis.replay import Replay
from precision_plugin.errors import PrecisionError, SettingsError
from precision_plugin.guard import Guard
from precision_plugin.integrations import scaler_state
from precision_plugin.integrations.lightning import compat, install
from precision_plugin.integrations.lightning.automatic import Automatic
from precision_plugin.integrations.lightning.fabric import FabricPrecision
from precision_plugin.integrations.lightning.gate import Gate
from precision_plugin.integrations.lightning.manual import Manual
from precision_plugin.model import ROOT, ModelTree, unwrap
from precision_plugin.recovery.saved import Saved
from precision_plugin.reporting.incidents import IncidentLog
from precision_plugin.settings import Settings
from precision_plugin.stepping import admission, saving
from precision_plugin.stepping.supervisor import Supervisor

_STOCK_KEY = "MixedPrecision"


def _noting_what_is_given(init: Callable[..., None]) -> Any:
    """A keyword wins over a config file even where it repeats the default."""

    @functools.wraps(init)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        self._given = dict(zip(["dtype"], args, strict=False)) | kwargs
        init(self, *args, **kwargs)

    return __init__


class SafeMixedPrecision(*compat.in_every_namespace("plugins.Precision")):  # type: ignore[misc]
    """Mixed precision that repairs itself, for a Lightning `Trainer` or `Fabric`.

    Pass it as `precision=` or in `plugins=`. The keywords are those of docs/settings.md.
    """

    _given: dict[str, Any]

    @_noting_what_is_given
    def __init__(
        self,
        dtype: Any = "auto",
        *,
        master_weights: bool = Settings.master_weights,
        exclude: Any = Settings.exclude,
        heal: bool = Settings.heal,
        audit: bool = Settings.audit,
        init_scale: float = Settings.init_scale,
        growth_interval: int = Settings.growth_interval,
        min_scale: float = Settings.min_scale,
        snapshot_every: int | None = Settings.snapshot_every,
        checkpoint_dir: str | Path | None = Settings.checkpoint_dir,
        checkpoint_every: int = Settings.checkpoint_every,
        max_skips: int = Settings.max_skips,
        max_rollbacks: int = Settings.max_rollbacks,
        lr_backoff: float = Settings.lr_backoff,
        log_dir: str | Path | None = Settings.log_dir,
        **others: Any,
    ) -> None:
        # The keywords are spelt out because LightningCLI accepts only those in the signature.
        self._settings = config.resolve(self._given)
        self._log = IncidentLog()
        self._guard: Guard | None = None
        self._driver: Automatic | Manual | None = None
        self._fabric: FabricPrecision | None = None
        """The plugin that acts for this one under Fabric."""
        self._inherited: Saved | None = None
        """In a spawned worker, the state that the main process had."""
        self._patches = ExitStack()
        install.accept_objects(SafeMixedPrecision)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has the same settings and no run. Making it readies a new process too."""
        return _with_settings, (type(self), self._settings)

    @property
    def guard(self) -> Guard:
        """The promotions, incidents and loss scale of the run."""
        if self._fabric is not None:
            return self._fabric.guard
        if self._guard is None:
            raise PrecisionError("There is no guard until the Trainer has been given a model.")
        return self._guard

    @property
    def precision(self) -> str:
        return compat.precision_name(self._guard.dtype if self._guard else self._settings.dtype)

    def connect(self, model: nn.Module, optimizers: list[Any], schedulers: list[Any]) -> Any:
        """Lightning calls this once the model is on its device and the optimizers are made."""
        module: Any = unwrap(model)
        trainer = module.trainer
        self._patches.close()
        if self._guard is None or self._run.tree.modules[ROOT] is not module:
            self._guard = Guard._over(Supervisor(module, self._settings, self._log))
            if self._inherited is not None:
                saving.load(self._run, self._inherited)
        run = self._run
        run.tree.outer = [model]
        run.ledgers = [lambda: compat.capture_logs(trainer)]
        run.recourse.fallback_dir = Path(trainer.default_root_dir)
        # Under DDP the root's forward is a one-shot redirection, which cannot be called again.
        self.guard._loop.watcher.watch_roots = model is module
        if trainer.state.fn != "fit":
            run.survey()
        elif "dataloader_iter" in inspect.signature(module.training_step).parameters:
            raise SettingsError(
                "A training_step that takes dataloader_iter cannot be replayed. Take `batch`."
            )
        else:
            run.adopt([each for each in optimizers if not compat.is_placeholder(each)])
            driver = Automatic if module.automatic_optimization else Manual
            self._driver = driver(run, trainer, self._patches)
            run.state.registered |= compat.averaged_models(trainer)
            run.default_log_dir = trainer.log_dir
            run.state.schedulers = [each.scheduler for each in schedulers]
            Gate(run, trainer.strategy, self._driver, self._patches)
        return model, optimizers, schedulers

    def train_step_context(self) -> AbstractContextManager[Any]:
        return self._run.autocast()

    def forward_context(self) -> AbstractContextManager[Any]:
        """Validation, test and prediction heal each model call before it returns."""
        return self.guard._loop.watcher.watching()

    def pre_backward(self, tensor: Tensor, module: Any) -> Any:
        muted = self._driver is not None and self._driver.hooks_muted
        return tensor if muted else super().pre_backward(tensor, module)

    def backward(
        self, tensor: Tensor, model: Any, optimizer: Any, *args: Any, **kwargs: Any
    ) -> None:
        self._training.backward(tensor, lambda loss: model.backward(loss, *args, **kwargs))

    def post_backward(self, tensor: Tensor, module: Any) -> Any:
        muted = self._driver is not None and self._driver.hooks_muted
        return tensor.detach() if muted else super().post_backward(tensor, module)

    def optimizer_step(self, optimizer: Any, model: Any, closure: Any, **kwargs: Any) -> Any:
        return self._training.optimizer_step(optimizer, closure, kwargs)

    def state_dict(self) -> dict[str, Any]:
        return self.guard.state_dict() if self._guard else {}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.guard.load_state_dict(state_dict)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Also write the scale where stock "16-mixed" looks for it."""
        if self._guard is not None and self._guard.dtype == torch.float16:
            checkpoint[_STOCK_KEY] = scaler_state.to_stock(self._run)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Take over from stock Lightning. If our own state is there, it is loaded after this."""
        run = self._run
        run.step = checkpoint.get("global_step", run.step)
        if stock := checkpoint.get(_STOCK_KEY):
            scaler_state.from_stock(run, stock)

    def teardown(self) -> None:
        self._patches.close()
        self._driver = None
        if self._guard is not None:
            self._run.ledgers = []
            self._run.finish()

    def convert_module(self, module: nn.Module) -> nn.Module:
        """Lightning calls this before it wraps the model or makes the optimizers."""
        if module.trainer.state.fn == "fit":  # type: ignore[union-attr]
            admission.make_masters(ModelTree(module), self._settings, self._log)
        return module

    def _prepare_for_fit(self, module: nn.Module) -> None:
        """Upcast before an EMA copies the model, and before a checkpoint is rounded into it.

        Modules made in `setup` or `configure_model` do not exist yet, hence the hook.
        """
        self.convert_module(module)
        hook = module.register_load_state_dict_pre_hook(_UpcastFirst(self))
        self._patches.callback(hook.remove)

    @property
    def _run(self) -> Supervisor:
        return self.guard._run

    @property
    def _latest(self) -> Replay | None:
        return self._training.latest

    @property
    def _training(self) -> Automatic | Manual:
        if self._driver is None:
            raise PrecisionError("SafeMixedPrecision can train only inside Trainer.fit().")
        return self._driver


class _UpcastFirst:
    def __init__(self, plugin: SafeMixedPrecision) -> None:
        self.plugin = plugin

    def __call__(self, module: Any, *_: Any) -> None:
        if module._trainer is not None:  # a copy, such as an EMA, has none
            self.plugin.convert_module(module)


def in_place_of(precision: Any) -> SafeMixedPrecision:
    """Return the plugin for a script that has never heard of it, and gave this precision."""
    kind = str(precision or 32).partition("-")[0]
    if kind not in ("16", "bf16", "32"):
        raise SettingsError(f"A run with precision={precision!r} cannot be protected.")
    preferred = {"16": torch.float16, "bf16": torch.bfloat16}.get(kind)
    return _with_settings(SafeMixedPrecision, config.resolve({}, preferred=preferred))


def _with_settings(cls: type[SafeMixedPrecision], settings: Settings) -> SafeMixedPrecision:
    plugin = cls.__new__(cls)
    SafeMixedPrecision.__init__(plugin)
    plugin._settings = settings
    return plugin
