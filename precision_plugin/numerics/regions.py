"""Which modules run in fp32: a plan, and the wrappers that carry it out.

In a promoted model with half weights, a stack of eight or more layers is widened one layer at a
time, to save memory. A parent that reads such a layer's weight without calling the layer therefore
gets it in half.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from enum import StrEnum
from functools import partial

import torch
from torch import nn

from precision_plugin.base import stand_ins
from precision_plugin.base.model import ROOT, ModelTree, lineage, parent_of, unwrap
from precision_plugin.base.parallel import is_sharded
from precision_plugin.base.patches import Patches
from precision_plugin.numerics import quantised, scripting
from precision_plugin.numerics.masters import HALF
from precision_plugin.numerics.twins import find_twins
from precision_plugin.numerics.wrappers import (
    ALL_HALF,
    BackToHalf,
    Dequantised,
    ForcedFp32,
    Fp32,
    HalfOnly,
    Wrapper,
    autocast,
    wrapper_on,
)


class Scope(StrEnum):
    """What a plan says of one module. The values are stored in checkpoints."""

    OWN = "own"
    """Its own ops run in fp32, and the modules that it calls stay in half."""
    TREE = "tree"
    """It runs in fp32 with all its descendants."""
    FORCED = "forced"
    """Like TREE, and its own casts to half and inner autocasts are overridden too."""
    KEPT = "kept"
    """Like TREE, for a module that the user runs with autocast off below an OWN module."""
    HALF = "half"
    """It cannot run in fp32, so regions go round it."""


Plan = Mapping[str, Scope]

_BY_REACH = (Scope.OWN, Scope.TREE, Scope.FORCED)
"""The promotions, each of which includes the one before."""
_TRUNK_LAYERS = 8
_TRUNK_SHARE = 0.25


def promoted_in(plan: Plan) -> list[str]:
    return [name for name, scope in plan.items() if scope in _BY_REACH]


def merged(plans: Iterable[Plan]) -> Plan:
    """Return a plan that promotes all that any of `plans` does."""
    result: dict[str, Scope] = {}
    for plan in plans:
        result |= {name: s for name, s in plan.items() if _gives_way(result.get(name), s)}
    return result


def _gives_way(earlier: Scope | None, later: Scope) -> bool:
    return earlier in (None, Scope.OWN) or (earlier, later) == (Scope.TREE, Scope.FORCED)


class Regions:
    """Keeps a model's wrappers in line with the user's exclusions and the promotions."""

    def __init__(
        self,
        tree: ModelTree,
        dtype: torch.dtype,
        excluded: list[str],
        needs_autocast: bool = True,
        as_found: bool = False,
    ) -> None:
        """A model that is left `as_found` computes as it would without us, until a promotion."""
        self._needs_autocast, self.as_found = needs_autocast, as_found
        self._is_idle = as_found and dtype == torch.float32
        """Whether there can be no wrappers: there is nothing to promote, and nothing to widen."""
        self.tree = tree
        self.dtype = dtype
        self.excluded = [ROOT] if dtype == torch.float32 else excluded
        self.plan: Plan = {}
        self.in_force: Plan = {}
        """The plan, with the exclusions and the twins."""
        self.wrapped: set[nn.Module] = set()
        """The modules that have a wrapper, and their ancestors."""
        self.has_promotions = False
        """Whether a copy of the model would need what is in force, to compute as the model does."""
        self.half_only_classes: set[type] = set()
        """Classes that were seen to have no fp32 kernel."""
        self._twins = find_twins(tree.modules, tree.tops)
        self._wrappers: list[Wrapper] = []
        self._trunks: dict[nn.Module, bool] = {}
        self._patches = Patches()
        self.apply({})

    @property
    def is_attached(self) -> bool:
        """It is not, if another guard has used the model since."""
        return not self._wrappers or all(wrapper.live for wrapper in self._wrappers)

    def autocast(self) -> torch.autocast:
        """Return the context for a forward. The code in it is the root's own ops.

        A model that is all half needs autocast only once a module hands it something in fp32.
        """
        if not self.is_attached:
            self.apply(self.plan)
        return autocast(self.tree.device.type, self._autocast_dtype())

    def is_entered(self) -> bool:
        """Whether autocast is now just as `autocast()` would leave it."""
        kind, dtype = self.tree.device.type, self._autocast_dtype()
        same_dtype = torch.get_autocast_dtype("cpu" if dtype == ALL_HALF else kind) == dtype
        return same_dtype and torch.is_autocast_enabled(kind) == (dtype in HALF)

    def _autocast_dtype(self) -> torch.dtype:
        kind, untouched = self.tree.device.type, self._is_idle or not self.in_force
        if self.as_found and untouched and torch.is_autocast_enabled(kind):
            return torch.get_autocast_dtype(kind)
        if not (self._needs_autocast or self.plan or self.excluded):
            return ALL_HALF
        return torch.float32 if ROOT in self.in_force else self.dtype

    def covers(self, plan: Plan, name: str, scope: Scope) -> bool:
        """Whether promoting `name` with `scope` would change nothing, or is known not to work."""
        scopes = self._scopes(plan)
        if scope is Scope.FORCED:
            return any(scopes.get(each) in (Scope.FORCED, Scope.HALF) for each in lineage(name))
        if scopes.get(name) is Scope.OWN and (scope is Scope.OWN or not self.tree.children(name)):
            return True
        for ancestor in lineage(name):
            if scopes.get(ancestor) is Scope.HALF:
                return ancestor == name
            if scopes.get(ancestor) in (Scope.TREE, Scope.FORCED, Scope.KEPT):
                return True
        return False

    def around_half_only(self, plan: Plan) -> Plan:
        """Keep in half each module in a region whose class is known to have no fp32 kernel."""
        if not self.half_only_classes:
            return plan
        pinned = [
            name
            for name, module in self.tree.modules.items()
            if type(module) in self.half_only_classes and name != ROOT
            if plan.get(parent_of(name)) is Scope.OWN or self.covers(plan, name, Scope.OWN)
        ]
        return {**dict.fromkeys(pinned, Scope.HALF), **plan}

    def spelt_out(self, plan: Plan, excluded: Iterable[str]) -> Plan:
        """Return `plan` with the `excluded` modules in it, and the twins of both."""
        excluded = (name for name in excluded if plan.get(name) is not Scope.FORCED)
        own = {**plan, **dict.fromkeys(excluded, Scope.TREE)}
        shared = ({twin: s} for name, s in own.items() for twin in self._twins.get(name, ()))
        return merged([own, *shared])

    def apply(self, plan: Plan) -> None:
        """Put `plan` in force, in place of anything that any guard attached before."""
        self.close()
        scopes = self._scopes(plan)
        if scopes or self.in_force:
            torch.clear_autocast_cache()  # its casts belong to a graph of the old plan
        self.plan, self.in_force = dict(plan), scopes
        wrappers: dict[nn.Module, Wrapper] = {}
        for root in () if self._is_idle else self.tree.tops.values():
            self._assign(root, scopes, scopes.get(ROOT), wrappers)
        if scopes and not self._is_idle:
            self.tree.wrappers.let_fp32_cross(self._patches)
        self._wrappers = [wrapper.attach() for wrapper in wrappers.values()]
        names = {each for module in wrappers for each in lineage(self.tree.names[module])}
        self.wrapped = {self.tree.modules[name] for name in names & self.tree.modules.keys()}
        is_all_fp32 = self.dtype == torch.float32 and not any(map(_may_be_narrow, self.tree.names))
        self.has_promotions = bool(scopes) and not (is_all_fp32 or self._is_idle)
        for wrapper in self._wrappers:
            wrapper.is_promotion = self.has_promotions
        bind = partial if self.has_promotions else stand_ins.Attachment
        for module in self.wrapped:
            if not hasattr(type(module), scripting.HOOK):
                vars(module)[scripting.HOOK] = bind(scripting.scriptable_copy, module)
            if not self.has_promotions:
                stand_ins.filter_copies(module)

    @contextmanager
    def trying(self, plan: Plan) -> Iterator[None]:
        before = self.plan
        self.apply(plan)
        try:
            yield
        finally:
            self.apply(before)

    def close(self) -> None:
        found = map(wrapper_on, self.tree.names)
        for wrapper in [*self._wrappers, *filter(None, found)]:
            wrapper.detach()
        for module in self.tree.names:
            if getattr(vars(module).get(scripting.HOOK), "func", None) is scripting.scriptable_copy:
                del vars(module)[scripting.HOOK]
            stand_ins.stop_filtering(module)
        self._wrappers = []
        self._patches.close()

    def _scopes(self, plan: Plan) -> Plan:
        if self.dtype == torch.float32:
            plan = {}
        return self.spelt_out(plan, self.excluded)

    def _assign(
        self, module: nn.Module, scopes: Plan, above: Scope | None, out: dict[nn.Module, Wrapper]
    ) -> None:
        module, device = unwrap(module), self.tree.device.type
        if isinstance(module, torch.jit.ScriptModule) or module not in self.tree.names:
            return
        scope = scopes.get(self.tree.names[module])
        if scope is Scope.HALF:
            out[module], above = HalfOnly(module, device, self.dtype), None
        elif {scope, above} & {Scope.TREE, Scope.FORCED} or scope is Scope.KEPT:
            above = Scope.FORCED if Scope.FORCED in (scope, above) else Scope.TREE
            # A parent may read a child's weight without calling it, so shadow those too.
            owners = self._owners(module, scopes)
            already_inside = scopes.get(ROOT) is Scope.TREE and above is Scope.TREE
            if scope is not None or not already_inside or any(map(_may_be_narrow, owners)):
                out[module] = _fp32_wrapper(module, above)(module, device, owners)
        elif scope is Scope.OWN:
            out[module], above = _fp32_wrapper(module, scope)(module, device, [module]), Scope.OWN
        elif above is Scope.OWN:
            out.setdefault(module, BackToHalf(module, device, self.dtype))
        for child in module.children():
            self._assign(child, scopes, above, out)

    def _owners(self, module: nn.Module, scopes: Plan) -> list[nn.Module]:
        if module in self.tree.names and scopes.get(self.tree.names[module]) is Scope.HALF:
            return []
        children = () if self._is_trunk(module) else module.children()
        return [module, *(m for child in children for m in self._owners(child, scopes))]

    def _is_trunk(self, module: nn.Module) -> bool:
        """Whether this is the model's stack of layers, which is too large to copy all at once."""
        if not isinstance(module, nn.ModuleList | nn.Sequential) or len(module) < _TRUNK_LAYERS:
            return False
        if module not in self._trunks:
            share = _size(module.parameters()) / max(_size(self.tree.parameters.values()), 1)
            self._trunks[module] = share > _TRUNK_SHARE
        return self._trunks[module]


def _fp32_wrapper(module: nn.Module, scope: Scope) -> type[Fp32]:
    if quantised.bits_of(module):
        return Dequantised
    return ForcedFp32 if scope is Scope.FORCED else Fp32


def _may_be_narrow(module: nn.Module) -> bool:
    """FSDP may gather an fp32 weight as half."""
    own = (*module._parameters.values(), *module._buffers.values())
    half = any(t is not None and (t.dtype in HALF or is_sharded(t)) for t in own)
    return half or quantised.bits_of(module) is not None


def _size(weights: Iterable[torch.Tensor]) -> int:
    return sum(weight.numel() for weight in weights if not nn.parameter.is_lazy(weight))
