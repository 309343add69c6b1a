"""fp32 master weights, made in place.

In fp16, Adam's epsilon and most squared gradients are zero. In bf16, an update smaller than 0.4%
of the weight is rounded away. Changing `.data` keeps each Parameter object, so ties and optimizers
made earlier stay valid.
"""

import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from precision_plugin.base.model import Models, ModelTree
from precision_plugin.base.parallel import is_sharded, local, widen_shards
from precision_plugin.errors import SettingsError
from precision_plugin.numerics.finite import is_plain
from precision_plugin.numerics.twins import find_twins

HALF = (torch.float16, torch.bfloat16)

M = TypeVar("M", bound=Models)

_loaded_as: weakref.WeakKeyDictionary[nn.Module, dict[str, torch.dtype]] = (
    weakref.WeakKeyDictionary()
)
"""By module and key, not by tensor: a move to another device replaces the buffers."""


def upcast(model: M) -> M:
    """Turn half trainable weights, and their modules' buffers, into fp32. Returns `model`.

    Frozen and quantised weights stay as they are. Every entry point does this by itself; call it
    yourself only before wrapping a model in DDP.
    """
    tree = ModelTree(model)
    weights = half_trainable(tree.parameters.values())
    refuse_wrapped(tree, weights)
    widen_in(tree, [*weights, *half_buffers(tree)], ())
    return model


def loaded_dtypes(module: nn.Module) -> Mapping[str, torch.dtype]:
    """Return the dtypes that a module's own weights and buffers had before they were widened."""
    return _loaded_as.get(module, {})


def has_masters(model: nn.Module) -> bool:
    return bool(_loaded_as) and any(module in _loaded_as for module in model.modules())


def own_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Return a module's own weights and buffers, with each key of one that is tied."""
    slots = module._parameters | module._buffers
    return {key: tensor for key, tensor in slots.items() if tensor is not None}


def weights_of(optimizers: Sequence[Optimizer]) -> list[Tensor]:
    return [p for each in optimizers for group in each.param_groups for p in group["params"]]


def half_trainable(parameters: Iterable[Tensor]) -> list[Tensor]:
    return [p for p in parameters if p.requires_grad and p.dtype in HALF]


def half_buffers(tree: ModelTree) -> list[Tensor]:
    """Return the half buffers of the parts that train."""
    found = (b for root in tree.roots.values() for b in _half_buffers(root, trains=False))
    return list({id(buffer): buffer for buffer in found}.values())


def _half_buffers(module: nn.Module, trains: bool) -> Iterator[Tensor]:
    # A module with no weights follows its parent. A frozen BatchNorm keeps buffers that match its
    # weights, and a module with an integer matrix is quantised: its half buffers are its scales.
    weights = list(module.parameters(recurse=False)) or list(module.parameters())
    trains = any(p.requires_grad for p in weights) if weights else trains
    buffers = list(module.buffers(recurse=False))
    packed = (torch.int8, torch.uint8, torch.int32)
    if trains and not any(b.dtype in packed and b.ndim == 2 for b in buffers):
        yield from (b for b in buffers if b.dtype in HALF)
    for child in module.children():
        yield from _half_buffers(child, trains)


def wrapper_around(tree: ModelTree, weights: Sequence[Tensor]) -> str | None:
    """Return the name of a wrapper in which the dtype of these can no longer change."""
    half = set(weights)
    for module in tree.wrappers.have_fixed_dtypes() if half else ():
        if half.intersection(module.parameters()):
            return "FSDP" if module in tree.wrappers.fsdp else "DistributedDataParallel"
    return None


def refuse_wrapped(tree: ModelTree, weights: Sequence[Tensor]) -> None:
    if (wrapper := wrapper_around(tree, weights)) is not None:
        raise SettingsError(
            "The model has half-precision trainable weights and is already inside "
            f"{wrapper}. Upcasting them now would silently stop the all-reduce. "
            "Call precision_plugin.upcast(model) before you wrap it."
        )


def remember_dtypes(tree: ModelTree, tensors: Sequence[Tensor]) -> None:
    """Call before they are widened, for `loaded_dtypes`."""
    half = {tensor for tensor in tensors if tensor.dtype in HALF}
    for module in tree.names:
        if own := {key: each.dtype for key, each in own_tensors(module).items() if each in half}:
            _loaded_as.setdefault(module, {}).update(own)


def widen_in(tree: ModelTree, tensors: Sequence[Tensor], optimizers: Sequence[Optimizer]) -> None:
    """Like `widen`, but the dtypes are remembered, and FSDP is told of its shards."""
    remember_dtypes(tree, tensors)
    for module in tree.wrappers.fsdp:
        if any(is_sharded(weight) for weight in half_trainable(module.parameters())):
            widen_shards(module, filter(is_sharded, tensors))
    widen(tensors, optimizers)


def widen_twins(tree: ModelTree) -> None:
    """Widen the same tensors in each copy of a model that has masters, such as its reference.

    fp32 embeddings and norms make the residual stream fp32, so a copy that stayed in half would
    compute another function. Under FSDP both are gathered in half.
    """
    if tree.wrappers.shards_weights or not any(map(has_masters, tree.roots.values())):
        return
    trained = set(half_trainable(tree.parameters.values()))  # they were left half on purpose
    found = [
        tensor
        for name, twins in find_twins(tree.modules, tree.tops).items()
        for twin in twins
        for key, tensor in own_tensors(tree.modules[twin]).items()
        if key in loaded_dtypes(tree.modules[name])
        if tensor.dtype in HALF and is_plain(local(tensor)) and tensor not in trained
    ]
    widen_in(tree, found, ())


def widen(tensors: Iterable[Tensor], optimizers: Sequence[Optimizer]) -> None:
    """Make each tensor fp32 in place, with its gradient and any optimizer state that it has."""
    for tensor in tensors:
        grad, tensor.grad = tensor.grad, None
        if tensor.dtype != torch.float32:
            set_data(tensor, tensor.data.float())
        if grad is not None:
            tensor.grad = grad.float()
        for optimizer in optimizers:
            state = optimizer.state.get(tensor, {})
            for key, value in state.items():
                if isinstance(value, Tensor) and value.dtype in HALF:
                    state[key] = value.float()


def set_data(tensor: Any, data: Any) -> None:
    """Setting a DTensor's `.data` changes only the wrapper, and not the piece that it holds."""
    tensor.data = data
    if is_sharded(tensor):
        tensor._local_tensor, tensor._spec = data._local_tensor, data._spec
