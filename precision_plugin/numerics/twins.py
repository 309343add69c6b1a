"""Find copies of a model that are held beside it, such as a reference, a teacher or an EMA.

A promotion changes what a model computes. A policy that is promoted while its reference is not has
another objective, so twins share their promotions. Repeated layers and experts are never twins.

fp32 embeddings and norms make a transformer's residual stream fp32, even under autocast. So the
twin of a model with masters has the same tensors widened, or it would compute another function.
"""

import itertools
import re
from collections.abc import Collection, Mapping

import torch
from torch import Tensor, nn

from precision_plugin.base.model import ModelTree
from precision_plugin.numerics.finite import is_plain

_CANDIDATE = "a candidate"
_DEEPEST = 2
"""How far below a root a model is looked for. `ema.module` is at depth 2."""

_PEFT_WRAPPING = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.|$)")
_PEFT_ADAPTER = re.compile(r"\.(lora_|ia3_|hada_|lokr_|oft_|vera_|modules_to_save$)")


class _Model:
    """A module that may be a whole model, with its parts under the names that PEFT hides."""

    def __init__(self, name: str, module: nn.Module, names: Mapping[nn.Module, str]) -> None:
        self.name, self.module = name, module
        self.is_peft = hasattr(type(module), "get_base_model")
        self.base: nn.Module = module.get_base_model() if self.is_peft else module  # type: ignore[operator]
        self._names = names

    def parts(self) -> list[tuple[str, str]]:
        """Return the relative name and the full name of each module."""
        found = [(_plain(key), module) for key, module in self.base.named_modules()]
        return [(key, self._names[m]) for key, m in found if key is not None and m in self._names]

    def weights(self) -> dict[str, nn.Parameter]:
        named = ((_plain(key), p) for key, p in self.base.named_parameters(remove_duplicate=False))
        return {key: p for key, p in named if key is not None and not nn.parameter.is_lazy(p)}

    @property
    def trains(self) -> bool:
        return any(p.requires_grad for p in self.module.parameters())


def find_twins(modules: Mapping[str, nn.Module], roots: Collection[str]) -> dict[str, list[str]]:
    """Map the name of each module that has twins to their names."""
    names = {module: name for name, module in modules.items()}
    by_class: dict[str, list[_Model]] = {}
    for name, module in modules.items():
        if name in roots or _may_be_a_model(name, module, roots):
            model = _Model(name, module, names)
            cls = type(model.base).__name__.removeprefix("FSDP")
            by_class.setdefault(cls, []).append(model)
    twins: dict[str, dict[str, None]] = {}
    for models in by_class.values():
        for first, second in itertools.combinations(models, 2):
            if _are_twins(first, second, roots):
                groups: dict[str, list[str]] = {}
                for key, name in (*first.parts(), *second.parts()):
                    groups.setdefault(key, []).append(name)
                for group in groups.values():
                    for name in group:
                        twins.setdefault(name, {}).update(dict.fromkeys(set(group) - {name}))
    return {name: sorted(others) for name, others in twins.items()}


def beside_the_roots(tree: ModelTree, module: nn.Module) -> ModelTree:
    """Return a new tree in which to look for twins between `module` and the trained models."""
    both = ModelTree(tree.roots)
    both.auxiliaries[_CANDIDATE] = module
    both.refresh()
    return both


def holds_a_twin(tree: ModelTree, module: nn.Module) -> bool:
    """Whether a module from outside the tree is a copy of one of its models, or wraps one."""
    both = beside_the_roots(tree, module)
    return any(name.startswith(_CANDIDATE) for name in find_twins(both.modules, both.tops))


def _may_be_a_model(name: str, module: nn.Module, roots: Collection[str]) -> bool:
    path = name.split(".")
    path = path[1:] if path[0] in roots else path
    return len(path) <= _DEEPEST and not any(map(str.isdigit, path))


def _are_twins(first: _Model, second: _Model, roots: Collection[str]) -> bool:
    both_roots = first.name in roots and second.name in roots
    numbered = re.sub(r"\d+", "", first.name) == re.sub(r"\d+", "", second.name)
    if first.base is second.base or (numbered and not both_roots):
        return False
    ours, theirs = first.weights(), second.weights()
    if not ours or ours.keys() != theirs.keys():
        return False
    if any(true_shape(ours[key]) != true_shape(theirs[key]) for key in ours):
        return False
    if both_roots:
        return True
    key = max(ours, key=lambda key: ours[key].numel())
    if _were_copied(ours[key], theirs[key]):
        return True
    return first.trains != second.trains and bool(first.base._modules)


def _were_copied(first: nn.Parameter, second: nn.Parameter) -> bool:
    """Norms that all start at one are equal too, so the values must also vary."""
    if not (is_plain(first) and is_plain(second) and first.numel() and first.shape == second.shape):
        return False
    ours, theirs = (each.detach().flatten()[:1024].cpu() for each in (first, second))
    return torch.equal(ours, theirs.to(ours.dtype)) and bool((ours != ours[0]).any())


def true_shape(weight: Tensor) -> tuple[int, ...]:
    """ZeRO 3 and bitsandbytes keep it elsewhere than in `shape`."""
    packed = getattr(weight, "quant_state", None)
    return tuple(
        getattr(weight, "ds_shape", None) or getattr(packed, "shape", None) or weight.shape
    )


def _plain(name: str) -> str | None:
    """Return a name as it would be without PEFT, or None for a part of an adapter."""
    dotted = f".{name}"
    return None if _PEFT_ADAPTER.search(dotted) else _PEFT_WRAPPING.sub("", dotted)
