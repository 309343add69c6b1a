"""Which modules run in fp32: a plan, and the wrappers that carry it out."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from enum import StrEnum

import torch
from torch import nn

from precision_plugin.model import ROOT, ModelTree, lineage, unwrap
from precision_plugin.numerics.wrappers import (
    ALL_HALF,
    BackToHalf,
    Fp32,
    HalfOnly,
    Wrapper,
    autocast,
    wrapper_behind,
)


class Scope(StrEnum):
    """What a plan says of one module. The values are stored in checkpoints."""

    OWN = "own"
    """Its own ops run in fp32, and the modules that it calls stay in half."""
    TREE = "tree"
    """It runs in fp32 with all its descendants."""
    KEPT = "kept"
    """Like TREE, for a module that the user runs with autocast off below an OWN module."""
    HALF = "half"
    """It cannot run in fp32, so regions go round it."""


Plan = Mapping[str, Scope]


def promoted_in(plan: Plan) -> list[str]:
    return [name for name, scope in plan.items() if scope in (Scope.OWN, Scope.TREE)]


def merged(plans: Iterable[Plan]) -> Plan:
    """Return a plan that promotes all that any of `plans` does."""
    result: dict[str, Scope] = {}
    for plan in plans:
        result |= {name: s for name, s in plan.items() if result.get(name) in (None, Scope.OWN)}
    return result


class Regions:
    """Keeps a model's wrappers in line with the user's exclusions and the promotions."""

    def __init__(
        self, tree: ModelTree, dtype: torch.dtype, excluded: list[str], needs_autocast: bool = True
    ) -> None:
        self._needs_autocast = needs_autocast
        self.tree = tree
        self.dtype = dtype
        self.excluded = [ROOT] if dtype == torch.float32 else excluded
        self.plan: Plan = {}
        self._wrappers: list[Wrapper] = []
        self.apply({})

    def autocast(self) -> torch.autocast:
        """Return the context for a forward. The code in it is the root's own ops.

        A model that is all half needs autocast only once a module hands it something in fp32.
        """
        if not all(wrapper.live for wrapper in self._wrappers):
            self.apply(self.plan)  # another guard has used the model since
        if not (self._needs_autocast or self.plan or self.excluded):
            return autocast(self.tree.device.type, ALL_HALF)
        promoted = ROOT in self.plan or ROOT in self.excluded
        return autocast(self.tree.device.type, torch.float32 if promoted else self.dtype)

    def covers(self, plan: Plan, name: str, scope: Scope) -> bool:
        """Whether promoting `name` with `scope` would change nothing, or is known not to work."""
        scopes = self._scopes(plan)
        if scopes.get(name) is Scope.OWN and (scope is Scope.OWN or not self.tree.children(name)):
            return True
        for ancestor in lineage(name):
            if scopes.get(ancestor) is Scope.HALF:
                return ancestor == name
            if scopes.get(ancestor) in (Scope.TREE, Scope.KEPT):
                return True
        return False

    def apply(self, plan: Plan) -> None:
        """Put `plan` in force, in place of anything that any guard attached before."""
        self.close()
        self.plan = dict(plan)
        scopes = self._scopes(plan)
        wrappers: dict[nn.Module, Wrapper] = {}
        for root in self.tree.roots.values():
            self._assign(root, scopes, scopes.get(ROOT), wrappers)
        self._wrappers = [wrapper.attach() for wrapper in wrappers.values()]

    @contextmanager
    def trying(self, plan: Plan) -> Iterator[None]:
        before = self.plan
        self.apply(plan)
        try:
            yield
        finally:
            self.apply(before)

    def close(self) -> None:
        found = [wrapper_behind(vars(module).get("forward")) for module in self.tree.names]
        for wrapper in [*self._wrappers, *filter(None, found)]:
            wrapper.detach()
        self._wrappers = []

    def _scopes(self, plan: Plan) -> Plan:
        if self.dtype == torch.float32:
            plan = {}
        return {**plan, **dict.fromkeys(self.excluded, Scope.TREE)}

    def _assign(
        self, module: nn.Module, scopes: Plan, above: Scope | None, out: dict[nn.Module, Wrapper]
    ) -> None:
        module, device = unwrap(module), self.tree.device.type
        if isinstance(module, torch.jit.ScriptModule) or module not in self.tree.names:
            return
        scope = scopes.get(self.tree.names[module])
        if scope is Scope.HALF:
            out[module], above = HalfOnly(module, device, self.dtype), None
        elif Scope.TREE in (scope, above) or scope is Scope.KEPT:
            # A parent may read a child's weight without calling it, so shadow those too.
            wrapper, above = Fp32(module, device, self._owners(module, scopes)), Scope.TREE
            already_inside = scopes.get(ROOT) is Scope.TREE and self.tree.names[module] != ROOT
            if wrapper.half_slots or scope is not None or not already_inside:
                out[module] = wrapper
        elif scope is Scope.OWN:
            out[module], above = Fp32(module, device, [module]), Scope.OWN
        elif above is Scope.OWN:
            out.setdefault(module, BackToHalf(module, device, self.dtype))
        for child in module.children():
            self._assign(child, scopes, above, out)

    def _owners(self, module: nn.Module, scopes: Plan) -> list[nn.Module]:
        if module in self.tree.names and scopes.get(self.tree.names[module]) is Scope.HALF:
            return []
        return [module, *(m for child in module.children() for m in self._owners(child, scopes))]
