"""Run one forward under one plan after another, each time alike and leaving no trace."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch

from precision_plugin import parallel
from precision_plugin.diagnosis import error_kinds
from precision_plugin.diagnosis.boundaries import Recorder, Recording
from precision_plugin.diagnosis.choices import Choices, SameChoices, dropout_off
from precision_plugin.diagnosis.origin import Origin
from precision_plugin.diagnosis.products import QuickProducts
from precision_plugin.diagnosis.replay import scaled, synchronized_errors
from precision_plugin.diagnosis.sites import site_of_error
from precision_plugin.diagnosis.trace import Trace
from precision_plugin.diagnosis.untouched import untouched
from precision_plugin.errors import PrecisionError
from precision_plugin.isolation.inputs import InplaceEditTracker, Inputs
from precision_plugin.isolation.undo import Undo
from precision_plugin.model import ROOT, ModelTree, lineage
from precision_plugin.numerics.masters import HALF
from precision_plugin.numerics.regions import Plan, Regions, Scope
from precision_plugin.numerics.tf32 import tf32_off
from precision_plugin.ranks import ALONE, Ranks

_WIDENED_AT_ONCE = 2**25
"""How many half weights the reference may hold fp32 copies of, unless one module has more."""


@dataclass
class Take:
    """One run. If it raised, the recording goes as far as it got."""

    recording: Recording
    outside_autocast: set[str]
    error: Exception | None = None
    refused_by: str | None = None
    """The module that raised on this rank, if it may have been over a dtype."""

    @property
    def is_sound(self) -> bool:
        """Whether it ran to its end, with a finite result."""
        results = (sample for each, sample in self.recording.items() if each.taker == each.giver)
        return self.error is None and all(sample.is_sound for sample in results)


@dataclass
class Rehearsal:
    regions: Regions
    forward: Callable[[], Any]
    """Runs under the autocast of `regions`, and returns a loss or a module's output."""
    values: Mapping[str, Any]
    """Its inputs."""
    rewind: Undo
    """Restores generators, buffers and metrics."""
    ranks: Ranks = ALONE
    """Those that rehearse together."""
    partners: Ranks = ALONE
    """Those that must join in if the forward turns out to communicate."""
    _choices: Choices = field(default_factory=dict)

    def take(self, plan: Plan, scale: float | None = None) -> Take:
        """With no `scale` there is no backward, so no activation is kept."""
        return self._take(plan, scale, nullcontext())

    def reference(self, scale: float | None = None) -> Take:
        """Run in fp32, but for the modules that are known not to."""
        half_only = {name: s for name, s in self.regions.plan.items() if s is Scope.HALF}
        with tf32_off():
            return self.take(_all_in_fp32(self.regions.tree) | half_only, scale)

    def overflows(self, plan: Plan) -> list[Origin]:
        """Return the ops that overflow on this rank, whether or not anything comes of it."""
        trace = Trace(self.regions.tree)
        self._take(plan, None, trace.watching(()))
        return trace.overflows

    def _take(self, plan: Plan, scale: float | None, watch: AbstractContextManager[Any]) -> Take:
        tree, recorder = self.regions.tree, Recorder(self.regions.tree)
        take = Take(recorder.recording, recorder.outside_autocast)
        collectives = parallel.collectives_so_far() if self.partners.size > 1 else None
        try:
            with synchronized_errors(tree, self.ranks, _is_result):
                with self._staged(plan, recorder), torch.set_grad_enabled(scale is not None), watch:
                    result = self.forward()
                    recorder.finish(result)
                    if scale is not None:
                        scaled(result, scale).backward()
                self.ranks.sync()
        except Exception as error:
            if not _is_result(error):
                raise
            if error_kinds.may_be_precision(error) and not self.ranks.raised_elsewhere(error):
                take.refused_by = site_of_error(tree, error.__traceback__).module
            take.error = error.with_traceback(None)  # its frames hold activations
        finally:
            if collectives is not None and collectives != parallel.collectives_so_far():
                self.ranks = self.partners
        return take

    @contextmanager
    def _staged(self, plan: Plan, recorder: Recorder) -> Iterator[None]:
        tree = self.regions.tree
        with ExitStack() as stack:
            stack.callback(self.rewind)
            stack.callback(tree.wrappers.reshard)
            if plan != self.regions.plan:
                stack.enter_context(self.regions.trying(plan))
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(
                untouched(tree, Inputs(self.values, InplaceEditTracker(edits_inputs=False)))
            )
            stack.enter_context(recorder.following())
            stack.enter_context(dropout_off(tree.names))
            if tree.device.type == "cpu":
                stack.enter_context(QuickProducts())
            stack.enter_context(SameChoices(self._choices, lambda: recorder.frame))
            yield


def _is_result(error: Exception) -> bool:
    return not (error_kinds.is_fatal(error) or isinstance(error, PrecisionError))


def _all_in_fp32(tree: ModelTree) -> dict[str, Scope]:
    """A subtree in fp32 has all its half weights copied at once, so large ones are split."""
    half = dict.fromkeys([ROOT, *tree.modules], 0)
    for name, weight in tree.parameters.items():
        if weight.dtype in HALF or parallel.is_sharded(weight):
            for owner in lineage(name)[1:]:
                half[owner] += weight.numel()
    large = {name for name, count in half.items() if count > _WIDENED_AT_ONCE}
    return {
        name: Scope.OWN if name in large else Scope.TREE
        for name in half
        if large.issuperset(lineage(name)[1:])
    }
