"""Take each outermost call of models that have no optimizer.

The unit is one module call: a token of `generate`, or a timestep of a pipeline. So the loop around
it, with its sampler, streamer and scheduler, never runs twice.

    the call                                   other threads       waits for the device
    with checks off                            go on               none
    of a kind that is known to write nothing   go on               one
    that writes, is studied, or has failed     wait (`Checker`)    one, or many
"""

import os
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import nn

from precision_plugin.auditing.call_stack import is_compiled, is_compiled_function
from precision_plugin.base.model import Models, ModelTree, unwrap
from precision_plugin.base.patches import Patches
from precision_plugin.base.ranks import ALONE, process_rank
from precision_plugin.base.torch_internals import CALL_SLOT, Interceptor, intercept_late_wrappers
from precision_plugin.calls import claims
from precision_plugin.diagnosis.sites import in_backward
from precision_plugin.errors import SettingsError
from precision_plugin.healing.failsafe import Failsafe
from precision_plugin.numerics.recording import values_are_out_of_reach
from precision_plugin.numerics.regions import promoted_in
from precision_plugin.replay.call_inputs import CallInputs
from precision_plugin.replay.origin import Origin
from precision_plugin.replay.replaying import is_replaying
from precision_plugin.reporting import serving_messages
from precision_plugin.reporting.incidents import Action, IncidentLog, logger
from precision_plugin.serving.backward_warning import BackwardWarning
from precision_plugin.serving.call import ServedCall
from precision_plugin.serving.checker import Checker
from precision_plugin.serving.entries import Entries, Fallback
from precision_plugin.serving.lock import SharedLock
from precision_plugin.serving.served_precision import Mode, ServedPrecision
from precision_plugin.serving.weights import non_finite_weights
from precision_plugin.settings import Settings


