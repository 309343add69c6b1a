"""How finely an optimizer's step can be divided, and which of its state may be bf16.

torch's own optimizers are known. Any other is tried out, as a copy, on a few small tensors.
"""

import copy
import enum
import types
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn, optim
from torch.optim import Optimizer

from precision_plugin.base import nested
from precision_plugin.numerics.compensation.stepping import holding_only, step_unobserved
from precision_plugin.numerics.finite import is_plain
from precision_plugin.numerics.masters import weights_of

_BY_ELEMENT = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.Adagrad, optim.Adadelta, optim.RMSprop, optim.Rprop, optim.ASGD),
)
_BY_TENSOR = (optim.Adafactor, optim.Muon, optim.SparseAdam)
SCALARS = frozenset({"step", "mu_product", "eta", "mu"})
"""The state that torch's optimizers keep once for a whole tensor, in fp32."""

_GRADIENT_SIZES = (1e-2, 1e3, 1e-5, 1.0, 1e-2, 1e-2)
"""One for each trial step. A clip of the total norm shows only with large gradients."""
_TRIAL_RATE = 1e-2
"""A warm-up begins at a rate of zero, where all optimizers look alike."""
_PLAIN = (
    *(type(None), int, float, str, enum.Enum, torch.dtype, torch.device),
    *(type, types.FunctionType, types.BuiltinFunctionType),
)


class Split(enum.Enum):
    """The smallest part of the weights that can be stepped alone, with the same result."""

    ELEMENT = enum.auto()
    TENSOR = enum.auto()
    NONE = enum.auto()


@dataclass(frozen=True)
class Traits:
    """What compensation must know about an optimizer."""

    split: Split
    bf16_keys: frozenset[str] | None = None
    """The state that it keeps in bf16 when the weights are bf16. None if that is not known."""
    state_bytes: float | None = None
    """The size of its state for each bf16 weight, if that was measured."""
    weight_copies: frozenset[str] = frozenset()
    """The state that is a copy of the weights, as in Lookahead. It needs all its bits."""

    def keeps_in_bf16(self, key: str, value: Tensor, weight: Tensor) -> bool:
        if self.bf16_keys is not None:
            return key in self.bf16_keys and key not in self.weight_copies
        return key not in SCALARS and (value.ndim > 0 or weight.ndim == 0)


def traits_of(optimizer: Optimizer) -> Traits:
    if type(optimizer) in _BY_ELEMENT:
        return Traits(Split.ELEMENT)
    if type(optimizer) in _BY_TENSOR:
        return Traits(Split.TENSOR)
    if not _is_plain_data([_attributes(optimizer), _options(optimizer)]):
        return Traits(Split.NONE)  # it holds weights, a model or another optimizer
    try:
        with warnings.catch_warnings(action="ignore"), torch.inference_mode(False):
            return _try_out(optimizer)
    except Exception:  # whatever a stranger's code raises, the whole step is always right
        return Traits(Split.NONE)


def _try_out(optimizer: Optimizer) -> Traits:
    half = _trial(optimizer, torch.bfloat16, apart=False, sizes=_GRADIENT_SIZES[:1])
    weights = weights_of([half])
    state = [(p, key, value) for p in weights for key, value in half.state[p].items()]
    narrow = [(p, k, v) for p, k, v in state if isinstance(v, Tensor) and v.dtype == p.dtype]
    keys = frozenset(key for _, key, _ in narrow)
    copies = frozenset(key for weight, key, value in narrow if _resembles(value, weight))
    held = sum(t.nbytes for _, _, value in state for t in nested.tensors(value))
    size = held / sum(p.numel() for p in weights) + 2 * len(copies)
    try:
        together, apart = (_trial(optimizer, torch.float32, each) for each in (False, True))
        alike = _equal(_outcome(together), _outcome(apart))
    except Exception:
        alike = False
    return Traits(Split.TENSOR if alike else Split.NONE, keys, size, copies)


def _resembles(value: Tensor, weight: Tensor) -> bool:
    if value.shape != weight.shape or not is_plain(value):
        return False
    return weight.numel() > 1 and bool((value - weight).norm() < weight.norm() / 2)


