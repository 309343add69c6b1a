"""Heal a model call before its output is returned, where the user's own code does the calling."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from precision_plugin import nested, parallel
from precision_plugin.diagnosis import error_kinds
from precision_plugin.diagnosis.replay import (
    MicroBatch,
    Outcome,
    Replay,
    run_checked,
)
from precision_plugin.diagnosis.sites import in_backward, next_node_number
from precision_plugin.isolation import undo
from precision_plugin.isolation.inputs import InplaceEditTracker, Inputs
from precision_plugin.isolation.undo import Undo
from precision_plugin.numerics import gradients
from precision_plugin.numerics.finite import can_overflow, extremes
from precision_plugin.numerics.wrappers import in_mixed_precision
from precision_plugin.ranks import ALONE, Ranks
from precision_plugin.recovery.dropped_step import DroppedStep
from precision_plugin.reporting.incidents import logger
from precision_plugin.runtime.compiled import CALL_SLOT, Interceptor, intercept_late_wrappers
from precision_plugin.runtime.runtime import Runtime
from precision_plugin.runtime.triage import triage


@dataclass(eq=False)
class Call:
    """One outermost call of a module, with what it takes to make it again."""

    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    inputs: Inputs
    restore_rng: Undo
    first_node: int
    """Autograd nodes with this sequence number or a later one were made by the call."""
    ddp: nn.Module | None
    """The wrapper that made the call. Gradients are averaged only if a replay goes through it."""
    drop: DroppedStep | None = None
    """Why the output is not finite, if it could not be healed."""
    healed: bool = False


class _Slot(Interceptor):
    """Hands a module's call to the watcher."""

    __slots__ = ("call", "module")

    def __init__(self, call: Callable[..., Any], module: nn.Module) -> None:
        self.call, self.module = call, module

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.module._call_impl(*args, **kwargs)
        return self.call(self.module, *args, **kwargs)

    def outside(self, wrapper: nn.Module) -> Callable[..., Any]:
        return _Slot(self.call, wrapper)