class Server:
    """The models hold it, so it lasts as long as they do, or until it is closed."""

    def __init__(self, models: Models, settings: Settings, *, unasked: bool = False) -> None:
        """An `unasked` one protects a model that was found beside a run, and not handed to us."""
        self._tree = tree = ModelTree(models)
        self._checks, self._unasked = settings.heal or settings.audit, unasked
        _refuse_what_cannot_be_served(tree, self._checks)
        claims.take_over(tree.names, to_training=False)
        self.precision = ServedPrecision(tree, settings)
        self.log = IncidentLog()
        self.calls = 0
        failsafe = Failsafe(self.log, ALONE, lambda: self.calls - 1)
        self._checker = Checker(self.precision, settings, self._record, failsafe)
        self._entries, self._fallbacks = Entries(self._handle), dict[nn.Module, Fallback]()
        self._backward_warning = BackwardWarning()
        self._lock, self._turn = SharedLock(), threading.Lock()
        self._patches = Patches()
        self._patches.share(intercept_late_wrappers)
        claims.add(self)
        self._attach()
        self._update_fallbacks()
        if settings.log_dir is not None:
            self.log.open(settings, None, self.precision.selection.report(), process_rank() or 0)
        if names := non_finite_weights(tree):
            logger.warning("%s", serving_messages.non_finite_weights(names), extra={"own": True})

    @property
    def promoted(self) -> list[str]:
        """This waits for a search in another thread, whose trials are no promotions."""
        with nullcontext() if self._entries.nesting.inside else self._lock:
            return promoted_in(self.precision.regions.plan)

    def save_plan(self, path: str | os.PathLike[str]) -> Path:
        with self._alone():
            return self.precision.save_plan(path)

    def close(self) -> None:
        with self._lock.alone():
            if not self.precision.closed:
                self.precision.close()
                self._entries.keep_only(())
                self._backward_warning.close()
                self._patches.close()
                self.log.close(self.calls, promoted_in(self.precision.regions.plan))

    def holds(self, module: nn.Module) -> bool:
        return module in self._entries

    def give_way(self, modules: Collection[nn.Module], to_training: bool) -> None:
        """A frozen model that the user protected stays ours: it may be called outside a step."""
        if self.precision.closed:
            return
        kept = {}
        for name, root in self._tree.roots.items():
            taken = [module for module in root.modules() if module in modules]
            trains = any(p.requires_grad for each in taken for p in each.parameters(recurse=False))
            if not taken or (to_training and not (trains or self._unasked)):
                kept[name] = root
        if not kept:
            self.close()
        elif len(kept) < len(self._tree.roots):
            self._backward_warning.close()
            self._tree.roots = kept
            with self._alone():
                pass  # it finds that the parts have changed

    def _handle(
        self, module: nn.Module, call: Callable[..., Any], args: Any, kwargs: dict[str, Any]
    ) -> Any:
        precision, nesting = self.precision, self._entries.nesting
        arguments = (*args, *kwargs.values())
        nesting.inside = True
        try:
            if (mode := precision.mode_of(module, arguments)) is None:
                return call(*args, **kwargs)

            def forward() -> Any:
                with precision.context(module, mode, arguments):
                    return call(*args, **kwargs)

            if in_backward():  # a checkpoint recomputes
                return forward()
            self.calls += 1
            if torch.is_grad_enabled():
                self._backward_warning.watch(module)
            if not self._checks or is_replaying() or values_are_out_of_reach(mode.device.type):
                with self._beside_others(module, mode):
                    return forward()
            values = {f"argument {index}": value for index, value in enumerate(args)} | kwargs
            inputs = CallInputs(values)
            kind = self._checker.kind_of(module, mode.dtype, values, inputs)
            served = ServedCall(module, forward, inputs, kind, kind.masks)
            self._check(served, mode, call)
            return served.output
        finally:
            nesting.inside = False

    def _check(self, call: ServedCall, mode: Mode, function: Callable[..., Any]) -> None:
        kind, checker = call.kind, self._checker
        kind.calls += 1
        if kind.is_due(call.inputs.size):
            with self._alone(mode):
                checker.study(call, self._is_compiled(call.module, function))
            return
        if kind.edits_inputs:
            call.inputs.keep_tensors(to_compare=False)
        if kind.writes_state:
            with self._alone(mode):
                checker.run_with_save_point(call)
            return
        with self._beside_others(call.module, mode):
            plan = self.precision.regions.plan
            outcome = call.first_run(call.run)
        if not outcome.ok:
            with self._alone(mode):
                checker.repair(call, outcome, is_stale=self.precision.regions.plan != plan)

    @contextmanager
    def _beside_others(self, module: nn.Module, mode: Mode) -> Iterator[None]:
        """Calls with a promoted module take turns, since it holds its fp32 weights meanwhile."""
        with self._lock:
            if self.precision.is_ready_for(mode):
                with self._turn if module in self.precision.regions.wrapped else nullcontext():
                    yield
                return
        with self._alone(mode):
            yield

    @contextmanager
    def _alone(self, mode: Mode | None = None) -> Iterator[None]:
        """Also catch up with what the user has done to the models."""
        precision = self.precision
        with self._lock.alone():
            if not precision.closed:
                if precision.has_new_parts:
                    precision.rescan()
                    self._attach()
                    self._checker.forget()
                if mode is not None and not precision.is_ready_for(mode):
                    precision.switch_to(mode)
            try:
                yield
            finally:
                self._update_fallbacks()

    def _attach(self) -> None:
        """The wrappers are taken off meanwhile, since they belong in front of the entries."""
        regions, tree = self.precision.regions, self._tree
        regions.close()
        self._entries.keep_only(tree.names)
        tops = map(unwrap, tree.roots.values())
        self._fallbacks = {top: self._fallbacks.get(top) or Fallback() for top in tops}
        for top, fallback in self._fallbacks.items():
            fallback.unchecked = type(top).__name__ if self._checks else None
            near = set() if self._unasked else {top, *map(unwrap, top.children())}
            for module in filter(tree.names.__contains__, top.modules()):
                self._entries.attach(module, fallback, with_forward=module in near)
        regions.apply(regions.plan)

    def _update_fallbacks(self) -> None:
        for top, fallback in self._fallbacks.items():
            fallback.device_type = self._tree.device.type
            fallback.dtype = self.precision.fixed_dtype(top)
            fallback.has_promotions = self.precision.has_promotions(top)

    def _is_compiled(self, module: nn.Module, function: Callable[..., Any]) -> bool:
        """`function` is the `_call_impl` of a compiled wrapper, if the call came through one."""
        owner = getattr(function, "__self__", None)
        modules = list((owner if isinstance(owner, nn.Module) else module).modules())
        hidden = (each for module in modules for each in self._entries.hidden_by(module))
        return is_compiled(modules) or any(map(is_compiled_function, hidden))

    def _record(self, action: Action, text: str, origin: Origin | None) -> None:
        text = serving_messages.without_exclude(text) if self._unasked else text
        self.log.record(self.calls - 1, action, text, origin)


def _refuse_what_cannot_be_served(tree: ModelTree, checks: bool) -> None:
    if checks and tree.wrappers.shards_weights:
        raise SettingsError(serving_messages.SHARDED)
    if any(isinstance(unwrap(root), torch.jit.ScriptModule) for root in tree.roots.values()):
        raise SettingsError(serving_messages.SCRIPTED)
    slots = (vars(module).get(CALL_SLOT) for module in tree.names)
    if any(isinstance(slot, Interceptor) and slot.is_for_training for slot in slots):
        raise SettingsError(serving_messages.IN_TRAINING)