def _trial(
    optimizer: Optimizer, dtype: torch.dtype, apart: bool, sizes: Sequence[float] = _GRADIENT_SIZES
) -> Optimizer:
    """Step a small copy of the optimizer: all of its tensors together, or each apart."""
    generator = torch.Generator().manual_seed(0)

    def random(shape: Sequence[int], device: torch.device, size: float) -> Tensor:
        return (torch.randn(shape, generator=generator, device="cpu") * size).to(device, dtype)

    small = object.__new__(type(optimizer))
    vars(small).update(copy.deepcopy(_attributes(optimizer)))
    groups = copy.deepcopy(_options(optimizer))
    for group, real in zip(groups, optimizer.param_groups, strict=True):
        chosen = _examples(real["params"])
        group["params"] = [nn.Parameter(random(_small_shape(p), p.device, 0.1)) for _, p in chosen]
        if "param_names" in group:
            group["param_names"] = [group["param_names"][index] for index, _ in chosen]
        if isinstance(rate := group.get("lr"), int | float | Tensor):
            group["lr"] = rate * 0 + _TRIAL_RATE
    empty = type(optimizer.state)(dict) if hasattr(optimizer.state, "default_factory") else {}
    Optimizer.__setstate__(small, {"state": empty, "param_groups": groups})

    weights = weights_of([small])
    with torch.random.fork_rng({p.device for p in weights if p.is_cuda}, device_type="cuda"):
        for size in sizes:
            for weight in weights:
                weight.grad = random(weight.shape, weight.device, size)
            for piece in [[weight] for weight in weights] if apart else [weights]:
                with holding_only(small, {id(weight): weight for weight in piece}):
                    step_unobserved(small, (), {})
    return small


def _examples(weights: Sequence[Tensor]) -> list[tuple[int, Tensor]]:
    """Choose a weight of each rank, twice, so that a sum over the tensors of one kind shows."""
    return 2 * list({p.ndim: (index, p) for index, p in enumerate(weights)}.values())


def _small_shape(weight: Tensor) -> tuple[int, ...]:
    """Above 4,096 elements, since 8-bit optimizers leave smaller tensors' state in fp32."""
    return (64, 80, *[1] * weight.ndim)[: weight.ndim]


def _attributes(optimizer: Optimizer) -> dict[str, Any]:
    """Leave out the state, the groups, hooks, and wrappers that were put around its methods."""
    return {
        name: value
        for name, value in vars(optimizer).items()
        if name not in ("state", "param_groups")
        and not name.startswith("_optimizer_")
        and not callable(getattr(type(optimizer), name, None))
    }


def _options(optimizer: Optimizer) -> list[dict[str, Any]]:
    return [{k: v for k, v in group.items() if k != "params"} for group in optimizer.param_groups]


def _is_plain_data(value: Any, depth: int = 0) -> bool:
    """Whether it is cheap to copy, and cannot lead back to the real weights."""
    if isinstance(value, _PLAIN):
        return True
    if isinstance(value, Tensor):
        return not isinstance(value, nn.Parameter) and value.numel() <= 2**12
    if depth > 6 or isinstance(value, nn.Module | Optimizer | types.MethodType):
        return False
    if isinstance(value, dict):
        # An integer key may be the `id` of a weight.
        keys = all(isinstance(key, str) for key in value)
        return keys and all(_is_plain_data(each, depth + 1) for each in value.values())
    if isinstance(value, list | tuple | set | frozenset):
        return all(_is_plain_data(each, depth + 1) for each in value)
    return hasattr(value, "__dict__") and _is_plain_data(vars(value), depth + 1)


def _outcome(optimizer: Optimizer) -> list[Any]:
    weights = weights_of([optimizer])
    states = [optimizer.state.pop(weight, None) for weight in weights]
    return [weights, states, optimizer.state, _options(optimizer), _attributes(optimizer)]


def _equal(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor):
        return first.shape == second.shape and torch.equal(first.float(), second.float())
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(_equal(first[k], second[k]) for k in first)
    if isinstance(first, list | tuple):
        return len(first) == len(second) and all(map(_equal, first, second))
    if hasattr(first, "__dict__") and not isinstance(first, _PLAIN):
        return _equal(vars(first), vars(second))
    return bool(first == second)
