"""The precision that each module runs in. None of this needs an optimizer."""

import os
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from precision_plugin.base import torch_internals
from precision_plugin.base.model import ROOT, ModelTree
from precision_plugin.base.patches import NO_CONTEXT
from precision_plugin.base.ranks import Ranks
from precision_plugin.errors import SettingsError
from precision_plugin.numerics.exclusions import excluded_names
from precision_plugin.numerics.masters import has_masters
from precision_plugin.numerics.regions import Plan, Regions, merged, promoted_in
from precision_plugin.plans.matching import OtherModel, match
from precision_plugin.plans.reading import read_plan
from precision_plugin.plans.saved_plan import FILE_NAME, SavedPlan
from precision_plugin.policy import validation
from precision_plugin.policy.dtype_selection import DtypeSelection, half_dtype_of
from precision_plugin.reporting import observed_messages
from precision_plugin.reporting.incidents import IncidentLog, logger
from precision_plugin.settings import Settings


class Precision:
    """The model tree, the dtype chosen for its devices, and the modules that run in fp32."""

    def __init__(
        self,
        tree: ModelTree,
        settings: Settings,
        ranks: Ranks,
        *,
        needs_autocast: bool = True,
        complete: bool = True,
    ) -> None:
        """Until the tree is `complete`, an `exclude` rule or a saved plan need not match it."""
        self.tree, self._settings, self._ranks = tree, settings, ranks
        self._needs_autocast = needs_autocast
        self.depth = 0
        """How many of our autocast contexts are open."""
        self.cache_enabled: bool | None = None
        """Autocast's weight cache, where the framework's own autocast switches it on or off."""
        self.is_observing = settings.observe
        self.withheld: Plan = {}
        """The promotions that an observed run would have, which are in force only in a `trial`."""
        self._is_on_trial = False
        self.closed = False
        self.has_seen_autocast = False
        """Whether the dtype is that of the user's own autocast."""
        self.step_aside: Callable[[], None] | None = None
        """Ends a guard that cannot share its modules with a newer one."""
        self._saved = None if settings.plan is None else read_plan(settings.plan)
        """The `plan` setting's, until the tree is complete and it is in force."""
        self._excluded = self._read_model(complete)
        plan = self._match_saved(complete)
        self.selection = self._select_dtype(None, complete)
        self.regions = self._new_regions()
        if plan:
            self.regions.apply(plan)

    @property
    def dtype(self) -> torch.dtype:
        return self.selection.dtype

    @property
    def plan(self) -> Plan:
        """The promotions that the run has or, if it is only observed, would have."""
        return self.withheld if self.is_observing and not self._is_on_trial else self.regions.plan

    @contextmanager
    def trial(self) -> Iterator[None]:
        """Surround whatever may promote. In an observed run, that ends with the block."""
        if not self.is_observing or self._is_on_trial:
            yield
            return
        self._is_on_trial = True
        if self.withheld:
            self.regions.apply({k: s for k, s in self.withheld.items() if self._has_module(k)})
        try:
            yield
        finally:
            self._is_on_trial, self.withheld = False, self.regions.plan
            if self.withheld:
                self.regions.apply({})

    @property
    def has_moved(self) -> bool:
        """Whether the model is on another device than it was at the last scan."""
        return self._anchor is not None and self._anchor.device != self._anchor_device

    def rescan(self, complete: bool = True) -> None:
        """Read the model again, since it has moved or gained a part. Promotions are kept."""
        self._excluded = self._read_model(complete)
        plan = merged([self.regions.plan, self._match_saved(complete)])
        self.selection = self._select_dtype(self.selection, complete)
        self._renew_regions(plan)

    def follow_autocast(self, dtype: torch.dtype) -> None:
        """Compute as the user's own autocast does. This needs no other rank."""
        self.has_seen_autocast = True
        self._settings = replace(self._settings, preferred=dtype)
        self.selection.follow_autocast(self._settings)
        self._renew_regions(self.regions.plan)

    def save_plan(self, path: str | os.PathLike[str]) -> Path:
        """What `exclude` keeps in fp32 is saved too, since the model needs it just as much."""
        plan = self.regions.spelt_out(self.plan, self._excluded)
        return SavedPlan.of(self.tree, plan).write(path)

    def close_log(self, log: IncidentLog, step: int) -> None:
        """If `exclude` cannot say what an observed run needs, the plan goes beside its record."""
        if self.is_observing and observed_messages.needs_a_plan(self.withheld):
            folder, path = self._settings.log_dir, None
            if folder is not None and self._ranks.rank == 0:
                with suppress(OSError):  # the record has failed too, and said so
                    path = self.save_plan(folder / FILE_NAME)
            log.add_to_summary(observed_messages.plan_advice(path))
        log.close(step, promoted_in(self.plan))

    def check_plan(self) -> None:
        """Refuse now a saved plan that fits nothing here. Call it once no model is to come."""
        self._match_saved(complete=True)

    def holds(self, module: nn.Module) -> bool:
        return not self.closed and module in self.tree.names

    def give_way(self, modules: Collection[nn.Module], to_training: bool) -> None:
        """Most need not: `Regions` puts its wrappers back when it is next used."""
        if self.step_aside is not None and any(map(self.holds, modules)):
            logger.warning("A newer guard has taken this model, so its earlier one is closed.")
            self.step_aside()

    def autocast(self) -> AbstractContextManager[None]:
        """Return the context for a forward."""
        return _Autocast(self, in_double=self._settings.preferred == torch.float64)

    def is_in_autocast(self) -> bool:
        """Whether one of our contexts is open, and entering another would change nothing.

        That is not known once there is a promotion, which may have been made since it was opened.
        """
        return self.depth > 0 and not self.regions.in_force and self.regions.is_entered()

    def outside_autocast(self) -> AbstractContextManager[None]:
        """For a backward, which autocast would put back in half even for a promoted module."""
        kind = self.tree.device.type
        return _switched_off(kind) if torch.is_autocast_enabled(kind) else NO_CONTEXT

    def close(self) -> None:
        if not self.closed:  # or it would remove the wrappers of a later guard
            self.regions.close()
        self.closed = True

    def _has_module(self, name: str) -> bool:
        return name == ROOT or name in self.tree.modules

    def _read_model(self, complete: bool) -> list[str]:
        """Check the model, and return the names of the modules that `exclude` matches."""
        self.tree.refresh()
        validation.check_model(self.tree, self._settings)
        self._anchor = next(iter(self.tree.parameters.values()), None)
        self._anchor_device = None if self._anchor is None else self._anchor.device
        return excluded_names(self._settings.exclude, self.tree, strict=complete)

    def _match_saved(self, complete: bool) -> Plan:
        if self._saved is None:
            return {}
        try:
            plan = match(self._saved, self.tree)
        except OtherModel as difference:
            if not complete:
                return {}
            raise SettingsError(
                f"The plan {self._settings.plan} is for another model: {difference}"
            ) from None
        self._saved = None if complete else self._saved
        return {} if self.is_observing else plan

    def _devices(self) -> list[torch.device]:
        return [each for each in self.tree.devices if each.type != "cpu"] or [self.tree.device]

    def _select_dtype(self, selection: DtypeSelection | None, complete: bool) -> DtypeSelection:
        settings, devices = self._settings, self._devices()
        weights = half_dtype_of(self.tree) if settings.as_found else None
        if selection is None or (selection.devices, selection.weights) != (devices, weights):
            selection = DtypeSelection(settings, devices, self._ranks, weights)
        is_known = complete or not settings.as_found  # or a model with half weights may yet come
        if is_known and not settings.follows_autocast:
            selection.announce()
        return selection

    def _renew_regions(self, plan: Plan) -> None:
        (before := self.regions).close()
        self.regions = self._new_regions()
        self.regions.half_only_classes = before.half_only_classes
        self.regions.apply(plan)

    def _new_regions(self) -> Regions:
        """Masters stand for weights that computed in half, which they do only under autocast."""
        as_found = self._settings.as_found and not any(map(has_masters, self.tree.tops.values()))
        needs_autocast = self._needs_autocast and not as_found
        excluded = [] if self.is_observing else self._excluded
        return Regions(self.tree, self.dtype, excluded, needs_autocast, as_found)


