"""Take each outermost call of models that have no optimizer.

The unit is one module call: a token of `generate`, or a timestep of a pipeline. So the loop around
it, with its sampler, streamer and scheduler, never runs twice.

    the call                                   other threads   waits for the device
    with checks off                            go on           none
    of a kind that is known to write nothing   go on           one
    that writes, is audited, or has failed     wait            one, or many
"""

import os
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from precision_plugin.base.model import Models, ModelTree, unwrap
from precision_plugin.base.patches import NO_CONTEXT, Patches
from precision_plugin.base.ranks import ALONE, process_rank
from precision_plugin.base.torch_internals import in_backward, values_are_out_of_reach
from precision_plugin.calls import ownership
from precision_plugin.calls.call import Call, named_arguments, signature_of
from precision_plugin.calls.gate import Nesting, Proceed, gates_of
from precision_plugin.errors import SettingsError
from precision_plugin.healing.failsafe import Failsafe
from precision_plugin.numerics.regions import promoted_in
from precision_plugin.replay.inputs import Inputs
from precision_plugin.replay.replaying import is_replaying
from precision_plugin.reporting import serving_messages
from precision_plugin.reporting.incidents import IncidentLog, logger
from precision_plugin.serving.entries import Entry
from precision_plugin.serving.lock import Access, CallLock
from precision_plugin.serving.served_calls import ServedCalls, ServedLog
from precision_plugin.serving.served_precision import Mode, ServedPrecision
from precision_plugin.serving.weights import BackwardWarning, non_finite_weights
from precision_plugin.settings import Settings