class CallWatcher:
    """Watches the outermost calls of modules, for the length of `watching()` only."""

    def __init__(
        self, runtime: Runtime, on_call: Callable[[Call, Any], None] | None = None
    ) -> None:
        self.runtime = runtime
        self.active = False
        self.is_paused = False
        self._on_call = on_call
        self._listed: dict[nn.Module, _Slot] = {}
        self._listed_for: object = None
        self._displaced: dict[nn.Module, Any] = {}
        self._edit_trackers: dict[nn.Module, InplaceEditTracker] = defaultdict(InplaceEditTracker)
        self._masking: set[nn.Module] = set()
        """Modules whose output holds -inf on purpose, as masked logits do."""
        self._warned: set[tuple[nn.Module, str]] = set()

    @contextmanager
    def watching(self) -> Iterator[None]:
        outermost = not self.active
        with self.runtime.autocast():
            try:
                if outermost:
                    self.active = True
                    self.runtime.patches.share(intercept_late_wrappers)
                    self._attach(self._targets())
                yield
            finally:
                if outermost:
                    self.active = False
                    self._detach(list(self._displaced))

    @contextmanager
    def paused(self, modules: Iterable[nn.Module] = ()) -> Iterator[None]:
        """Let calls through. `modules` are left as the user built them, and so cost nothing."""
        targets = [module for module in modules if module in self._displaced]
        self._detach(targets)
        was_paused, self.is_paused = self.is_paused, True
        try:
            yield
        finally:
            self.is_paused = was_paused
            self._attach(targets)

    def _targets(self) -> list[nn.Module]:
        """Any module may be the outermost call: `generate` calls the encoder, for one."""
        tree, watch_roots = self.runtime.tree, self.runtime.host.roots_are_replayable
        if self._listed_for != (tree.wrappers, watch_roots):  # a refresh makes new wrappers
            found = dict.fromkeys(m for root in tree.roots.values() for m in tree.subtree(root))
            # Inside DDP's wrapper a call is one rank's own business, and can be replayed alone.
            unwatched = [*tree.wrappers.ddp, *(() if watch_roots else tree.roots.values())]
            watched = (m for m in found if m not in unwatched and not undo.is_metric(m))
            self._listed = {module: _Slot(self.call, module) for module in watched}
            self._listed_for = tree.wrappers, watch_roots
        return list(self._listed)

    def _attach(self, modules: list[nn.Module]) -> None:
        for module in modules:
            self._displaced[module] = vars(module).get(CALL_SLOT)
            vars(module)[CALL_SLOT] = self._listed[module]

    def _detach(self, modules: list[nn.Module]) -> None:
        for module in modules:
            vars(module).pop(CALL_SLOT, None)
            if (before := self._displaced.pop(module)) is not None:
                vars(module)[CALL_SLOT] = before

    def call(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """Call a module, which need not be in the tree, and heal the call if it fails."""
        if self.is_paused:
            return (self._displaced.get(module) or module._call_impl)(*args, **kwargs)
        subtree = self.runtime.tree.subtree(module)
        with self.paused(subtree):
            if in_backward() or not in_mixed_precision(self.runtime.tree.device.type):
                return module(*args, **kwargs)
            values = {f"argument {i}": value for i, value in enumerate(args)} | kwargs
            with self.runtime.on_error():
                self.runtime.auditor.before_call(module, partial(module, *args, **kwargs), values)
            inputs, rng = Inputs(values, self._edit_trackers[module]), self.runtime.capture_rng()
            call = Call(
                module, args, kwargs, inputs, rng, next_node_number(), parallel.ddp_around(module)
            )
            undo_effects = self.runtime.capture_effects(subtree)
            with self.runtime.on_error(undo_effects):
                output = self._checked(call, undo_effects)
            if self._on_call is not None:
                self._on_call(call, output)
            return output

    def _checked(self, call: Call, undo_effects: Undo) -> Any:
        output, outcome, ranks = self._attempt(call)
        call.inputs.note_edits()
        if outcome.ok:
            return output
        after = Inputs({"": (call.args, call.kwargs)}, InplaceEditTracker())
        rng_after, effects_after = self.runtime.capture_rng(), self.runtime.capture_effects()
        heal = partial(self._heal, call, ranks, outcome, undo_effects)
        verdict, healed = heal(call.module in self._masking)
        if (
            isinstance(verdict, DroppedStep)
            and verdict.in_fp32_too
            and call.module not in self._masking
        ):
            # It may be the -inf of a mask. Is the output sound apart from that?
            if outcome.error is None and _measure(ranks, output, masking=True).ok:
                verdict, healed = Outcome(), output
                undo.chain_undo(after.restore_containers, rng_after, effects_after)()
            else:
                verdict, healed = heal(masking=True)
            if isinstance(verdict, Outcome):
                self._masking.add(call.module)
        if isinstance(verdict, Outcome):
            call.healed = healed is not output
            return healed
        undo.chain_undo(after.restore_containers, rng_after, undo_effects)()
        call.drop = verdict
        self._warn(call, outcome)
        if outcome.error is not None:
            raise outcome.error  # there is no output to return
        return output

    def _attempt(self, call: Call) -> tuple[Any, Outcome, Ranks]:
        """Also return who takes part. Only a call that communicates is made by every rank."""
        runtime, output, raised = self.runtime, None, None
        before = parallel.collectives_so_far() if runtime.ranks.size > 1 else None
        try:
            with runtime.autocast():  # the one outside may date from before a promotion
                output = call.module(*call.args, **call.kwargs)
        except Exception as error:
            if not error_kinds.may_be_precision(error):
                raise
            raised = error
        joint = before is not None and (
            parallel.collectives_so_far() != before
            or runtime.tree.wrappers_in(call.module).forward_may_communicate
        )
        ranks = runtime.ranks if joint else ALONE

        def measure() -> Outcome:
            if raised is not None:
                raise raised
            return _measure(ranks, output, call.module in self._masking)

        return output, run_checked(runtime.tree, ranks, measure), ranks

    def _heal(
        self, call: Call, ranks: Ranks, failed: Outcome, undo_effects: Undo, masking: bool
    ) -> tuple[Outcome | DroppedStep, Any]:
        outputs: list[Any] = []

        def forward() -> Tensor:
            outputs.clear()
            with self.runtime.autocast():
                outputs.append(call.module(*call.args, **call.kwargs))
            return _peak(outputs[0], masking)

        batch = MicroBatch(forward, call.inputs, call.restore_rng)
        replay = Replay(self.runtime.tree, ranks, [batch], undo_effects, list)
        good = self.runtime.rollback.snapshots.good
        weights_have_changed = good is not None and good.step < self.runtime.run.step
        verdict = triage(
            self.runtime,
            replay,
            failed,
            backward=False,
            provisional=weights_have_changed and torch.is_grad_enabled(),
            sequel=lambda _: ", and the call was redone",
        )
        return verdict, outputs[0] if outputs else None

    def _warn(self, call: Call, outcome: Outcome) -> None:
        """In training the skip says why. In evaluation there is no step, so say it here, once."""
        assert call.drop is not None
        key = call.module, call.drop.cause
        if (outcome.error is not None or not torch.is_grad_enabled()) and key not in self._warned:
            self._warned.add(key)
            logger.warning(
                "A model call could not be healed: %s", call.drop.cause, extra={"own": True}
            )


def _measure(ranks: Ranks, output: Any, masking: bool) -> Outcome:
    return Outcome(*gradients.read(ranks, [_peak(output, masking)]))


def _peak(output: Any, masking: bool) -> Tensor:
    """Return the largest magnitude in an output, which is finite only if all of it is."""
    floats = list(filter(can_overflow, nested.tensors(output)))
    if not floats:
        return torch.zeros(())
    if len(floats) == 1 and not (floats[0].ndim or masking):
        return floats[0].detach().abs()
    spans = list(map(extremes, floats))
    ends = torch.stack([span.to(spans[0].device) for span in spans])
    return (ends[:, 1].clamp(min=0) if masking else ends.abs()).max()