class _Autocast:
    """`Regions.autocast`, with the rest of the state that a forward must find."""

    __slots__ = ("_before", "_entered", "_in_double", "_precision")

    def __init__(self, precision: Precision, in_double: bool) -> None:
        """Under a framework that is set to fp64, the tensors that a forward makes are fp64 too."""
        self._precision, self._in_double = precision, in_double

    def __enter__(self) -> None:
        precision, assumed, default_dtype = self._precision, None, None
        cache_enabled = torch.is_autocast_cache_enabled()
        if precision.depth == 0 and precision.cache_enabled is not None:
            torch.set_autocast_cache_enabled(precision.cache_enabled)
        self._entered = precision.regions.autocast()
        self._entered.__enter__()
        if precision.regions.in_force:
            assumed = torch_internals.swap_backward_autocast("off")
        if self._in_double:
            default_dtype = torch.get_default_dtype()
            torch.set_default_dtype(torch.float64)
        precision.depth += 1
        self._before = cache_enabled, assumed, default_dtype

    def __exit__(self, *error: Any) -> None:
        cache_enabled, assumed, default_dtype = self._before
        self._precision.depth -= 1
        self._entered.__exit__(*error)
        torch.set_autocast_cache_enabled(cache_enabled)
        if assumed is not None:
            torch_internals.swap_backward_autocast(assumed)
        if default_dtype is not None:
            torch.set_default_dtype(default_dtype)


@contextmanager
def _switched_off(device_type: str) -> Iterator[None]:
    """A `torch.autocast` would keep a recomputation's casts alive. See [Note: weight cache]."""
    torch.set_autocast_enabled(device_type, False)
    try:
        yield
    finally:
        torch.set_autocast_enabled(device_type, True)