class Server:
    """The models hold it, so it lasts as long as they do, or until it is closed."""

    def __init__(self, models: Models, settings: Settings, *, unasked: bool = False) -> None:
        """An `unasked` one protects a model that was found beside a run, and not handed to us."""
        self._tree = tree = ModelTree(models)
        self._checks, self._unasked = settings.heal or settings.audit, unasked
        _refuse_what_cannot_be_served(tree, self._checks)
        ownership.take_over(tree.names, to_training=False)
        self.precision = ServedPrecision(tree, settings)
        self.log = IncidentLog()
        self.log.is_observing = settings.observe
        self._said = said = ServedLog(self.log, self.precision, names_rules=not unasked)
        failsafe = Failsafe(self.log, ALONE, lambda: said.calls - 1)
        self._calls = ServedCalls(self.precision, settings, said, failsafe)
        self._entries: dict[nn.Module, Entry] = {}
        """One for each model."""
        self._nesting, self._lock = Nesting(), CallLock(tree.subtree)
        self._turns_of_workers: dict[nn.Module, threading.Lock] = {}
        self._backward_warning, self._patches = BackwardWarning(), Patches()
        ownership.add(self)
        self._attach()
        self._update_fallbacks()
        if settings.log_dir is not None or (settings.observe and not unasked):
            self.log.open(settings, None, self.precision.selection.report(), process_rank() or 0)
        if names := non_finite_weights(tree):
            logger.warning("%s", serving_messages.non_finite_weights(names), extra={"own": True})

    @property
    def promoted(self) -> list[str]:
        """This waits for a search in another thread, whose trials are no promotions."""
        with NO_CONTEXT if self._nesting.inside else self._locked(Access.SHARED):
            return promoted_in(self.precision.regions.plan)

    def save_plan(self, path: str | os.PathLike[str]) -> Path:
        with self._locked(Access.ALONE):
            return self.precision.save_plan(path)

    def close(self) -> None:
        with self._locked(Access.ALONE):
            if not self.precision.closed:
                self.precision.close()
                while self._entries:
                    self._entries.popitem()[1].gate.close()
                self._backward_warning.close()
                self._patches.close()
                self.precision.close_log(self.log, self._said.calls)

    def holds(self, module: nn.Module) -> bool:
        return any(module in entry.gate.modules for entry in self._entries.values())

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
            with self._locked(Access.ALONE):
                pass  # it finds that the parts have changed

    def _serve(self, module: nn.Module, proceed: Proceed, args: Any, kwargs: dict[str, Any]) -> Any:
        precision, arguments = self.precision, (*args, *kwargs.values())
        self._nesting.inside = True
        try:
            if (mode := precision.mode_of(module, arguments)) is None:
                return proceed(*args, **kwargs)

            def forward() -> Any:
                with precision.context(module, mode, arguments):
                    return proceed(*args, **kwargs)

            if in_backward():  # a checkpoint recomputes
                return forward()
            self._said.calls += 1
            if torch.is_grad_enabled():
                self._backward_warning.watch(module)
            if not self._checks or is_replaying() or values_are_out_of_reach(mode.device.type):
                with self._locked(Access.SHARED, module, mode) as is_held:
                    return forward() if is_held else self._run_for_its_caller(module, forward)
            inputs = Inputs(named_arguments(args, kwargs))
            kind = self._calls.checker.kind_of(module, (mode.dtype, signature_of(inputs)))
            return self._check(Call(module, forward, inputs, kind), mode, proceed)
        finally:
            self._nesting.inside = False
            if self.log.listeners.waiting and not (is_replaying() or in_backward()):
                self.log.listeners.tell()

    def _check(self, call: Call, mode: Mode, proceed: Proceed) -> Any:
        kind, schedule, calls = call.kind, call.kind.schedule, self._calls
        kind.calls += 1
        size = sum(tensor.numel() for _, tensor in call.inputs.fields)
        is_due = schedule.is_due(kind.calls, self.precision.regions.plan) or schedule.has_grown(
            size
        )
        access = Access.ALONE if is_due or kind.writes_state else Access.SHARED
        with self._locked(access, call.module, mode) as is_held:
            if is_due:
                schedule.note_size(size)
            if not is_held:
                schedule.note_audit(kind.calls, self.precision.regions.plan)  # its caller's will do
                return self._run_for_its_caller(call.module, call.forward)
            if is_due:
                return calls.run_audited(call, _compiled_wrapper_behind(proceed))
            if access is Access.ALONE:
                return calls.run(call)
            plan, checked = self.precision.regions.plan, calls.run_beside_others(call)
        if checked.outcome.ok:
            kind.recurrence.note_success()
            return checked.output
        with self._locked(Access.ALONE, call.module, mode) as is_held:
            if is_held:
                return calls.heal(call, checked, is_stale=self.precision.regions.plan != plan)
        if checked.outcome.error is not None:
            raise checked.outcome.error
        return checked.output

    def _run_for_its_caller(self, module: nn.Module, forward: Callable[[], Any]) -> Any:
        """Make a call that belongs to another thread's. See [Note: worker threads]."""
        if module not in self.precision.regions.wrapped:
            return forward()
        with self._turns_of_workers.setdefault(module, threading.Lock()):
            return forward()

    @contextmanager
    def _locked(
        self, least: Access, module: nn.Module | None = None, mode: Mode | None = None
    ) -> Iterator[bool]:
        """Yield whether the lock is held. Whoever is alone catches up with the user's changes."""
        while True:
            access = self._access_for(least, module, mode)
            if not self._lock.acquire(access, module):
                yield False
                return
            if access is Access.ALONE or access is self._access_for(least, module, mode):
                break
            self._lock.release()  # the plan has changed meanwhile
        try:
            if access is Access.ALONE and not self.precision.closed:
                self._catch_up(mode)
            yield True
        finally:
            if access is Access.ALONE:
                self._update_fallbacks()
            self._lock.release()

    def _access_for(self, least: Access, module: nn.Module | None, mode: Mode | None) -> Access:
        if least is Access.ALONE or (mode is not None and not self.precision.is_ready_for(mode)):
            return Access.ALONE
        return Access.IN_TURN if module in self.precision.regions.wrapped else Access.SHARED

    def _catch_up(self, mode: Mode | None) -> None:
        if self.precision.has_new_parts:
            self.precision.rescan()
            self._attach()
            self._calls.forget()
        if mode is not None and not self.precision.is_ready_for(mode):
            self.precision.switch_to(mode)

    def _attach(self) -> None:
        tree, tops = self._tree, list(map(unwrap, self._tree.roots.values()))
        for top, entry in list(self._entries.items()):
            kept = tree.names if top in tops else ()
            for module in [each for each in entry.gate.modules if each not in kept]:
                entry.gate.release(module)
        self._entries = {
            top: self._entries.get(top) or Entry(self._serve, self._nesting, self._patches)
            for top in tops
        }
        for top, entry in self._entries.items():
            entry.fallback.unchecked = type(top).__name__ if self._checks else None
            near = set() if self._unasked else {top, *map(unwrap, top.children())}
            for module in top.modules():
                if module in tree.names and not self.holds(module):
                    entry.attach(module, with_forward=module in near)

    def _update_fallbacks(self) -> None:
        for top, entry in self._entries.items():
            entry.fallback.device_type = self._tree.device.type
            entry.fallback.dtype = self.precision.fixed_dtype(top)
            entry.fallback.has_promotions = self.precision.has_promotions(top)


def _compiled_wrapper_behind(proceed: Proceed) -> nn.Module | None:
    """`proceed` is a method of such a wrapper, if the call came through one."""
    owner = getattr(proceed, "__self__", None)
    return owner if isinstance(owner, nn.Module) else None


def _refuse_what_cannot_be_served(tree: ModelTree, checks: bool) -> None:
    if checks and (tree.wrappers.shards_weights or tree.wrappers.splits_layers):
        raise SettingsError(serving_messages.SHARDED)
    if any(isinstance(unwrap(root), torch.jit.ScriptModule) for root in tree.roots.values()):
        raise SettingsError(serving_messages.SCRIPTED)
    if any(gate.for_training for module in tree.names for gate in gates_of(module)):
        raise SettingsError(serving_messages.IN_TRAINING)
