"""One shadowed replay under a trial plan."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from precision_plugin.auditing.half_buffers import trying_wide_buffers
from precision_plugin.auditing.measurement import Cast, Measurement
from precision_plugin.auditing.quick_products import run_quickly
from precision_plugin.auditing.shadow_pass import ShadowPass
from precision_plugin.base.error_kinds import is_out_of_memory
from precision_plugin.base.model import ModelTree
from precision_plugin.base.ranks import Ranks
from precision_plugin.diagnosis.sites import site_of_error
from precision_plugin.numerics.regions import Plan, Regions
from precision_plugin.numerics.wrappers import in_mixed_precision

Rerun = Callable[[ShadowPass, float | None], Exception | None]
"""Replays the batch in isolation under the pass, and gives it the result. With a scale, it also
runs the backward. It returns any exception that was raised, with its traceback."""


class ReplayPass(ShadowPass):
    """A pass that nobody trains on, so it may use hooks and quicker kernels."""

    def __init__(
        self,
        tree: ModelTree,
        dtype: torch.dtype,
        budget: int | None = None,
        wide_buffers: Sequence[str] = (),
        excused: Collection[Cast] = (),
    ) -> None:
        super().__init__(tree, dtype, budget)
        self._ops.excused = excused
        self.outside_autocast: set[str] = set()
        """Modules that the user's code calls with autocast off."""
        self._wide_buffers = list(wide_buffers)

    @contextmanager
    def watching(self, scale: float | None = None) -> Iterator[None]:
        # A function, since a forward that copies a module would copy the owner of a method too.
        def note_autocast(module: nn.Module, args: Any) -> None:
            if module in self.tree.names and not in_mixed_precision(self.tree.device.type):
                self.outside_autocast.add(self.tree.names[module])

        with ExitStack() as stack:
            stack.enter_context(trying_wide_buffers(self.tree, self._wide_buffers))
            for module in self.tree.names if scale is None else ():
                if not isinstance(module, torch.jit.ScriptModule):
                    stack.enter_context(module.register_forward_pre_hook(note_autocast))
            stack.enter_context(super().watching(scale))
            yield

    def run_real(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return run_quickly(func, args, kwargs)


@dataclass(frozen=True)
class TrialRun:
    """How one replay went. All but `measurement` is the same on every rank."""

    plan: Plan
    measurement: Measurement
    is_finite: bool
    error: str | None
    refused_by: str | None
    """The module that raised, unless it was for lack of memory."""
    outside_autocast: set[str]


@dataclass
class Trials:
    """Makes replays on all ranks together, and counts them."""

    rerun: Rerun
    regions: Regions
    ranks: Ranks
    budget: int | None
    count: int = 0

    def run(
        self,
        plan: Plan,
        scale: float | None,
        wide_buffers: Sequence[str],
        excused: Collection[Cast] = (),
    ) -> TrialRun:
        tree = self.regions.tree
        shadow = ReplayPass(tree, self.regions.dtype, self.budget, wide_buffers, excused)
        self.count += 1
        try:
            with self.regions.trying(plan):
                error = self.rerun(shadow, scale)
            measurement = shadow.measurement()
        finally:
            shadow.close()
        said, refused_by = measurement.failure, None
        if error is not None and not self.ranks.raised_elsewhere(error):
            said = f"{type(error).__name__}: {error}".partition("\n")[0]
            if not is_out_of_memory(error):
                refused_by = site_of_error(tree, error.__traceback__).module
            error.__traceback__ = None  # its frames hold the activations
        own = measurement.result_is_finite, said, refused_by, shadow.outside_autocast
        finite, errors, refusers, outside = zip(*self.ranks.gather(own), strict=True)
        return TrialRun(
            plan, measurement, all(finite), _first(errors), _first(refusers), set().union(*outside)
        )


def _first(values: Sequence[str | None]) -> str | None:
    return next((each for each in values if each is not None), None)
