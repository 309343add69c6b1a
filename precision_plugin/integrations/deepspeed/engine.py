"""Route an engine's forward, backward and step through the user-owned loop."""

import functools
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from typing import Any

import torch
from torch import Tensor

from precision_plugin import nested
from precision_plugin.config import KEY
from precision_plugin.errors import SettingsError
from precision_plugin.guard import Guard
from precision_plugin.integrations import entry
from precision_plugin.integrations.deepspeed.state import EngineState
from precision_plugin.integrations.deepspeed.zero import layout_of, replaced
from precision_plugin.integrations.function_call import FunctionCall
from precision_plugin.integrations.patching import shadow
from precision_plugin.settings import Settings
from precision_plugin.stepping.compiled import CALL_SLOT
from precision_plugin.stepping.supervisor import Supervisor


def attach(engine: Any, settings: Settings, guard: Guard | None = None) -> Guard:
    """`guard` is a handle that the user was given before there was an engine."""
    if "guard" in vars(engine):
        raise SettingsError("This engine is already protected. Its guard is engine.guard.")
    layout = layout_of(engine)
    state = functools.partial(EngineState, layout, engine.backward)
    run = Supervisor(engine.module, settings, make_state=state)
    run.tree.outer = [engine]
    if guard is None:
        guard = Guard._over(run)
    else:
        guard._hand_to(run)
    _Adapter(engine, guard)
    _checkpoint_under_autocast()
    engine.guard = guard
    return guard


class _Adapter:
    def __init__(self, engine: Any, guard: Guard) -> None:
        self._engine, self._guard, self._run = engine, guard, guard._run
        assert isinstance(self._run.state, EngineState)
        self._state, self._layout = self._run.state, self._run.state.layout
        enter = functools.partial(FunctionCall(self._run, engine, self._forward).watched, guard)
        self._layout.set_scale(self._run.scale.value)

        self._run.regions.close()
        entry.attach(engine.module, guard, widen=False)
        vars(engine).update({CALL_SLOT: enter, "_sharding": self._layout})
        self._run.survey()
        patches = ExitStack()
        patches.callback(entry.detach, engine.module)
        patches.callback(lambda: [vars(engine).pop(k) for k in (CALL_SLOT, "_sharding")])
        shadow(patches, engine, "backward", self._backward)
        shadow(patches, engine, "_take_model_step", self._step)
        shadow(patches, engine, "save_checkpoint", self._save)
        shadow(patches, engine, "load_checkpoint", self._load)
        self._run.on_close.append(patches.close)

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        """Return views, whose gradients can be asked for without waking the engine's hooks."""
        output = self._engine._call_impl(*args, **kwargs)
        return nested.map_tensors(lambda t: t.view_as(t) if t.requires_grad else t, output)

    def _backward(
        self, _: Any, loss: Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True
    ) -> Tensor:
        engine = self._engine
        loss = loss / engine.gradient_accumulation_steps() if scale_wrt_gas else loss
        self._guard.backward(loss, retain_graph=retain_graph)
        if engine.monitor.enabled:
            engine.losses = loss.detach().float() + (0 if engine.losses is None else engine.losses)
        return loss

    def _step(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """The engine calls this at the end of each accumulation."""
        run, optimizer = self._run, self._engine.optimizer

        def apply() -> None:
            in_view.close()
            optimizer.overflow = False
            self._layout.unscale_in_step(run.scale.value)
            original(*args, **kwargs)

        with ExitStack() as in_view:
            in_view.enter_context(
                nullcontext() if run.recourse.calm else self._state.gradients_in_view()
            )
            result = self._guard._loop.step(apply)
        if not result.applied:  # let the engine count a skipped step, and hold its scheduler back
            optimizer.overflow = True
            with (
                replaced(optimizer, step=lambda: None),
                replaced(self._engine, clip_fp32_gradients=lambda: None),  # there are none
            ):
                original(*args, **kwargs)
        self._layout.set_scale(run.scale.value)

    def _save(
        self,
        original: Any,
        save_dir: Any,
        tag: Any = None,
        client_state: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        self._run.recourse.vet(None)
        client_state = {**(client_state or {}), KEY: self._guard.state_dict()}
        return original(save_dir, tag, client_state, *args, **kwargs)

    def _load(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        run = self._run
        path, client_state = original(*args, **kwargs)
        if path is not None:
            run.scale, run.step = run.scale.at(self._layout.get_scale()), self._engine.global_steps
            if (saved := client_state.pop(KEY, None)) is not None:
                self._guard.load_state_dict(saved)
            self._layout.set_scale(run.scale.value)
            run.state.survey()
            run.recourse.snapshots.clear()
        return path, client_state


@functools.cache
def _checkpoint_under_autocast() -> None:
    """DeepSpeed's own activation checkpointing would recompute a promoted module in half."""
    from deepspeed.runtime.activation_checkpointing.checkpointing import CheckpointFunction

    def apply(original: Any, function: Any, *args: Any) -> Any:
        kind = next((tensor.device.type for tensor in nested.tensors(args)), "cpu")
        dtype, enabled = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        return original(torch.autocast(kind, dtype, enabled, cache_enabled=False)(function), *args)

    shadow(ExitStack(), CheckpointFunction, "apply", apply)
