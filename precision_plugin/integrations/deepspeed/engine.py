"""Route an engine's forward, backward and step through the user-owned loop.

We scale the loss and check the gradients ourselves in every mode, since in DeepSpeed 0.20:

- `fp16` without ZeRO unscales gradients that were never scaled
- `torch_autocast` in fp16 with ZeRO never backs off, and clips scaled gradients
- one bad batch makes the weights NaN with `check_grad_overflow: false`, and without ZeRO in fp32 or
  under `torch_autocast` in bf16
"""

import functools
import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from precision_plugin.base import nested
from precision_plugin.base.patches import Patches
from precision_plugin.base.torch_internals import call_impl
from precision_plugin.calls.gate import CallGate
from precision_plugin.config import KEY
from precision_plugin.drivers.observer.loop import loop_for
from precision_plugin.drivers.user_loop.function_call import FunctionCall
from precision_plugin.drivers.user_loop.loop import UserLoop
from precision_plugin.drivers.user_loop.window import Position
from precision_plugin.errors import SettingsError
from precision_plugin.guard import guard_for
from precision_plugin.integrations import entry
from precision_plugin.integrations.deepspeed import inference, zero
from precision_plugin.integrations.deepspeed.checkpoints import EngineReader
from precision_plugin.integrations.deepspeed.engine_state import EngineState
from precision_plugin.integrations.deepspeed.observed import ObservedEngine, ObservedEngineState
from precision_plugin.integrations.deepspeed.sections import NEVER
from precision_plugin.integrations.deepspeed.zero import Layout, layout_of, replaced
from precision_plugin.integrations.model_registry import ModelRegistry
from precision_plugin.numerics.loss_scale import FACTOR
from precision_plugin.reporting.incidents import IncidentLog
from precision_plugin.rollback.guard_state import GuardState
from precision_plugin.settings import Settings
from precision_plugin.training.host import Host
from precision_plugin.training.run import Run

_STUCK = 4
"""Overflows in a row that show a static scale to be too high."""

_PROTECTED_BY = "_protected_by"
"""An attribute of a protected engine: "user", or "runner" for `python -m precision_plugin`."""

_made_by_an_adapter = ContextVar("made_by_an_adapter", default=False)


@contextmanager
def made_by_an_adapter() -> Iterator[None]:
    """Mark a block in which a framework makes an engine, which our adapter will then protect."""
    token = _made_by_an_adapter.set(True)
    try:
        yield
    finally:
        _made_by_an_adapter.reset(token)


def is_left_to_an_adapter() -> bool:
    return _made_by_an_adapter.get()


def is_protected(engine: Any) -> bool:
    return _PROTECTED_BY in vars(engine)


def is_protected_by_runner(engine: Any) -> bool:
    return bool(vars(engine).get(_PROTECTED_BY) == "runner")


def mark_protected_by_runner(engine: Any) -> None:
    setattr(engine, _PROTECTED_BY, "runner")


def attach(
    engine: Any,
    settings: Settings,
    waiting: ModelRegistry | None = None,
    log: IncidentLog | None = None,
) -> UserLoop:
    """Protect an engine, and give it a `guard`: that of a `waiting` registry, or a new one."""
    if is_protected(engine):
        raise SettingsError("This engine is already protected. Its guard is engine.guard.")
    patches = waiting.patches if waiting else Patches()
    new_run = functools.partial(Run, engine.module, log=log, patches=patches)
    if layout := layout_of(engine) if zero.trains(engine) else None:
        state = ObservedEngineState if settings.observe else EngineState
        run = new_run(settings, make_state=functools.partial(state, layout, engine.backward))
    else:
        run = new_run(
            inference.settings_for(engine, settings),
            make_state=functools.partial(inference.NothingTrained, engine),
            more_to_come=waiting is not None,  # `exclude` may be meant for a model that will train
        )
    loop = waiting.loop if waiting else loop_for(run)
    loop.switch_to(run)
    with patches.undone_on_error():
        if layout is not None:
            _route_calls(engine, loop, layout)
            (ObservedEngine if settings.observe else _EngineAdapter)(engine, loop, layout)
        else:
            of_engine = waiting.model_patches if waiting else patches
            of_engine.set(engine, _PROTECTED_BY, "user")
            inference.route_calls(engine, loop, of_engine)
    engine.guard = waiting.guard if waiting else guard_for(loop)
    return loop


