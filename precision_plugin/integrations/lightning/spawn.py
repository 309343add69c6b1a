"""`ddp_spawn` and `ddp_fork`: carry the guard's state to the workers, and back again."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from precision_plugin.base.patches import Patches
from precision_plugin.integrations.lightning.adapter import LightningAdapter, adapter_of
from precision_plugin.reporting.incidents import IncidentLog, Listener
from precision_plugin.rollback.guard_state import GuardState

_KEY = "precision_plugin"


class SpawnStateTransfer:
    """Stands in for three of the launcher's methods, and is pickled with it.

    It holds the plugin and not the adapter, since a plugin is pickled without its run.
    """

    def __init__(self, launcher: Any, plugin: Any) -> None:
        self._launcher, self._plugin = launcher, plugin
        self._saved: GuardState | None = None
        self._log = IncidentLog()
        self._listeners: list[Listener] = []
        patches = Patches()  # never closed: they last as long as the Trainer has our plugin
        patches.set(launcher, "launch", self.launch)
        patches.set(launcher, "get_extra_results", self.pack)
        patches.set(launcher, "update_main_process_results", self.unpack)

    @property
    def _adapter(self) -> LightningAdapter:
        adapter = adapter_of(self._plugin)
        assert adapter is not None
        return adapter

    def launch(self, function: Callable[..., Any], *args: Any, trainer: Any, **kwargs: Any) -> Any:
        adapter, module = self._adapter, trainer.lightning_module
        if adapter.loop is not None:
            self._saved = adapter.run.guard_state() if adapter.protects(module) else None
            adapter.run.close()
            adapter.follow(None)
        if trainer.state.fn == "fit":  # or the results would come back rounded
            adapter.upcast(module)
        self._log, self._listeners = adapter.log, adapter.listeners
        original = type(self._launcher).launch
        return original(self._launcher, self._work, function, *args, trainer=trainer, **kwargs)

    def _work(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._adapter.inherited, self._adapter.log = self._saved, self._log
        self._adapter.listeners = self._listeners
        return function(*args, **kwargs)

    def pack(self, trainer: Any) -> dict[str, Any]:
        run = self._adapter.run
        results: dict[str, Any] = type(self._launcher).get_extra_results(self._launcher, trainer)
        return results | {_KEY: (run.guard_state().to_dict(), run.log, run.precision.withheld)}

    def unpack(self, trainer: Any, results: dict[str, Any]) -> None:
        type(self._launcher).update_main_process_results(self._launcher, trainer, results)
        adapter = self._adapter
        state, adapter.log, withheld = results[_KEY]
        saved = GuardState.from_dict(state)
        settings = replace(adapter.settings, dtype=saved.dtype)
        run = adapter.start(trainer.lightning_module, trainer, settings)
        run.precision.selection.hardware = saved.hardware  # this process only holds results
        run.load_guard_state(saved)
        run.precision.withheld = withheld
