"""`SafeMixedPrecision`: the precision plugin."""

import functools
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import override

from precision_plugin import config
from precision_plugin.base.model import unwrap
from precision_plugin.base.parallel import is_a
from precision_plugin.errors import PrecisionError
from precision_plugin.guard import Guard
from precision_plugin.integrations import scaler_state
from precision_plugin.integrations.lightning import compat, install
from precision_plugin.integrations.lightning.adapter import LightningAdapter, adapter_of
from precision_plugin.integrations.lightning.automatic_optimization import AutomaticOptimization
from precision_plugin.integrations.lightning.manual_optimization import ManualOptimization
from precision_plugin.integrations.model_registry import idle_run
from precision_plugin.reporting.incidents import Listener
from precision_plugin.settings import Settings
from precision_plugin.training.host import Host

_STOCK_KEY = "MixedPrecision"
_REPLACEABLE = (
    *("Precision", "MixedPrecision", "HalfPrecision", "DoublePrecision"),
    *("DeepSpeedPrecision", "FSDPPrecision", "XLAPrecision"),  # whose strategies decide
)
_DTYPES = {"16": torch.float16, "bf16": torch.bfloat16, "32": torch.float32, "64": torch.float64}
_SCALER_OPTIONS = {"scale": "init_scale", "growth_interval": "growth_interval"}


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
        master_weights: bool | str = Settings.master_weights,
        exclude: Any = Settings.exclude,
        observe: bool = Settings.observe,
        heal: bool = Settings.heal,
        audit: bool = Settings.audit,
        check: str = Settings.check,
        plan: str | Path | None = Settings.plan,
        init_scale: float = Settings.init_scale,
        growth_interval: int = Settings.growth_interval,
        min_scale: float | None = Settings.min_scale,
        snapshot_every: int | None = Settings.snapshot_every,
        checkpoint_dir: str | Path | None = Settings.checkpoint_dir,
        checkpoint_every: int = Settings.checkpoint_every,
        keep_checkpoints: int = Settings.keep_checkpoints,
        divergence: str = Settings.divergence,
        max_skips: int = Settings.max_skips,
        max_rollbacks: int = Settings.max_rollbacks,
        lr_backoff: float = Settings.lr_backoff,
        log_dir: str | Path | None = Settings.log_dir,
        log_metrics: bool = Settings.log_metrics,
        **others: Any,
    ) -> None:
        # The keywords are spelt out because LightningCLI accepts only those in the signature.
        self._adapter = LightningAdapter(config.resolve(self._given), self._given)
        self._driver: AutomaticOptimization | ManualOptimization | None = None
        install.accept_objects(SafeMixedPrecision)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has the same settings and no run. Making it readies a new process too."""
        return _with_settings, (type(self), self._adapter.settings)

    @property
    def guard(self) -> Guard:
        """The promotions, incidents and loss scale of the run."""
        return self._adapter.guard

    def on_incident(self, function: Listener) -> Listener:
        """As `Guard.on_incident`, and it may be called before there is a guard."""
        self._adapter.listen(function)
        return function

    @property
    def precision(self) -> str:
        adapter = self._adapter
        if adapter.settings.as_found:
            return str(self._stock.precision)
        return compat.precision_name(
            adapter.guard.dtype if adapter.loop else adapter.settings.dtype
        )

    @override
    def connect(self, model: nn.Module, optimizers: list[Any], schedulers: list[Any]) -> Any:
        """Lightning calls this once the model is on its device and the optimizers are made."""
        module: Any = unwrap(model)
        trainer, adapter = module.trainer, self._adapter
        fitting = trainer.state.fn == "fit"
        adapter.patches.close()
        adapter.join(module)
        run = adapter.run
        host = Host(wrappers=[model], roots_are_replayable=model is module)
        with adapter.patches.undone_on_error():
            adapter.bind(trainer, host, [each.scheduler for each in schedulers])
            if fitting:
                run.set_optimizers([o for o in optimizers if not compat.is_placeholder(o)])
                automatic = module.automatic_optimization
                driver = AutomaticOptimization if automatic else ManualOptimization
                self._driver = driver(run, trainer, adapter.patches)
            else:
                run.rescan_model()
        return model, optimizers, schedulers

    @override
    def train_step_context(self) -> AbstractContextManager[Any]:
        return self._adapter.run.autocast()

    @override
    def forward_context(self) -> AbstractContextManager[Any]:
        """Validation, test and prediction heal each model call before it returns."""
        return self._adapter.watch_calls()

    @override
    def pre_backward(self, tensor: Tensor, module: Any) -> Any:
        muted = self._driver is not None and self._driver.hooks_muted
        return tensor if muted else super().pre_backward(tensor, module)

    @override
    def backward(
        self, tensor: Tensor, model: Any, optimizer: Any, *args: Any, **kwargs: Any
    ) -> None:
        self._training.backward(tensor, lambda loss: model.backward(loss, *args, **kwargs))

    @override
    def post_backward(self, tensor: Tensor, module: Any) -> Any:
        muted = self._driver is not None and self._driver.hooks_muted
        return tensor.detach() if muted else super().post_backward(tensor, module)

    @override
    def optimizer_step(self, optimizer: Any, model: Any, closure: Any, **kwargs: Any) -> Any:
        return self._training.optimizer_step(optimizer, closure, kwargs)

    @override
    def state_dict(self) -> dict[str, Any]:
        return self.guard.state_dict() if self._adapter.loop else {}

    @override
    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.guard.load_state_dict(state_dict)

    @override
    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Also write the scale where stock "16-mixed" looks for it."""
        if self._adapter.loop and self.guard.dtype == torch.float16:
            checkpoint[_STOCK_KEY] = scaler_state.to_stock(self._adapter.run)

    @override
    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Take over from stock Lightning. If our own state is there, it is loaded after this."""
        run = self._adapter.run
        run.after_load(checkpoint.get("global_step"))
        if stock := checkpoint.get(_STOCK_KEY):
            scaler_state.from_stock(run, stock)

    @override
    def teardown(self) -> None:
        self._driver = None
        self._adapter.teardown()

    @override
    def convert_module(self, module: nn.Module) -> nn.Module:
        """Lightning calls this before it wraps the model or makes the optimizers."""
        if module.trainer.state.fn == "fit":  # type: ignore[union-attr]
            self._adapter.upcast(module)
        converted: nn.Module = self._stock.convert_module(module)
        return converted

    @override
    def convert_input(self, data: Any) -> Any:
        return self._stock.convert_input(data)

    @override
    def tensor_init_context(self) -> Any:
        return self._stock.tensor_init_context()

    @override
    def module_init_context(self) -> Any:
        return self._stock.module_init_context()

    @property
    def _stock(self) -> Any:
        return compat.stock_without_autocast(compat.NAMESPACES[0], self._settings.preferred)

    @property
    def _settings(self) -> Settings:
        return self._adapter.settings

    @property
    def _training(self) -> AutomaticOptimization | ManualOptimization:
        if self._driver is None:
            raise PrecisionError("SafeMixedPrecision can train only inside Trainer.fit().")
        return self._driver


class _UpcastFirst:
    """A hook that release 0.1 left in the pickles of a model's copies, such as an EMA."""

    def __call__(self, *_: Any) -> None:
        """A copy has no Trainer, and there was never anything to do for it."""