def _route_calls(engine: Any, loop: UserLoop, layout: Layout) -> None:
    run, patches = loop.run, loop.run.patches

    def forward(*args: Any, **kwargs: Any) -> Any:
        """Return views, whose gradients can be asked for without waking the engine's hooks."""
        output = call_impl(engine)(*args, **kwargs)
        return nested.map_tensors(lambda t: t.view_as(t) if t.requires_grad else t, output)

    def step(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        run.tell_listeners()

    patches.set(engine, _PROTECTED_BY, "user")
    entry.attach(patches, engine.module, loop, widen=False)
    schedulers = list(filter(None, [engine.lr_scheduler]))
    run.bind(Host(wrappers=[engine], sharding={engine: layout}, schedulers=schedulers))
    run.rescan_model()
    gate = CallGate(FunctionCall(loop, engine, forward), patches)
    patches.on_close(gate.close)
    gate.route(engine)
    patches.wrap(engine, "step", step)
    patches.share(_checkpoint_under_autocast)
    zero.let_timers_restart(engine, patches)


class _EngineAdapter:
    """Stands in for the backward, the step and the checkpoints of one engine."""

    def __init__(self, engine: Any, loop: UserLoop, layout: Layout) -> None:
        self._engine, self._loop, self._layout = engine, loop, layout
        self._run = run = loop.run
        patches = run.patches
        layout.take_over_scaling(patches)
        self._follow_scaler()
        run.bind(replace(run.host, reader=EngineReader(layout, engine.load_checkpoint)))
        patches.wrap(engine, "backward", self._backward)
        patches.wrap(engine, "_take_model_step", self._step)
        patches.wrap(engine, "save_checkpoint", self._save)
        patches.wrap(engine, "load_checkpoint", self._load)

    def _follow_scaler(self) -> None:
        """Have the scale move as DeepSpeed's would, hysteresis and all."""
        counters, layout = self._run.counters, self._layout
        layout.set_scale(counters.scale.value)
        if layout.scale_is_dynamic and (window := counters.scale.growth_interval) is not None:
            layout.configure_scaler(self._run.patches, window, counters.scale.lowest)
            counters.follow_scaler(self._next_dynamic_scale)
        elif counters.scale.growth_interval == NEVER:
            counters.follow_scaler(self._next_static_scale)

    def _next_dynamic_scale(self, overflowed: bool) -> float:
        if overflowed:
            self._layout.set_scale(self._run.counters.scale.value)
            self._layout.tell_scaler_of_overflow()
        return self._layout.get_scale()

    def _next_static_scale(self, overflowed: bool) -> float:
        """It stays where the user set it, unless stock would go on losing every step."""
        counters = self._run.counters
        is_stuck = overflowed and counters.dropped_in_a_row + 1 >= _STUCK
        return counters.scale.value / FACTOR if is_stuck else counters.scale.value

    def _backward(
        self, _: Any, loss: Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True
    ) -> Tensor:
        engine = self._engine
        loss = loss / engine.gradient_accumulation_steps() if scale_wrt_gas else loss
        position = Position.LAST if engine.is_gradient_accumulation_boundary() else Position.EARLY
        self._loop.backward(loss, position=position, retain_graph=retain_graph)
        if engine.monitor.enabled:
            engine.losses = loss.detach().float() + (0 if engine.losses is None else engine.losses)
        return loss

    def _step(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """The engine calls this at the end of each accumulation."""
        counters, optimizer = self._run.counters, self._engine.optimizer

        def apply() -> None:
            optimizer.overflow = False
            self._layout.unscale_in_step(counters.scale.value)
            if self._layout.scale_is_dynamic:  # a rollback or a resume may have moved ours
                self._layout.set_good_steps(counters.scale.good_steps)
            with self._layout.scaler_on():
                original(*args, **kwargs)

        if not self._loop.step(apply).applied:
            self._run.state.discard_gradients()
            # Let the engine count a skipped step, and hold its scheduler back.
            optimizer.overflow = True
            with (
                replaced(optimizer, step=lambda: None),
                replaced(self._engine, clip_fp32_gradients=lambda: None),  # there are none
            ):
                original(*args, **kwargs)
        self._layout.set_scale(counters.scale.value)

    def _save(
        self,
        original: Any,
        save_dir: Any,
        tag: Any = None,
        client_state: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        run, keeper = self._run, self._run.rollback.keeper
        run.before_save()
        client_state = {**(client_state or {}), KEY: run.guard_state().to_dict()}
        name = f"global_step{self._engine.global_steps}" if tag is None else str(tag)
        keeper.make_way(folder := os.path.join(save_dir or "", name))
        result = original(save_dir, tag, client_state, *args, **kwargs)
        if not run.rollback.is_suspended():
            keeper.note_saved(folder)
        return result

    def _load(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        run = self._run
        asked = inspect.signature(original).bind(*args, **kwargs).arguments
        path, client_state = original(*args, **kwargs)
        if path is not None:
            run.after_load(self._engine.global_steps)
            good_steps = self._layout.count_good_steps() if self._layout.scale_is_dynamic else 0
            run.counters.set_scale(self._layout.get_scale(), good_steps)
            if (saved := client_state.pop(KEY, None)) is not None:
                run.load_guard_state(GuardState.from_dict(saved))
                self._loop.reset()
            self._layout.set_scale(run.counters.scale.value)
            is_whole = asked.get("load_optimizer_states", True) and not asked.get(
                "load_module_only"
            )
            run.after_resume(os.path.dirname(path), is_whole)
        return path, client_state


def _checkpoint_under_autocast(patches: Patches) -> None:
    """DeepSpeed's own activation checkpointing would recompute a promoted module in half."""
    from deepspeed.runtime.activation_checkpointing.checkpointing import CheckpointFunction

    def apply(original: Any, function: Any, *args: Any) -> Any:
        kind = next((tensor.device.type for tensor in nested.tensors(args)), "cpu")
        dtype, enabled = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        return original(torch.autocast(kind, dtype, enabled, cache_enabled=False)(function), *args)

    patches.wrap(CheckpointFunction, "apply", apply)
