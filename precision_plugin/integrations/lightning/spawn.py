"""`ddp_spawn` and `ddp_fork`: carry the guard's state to the workers, and back again."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from precision_plugin.guard import Guard
from precision_plugin.model import ModelTree
from precision_plugin.recovery.saved import Saved
from precision_plugin.stepping import admission, saving
from precision_plugin.stepping.supervisor import Supervisor

if TYPE_CHECKING:
    from precision_plugin.integrations.lightning.plugin import SafeMixedPrecision

_KEY = "precision_plugin"


class Courier:
    """Stands in for three of the launcher's methods, and is pickled with it."""

    def __init__(self, launcher: Any, plugin: "SafeMixedPrecision") -> None:
        self._launcher, self._plugin = launcher, plugin
        self._saved: Saved | None = None
        self._log = plugin._log
        launcher.launch = self.launch
        launcher.get_extra_results = self.pack
        launcher.update_main_process_results = self.unpack

    def launch(self, function: Callable[..., Any], *args: Any, trainer: Any, **kwargs: Any) -> Any:
        plugin = self._plugin
        if (guard := plugin._guard) is not None:
            same_model = trainer.lightning_module in guard._run.tree.names
            self._saved = saving.save(guard._run) if same_model else None
            guard.close()
            plugin._guard = None
        if trainer.state.fn == "fit":  # or the results would come back rounded
            admission.make_masters(ModelTree(trainer.lightning_module), plugin._settings, self._log)
        original = type(self._launcher).launch
        return original(self._launcher, self._work, function, *args, trainer=trainer, **kwargs)

    def _work(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._plugin._inherited, self._plugin._log = self._saved, self._log
        return function(*args, **kwargs)

    def pack(self, trainer: Any) -> dict[str, Any]:
        guard = self._plugin.guard
        results: dict[str, Any] = type(self._launcher).get_extra_results(self._launcher, trainer)
        return results | {_KEY: (guard.state_dict(), guard._run.log)}

    def unpack(self, trainer: Any, results: dict[str, Any]) -> None:
        type(self._launcher).update_main_process_results(self._launcher, trainer, results)
        plugin, (state, self._log) = self._plugin, results[_KEY]
        saved = Saved.from_dict(state)
        settings = replace(plugin._settings, dtype=saved.dtype)
        run = Supervisor(trainer.lightning_module, settings, self._log)
        run.choice.hardware = saved.hardware  # this process only holds the results
        saving.load(run, saved)
        plugin._guard, plugin._log = Guard._over(run), self._log
