"""An `Accelerator` that uses DeepSpeed. Its calls end in the engine, which does the protecting."""

from collections.abc import Mapping
from typing import Any

from precision_plugin.guard import Guard
from precision_plugin.integrations.assembly import Assembly
from precision_plugin.integrations.deepspeed import engine, sections
from precision_plugin.parallel import is_a


class ProtectedEngine:
    """Mixed into the class of one `Accelerator`."""

    def _take_over(self: Any, keywords: Mapping[str, Any]) -> None:
        ds_config = self.state.deepspeed_plugin.deepspeed_config
        for name in ("fp16", "bf16"):  # Accelerate writes this where the user wrote nothing
            if ds_config.get(name, {}).get("enabled") is False:
                del ds_config[name]["enabled"]
        self._settings = sections.settle(ds_config, keywords)
        self.guard: Guard = Assembly(self._settings, self.device).guard  # until there is an engine

    def prepare(self: Any, *args: Any, **kwargs: Any) -> Any:
        results = super().prepare(*args, **kwargs)  # type: ignore[misc]
        for each in results if len(args) > 1 else [results]:
            trains = is_a(each, "DeepSpeedEngine") and not is_a(
                each.optimizer, "DeepSpeedZeRoOffload"
            )
            if trains and each.optimizer is not None and "guard" not in vars(each):
                engine.attach(each, self._settings, self.guard)
        return results
