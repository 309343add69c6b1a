"""An engine that has no optimizer, as the frameworks make for validation, test and prediction.

Under Lightning a call that is not finite has its whole step run again. Under Accelerate the guard
has the first such engine, until one that trains is prepared. Under ZeRO 3 the ranks replay
together.
"""

from dataclasses import replace
from typing import Any

from typing_extensions import override

from precision_plugin.base.model import ModelTree
from precision_plugin.base.patches import Patches
from precision_plugin.base.ranks import Ranks
from precision_plugin.base.torch_internals import call_impl
from precision_plugin.calls.gate import CallGate
from precision_plugin.config import KEY
from precision_plugin.drivers.user_loop.function_call import FunctionCall
from precision_plugin.drivers.user_loop.loop import UserLoop
from precision_plugin.integrations import entry
from precision_plugin.integrations.deepspeed import sections
from precision_plugin.integrations.deepspeed.zero import Gathering, let_timers_restart
from precision_plugin.rollback.guard_state import GuardState
from precision_plugin.rollback.training_state import TrainingState
from precision_plugin.settings import Settings
from precision_plugin.training.host import Host


def settings_for(engine: Any, settings: Settings) -> Settings:
    """A framework may have given this engine another config than the one that was settled."""
    return replace(settings, dtype=sections.enabled_in(engine.config)[1])


class NothingTrained(TrainingState):
    """Leaves the weights out of a snapshot, which a call with gradients on would lead to."""

    def __init__(self, engine: Any, tree: ModelTree, ranks: Ranks) -> None:
        super().__init__(tree, ranks)
        self.needs_autocast = engine.torch_autocast_enabled()

    @override
    def rescan(self) -> None:
        pass


def route_calls(engine: Any, loop: UserLoop, patches: Patches) -> None:
    """Have each call checked and healed, until `patches` closes."""
    run = loop.run

    def load(original: Any, *args: Any, **kwargs: Any) -> Any:
        path, client_state = original(*args, **kwargs)
        if path is not None and (saved := client_state.pop(KEY, None)) is not None:
            run.load_guard_state(GuardState.from_dict(saved))
        return path, client_state

    entry.attach(patches, engine.module, loop, widen=False)
    run.bind(Host(wrappers=[engine], sharding={engine: Gathering(engine)}))
    run.rescan_model()
    gate = CallGate(FunctionCall(loop, engine, call_impl(engine)), patches)
    patches.on_close(gate.close)
    gate.route(engine)
    patches.wrap(engine, "load_checkpoint", load)
    let_timers_restart(engine, patches)
