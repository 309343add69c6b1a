"""The precision of models whose weights, and not the hardware, decide the dtype."""

from collections.abc import Collection, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from precision_plugin.base import nested
from precision_plugin.base.model import ROOT, ModelTree, unwrap
from precision_plugin.base.ranks import ALONE
from precision_plugin.errors import SettingsError
from precision_plugin.numerics.masters import HALF
from precision_plugin.numerics.regions import Regions
from precision_plugin.numerics.wrappers import ALL_HALF, autocast
from precision_plugin.policy.precision import Precision
from precision_plugin.replay.replaying import is_replaying
from precision_plugin.reporting import serving_messages
from precision_plugin.serving.weights import MainWeight
from precision_plugin.settings import Settings


class Mode(NamedTuple):
    """Where one call computes, and in what."""

    device: torch.device
    dtype: torch.dtype
    has_half_weights: bool


class ServedPrecision(Precision):
    """Follows the mode of each call, since the parts of a pipeline may differ and be cast.

    weights        caller's autocast   the call computes in
    any            on                  the caller's dtype
    half           off                 the weights' dtype
    fp32           off                 the `dtype` setting, or else fp32 with nothing to heal
    """

    def __init__(self, tree: ModelTree, settings: Settings) -> None:
        self._asked = settings.dtype
        self._device: torch.device | None = None
        self._read_weights(tree)
        dtype = self.weights_dtype()
        if self._asked in HALF and self._asked != dtype:
            raise SettingsError(serving_messages.other_dtype(self._asked, dtype))
        settings = replace(settings, dtype=dtype, preferred=None, master_weights=False)
        super().__init__(tree, settings, ALONE, needs_autocast=False)
        if dtype == torch.float32 and self._asked is None:  # it may yet be cast, or autocast
            self.switch_to(Mode(tree.device, torch.float16, has_half_weights=False))

    def weights_dtype(self) -> torch.dtype:
        """Return the dtype of the first model that is half, or else the one that was asked for."""
        found = (each.half_dtype for each in self._weights.values())
        half = None if self._asked == torch.float32 else next(filter(None, found), None)
        return half or self._asked or torch.float32

    def mode_of(self, module: nn.Module, arguments: Collection[Any]) -> Mode | None:
        """Return None if the call computes in fp32 as it is."""
        if (top := self._tops.get(module)) is None:
            return None
        weight = self._weights[top].find()
        device = self.tree.device if weight is None else weight.device
        if device.type in ("cpu", "meta") or weight is None:
            # Offloaded weights go to the device of the inputs once the call has begun.
            given = [each for each in arguments if isinstance(each, Tensor)]
            device = given[0].device if given else self.tree.device
            if weight is None:
                weight = next(filter(Tensor.is_floating_point, given), None)
        if device.type == "meta":
            return None
        is_half = weight is not None and weight.dtype in HALF
        if self._asked == torch.float32:
            return Mode(device, self._asked, is_half)
        if torch.is_autocast_enabled(device.type):
            return Mode(device, torch.get_autocast_dtype(device.type), is_half)
        dtype = weight.dtype if weight is not None and is_half else self._asked
        return None if dtype is None else Mode(device, dtype, is_half)

    def is_ready_for(self, mode: Mode) -> bool:
        same = mode.dtype == self.regions.dtype and mode.device.type == self.tree.device.type
        return same and self.regions.is_attached

    def switch_to(self, mode: Mode) -> None:
        self._device, self._settings = mode.device, replace(self._settings, dtype=mode.dtype)
        self.selection.dtype = mode.dtype
        self.rescan()

    def context(
        self, module: nn.Module, mode: Mode, arguments: Collection[Any]
    ) -> AbstractContextManager[Any]:
        """While nothing is promoted, a first run gets no context at all."""
        regions, device_type = self.regions, mode.device.type
        if ROOT in regions.in_force:
            return autocast(device_type, torch.float32)
        if torch.is_autocast_enabled(device_type):
            return nullcontext()
        if not mode.has_half_weights or needs_autocast(regions, module, arguments):
            return autocast(device_type, mode.dtype)
        # A trace takes a module with no mark for one that the user keeps out of half.
        return autocast(device_type, ALL_HALF) if is_replaying() else nullcontext()

    def fixed_dtype(self, top: nn.Module) -> torch.dtype | None:
        """Return what to autocast to where `context` cannot be asked, or None for nothing."""
        half = self._weights[top].half_dtype
        if half is None and self._asked is None:
            return None
        if ROOT in self.regions.in_force:
            return torch.float32
        return self._asked if half is None else half if top in self.regions.wrapped else None

    def has_promotions(self, top: nn.Module) -> bool:
        regions = self.regions
        return regions.has_promotions and (top in regions.wrapped or ROOT in regions.in_force)

    @property
    def has_new_parts(self) -> bool:
        """Whether modules were added or replaced since the last scan, as by loading a LoRA."""
        return self._listed != self._list_modules(self.tree)

    def rescan(self, complete: bool = True) -> None:
        """A promotion follows its module to a new name, and stays at its name if that has gone."""
        tree, plan = self.tree, self.regions.plan
        promoted = {name: tree.modules.get(name) for name in plan}
        self.regions.apply({})
        super().rescan(complete=False)  # a rule of `exclude` may have lost its module
        self._read_weights(tree)
        moved = {
            name if (module := promoted[name]) is None else tree.names.get(module, name): scope
            for name, scope in plan.items()
        }
        self.regions.apply({k: s for k, s in moved.items() if k == ROOT or k in tree.modules})

    def _read_model(self, complete: bool) -> list[str]:
        excluded = super()._read_model(complete)
        self.tree.device = self._device or self.tree.device
        return excluded

    def _read_weights(self, tree: ModelTree) -> None:
        tops = list(map(unwrap, tree.roots.values()))
        self._weights = {top: MainWeight(top) for top in tops}
        self._tops = {module: top for top in tops[::-1] for module in top.modules()}
        self._listed = self._list_modules(tree)

    @staticmethod
    def _list_modules(tree: ModelTree) -> list[nn.Module]:
        return [module for root in tree.roots.values() for module in root.modules()]


def needs_autocast(regions: Regions, module: nn.Module, arguments: Iterable[Any]) -> bool:
    """Half weights need it only to take fp32: from a promoted module in them, or before them.

    A vector of fp32 is a timestep or the like, which the model would be given in any case.
    """
    if module in regions.wrapped:
        return True
    return bool(regions.wrapped) and any(map(_is_wide, nested.tensors(tuple(arguments))))


def _is_wide(tensor: Tensor) -> bool:
    return tensor.dtype == torch.float32 and tensor.ndim > 1