def protect_as_built(owner: Any, asked: Any) -> None:
    """Protect the Trainer or Fabric of a script that has never heard of us.

    `asked` is its `precision` argument. On a CPU, Lightning has by now turned fp16 into bf16.
    """
    stock = compat.plugin_given_to(owner.strategy)
    if type(stock).__name__ not in _REPLACEABLE:
        obstacle = f"The script has a precision plugin of its own, {type(stock).__name__}."
        idle_run(obstacle, None, owner.global_rank)
        return
    preferred = _DTYPES[str(asked or stock.precision).partition("-")[0]]
    scaler = stock.scaler.state_dict() if getattr(stock, "scaler", None) else {}
    defaults = {
        ours: scaler[theirs] for theirs, ours in _SCALER_OPTIONS.items() if theirs in scaler
    }
    settings = config.resolve({}, preferred=preferred, defaults=defaults)
    if preferred == torch.float64:  # autocast does nothing to it
        settings = replace(settings, dtype=None, preferred=preferred)
    is_kept = settings.observe and settings.preferred is not None  # no other dtype was asked for
    if is_kept and not is_a(owner.strategy, "DeepSpeedStrategy"):
        settings = _as_stock_has_it(settings, str(stock.precision))
    plugin = _with_settings(SafeMixedPrecision, settings)
    install.attach(owner, plugin, SafeMixedPrecision, stock if is_kept else None)


def _as_stock_has_it(settings: Settings, precision: str) -> Settings:
    """Under "16-true" there is no autocast, and it is the weights that give the dtype."""
    name, _, kind = precision.partition("-")
    if kind == "mixed":
        return replace(settings, dtype=_DTYPES[name], preferred=_DTYPES[name])
    return replace(settings, dtype=None, preferred=torch.float64 if name == "64" else torch.float32)


def _with_settings(cls: type[SafeMixedPrecision], settings: Settings) -> SafeMixedPrecision:
    plugin = cls.__new__(cls)
    SafeMixedPrecision.__init__(plugin)
    adapter = adapter_of(plugin)
    assert adapter is not None
    adapter.settings = settings
    return plugin
