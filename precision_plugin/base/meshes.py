"""The tensors of a model that is split over a `DeviceMesh`.

[Note: tensor parallelism]
Under FSDP alone, a DTensor is only a weight at rest. Under tensor parallelism the forward computes
with them, and the result of a collective comes in a wrapper that waits when it is first used.

Each rank looks only at its own piece of either, and the ranks then pool what they saw, as they do
under DDP. A trace and an audit let the wrapper turn an op into plain ops and collectives, and watch
those. They add no collective to the model's, so one that fails on a single rank hangs nothing.

A *partial* tensor is the exception. It is a sum over ranks that is still to be taken, as is the
gradient of a sequence-parallel norm, and so SGD's momentum for it. Its norm and its checkpoint need
that sum, which is taken into a copy: the original stays as stock has it.

A plan is the same on all the ranks before a split module runs, so its collectives have one dtype.

If each rank's part of a layer's output is finite and their sum overflows, that layer is promoted.
An audit's shadows start afresh after each collective. torch's checkpoints describe a packed piece
as one block, and would load it wrongly, so `checkpoint_dir` refuses such weights.
"""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from precision_plugin.base.parallel import Shard, is_sharded, local


def own_values(tensor: Tensor) -> Tensor:
    """Return this rank's piece as a plain tensor, once any collective has delivered it."""
    if type(tensor) is Tensor:
        return tensor
    piece: Any = local(tensor)
    arrived: Tensor = piece.trigger_wait() if hasattr(piece, "trigger_wait") else piece
    return arrived


def has_wrapper(types: Iterable[type]) -> bool:
    """Whether an op on these types is yet to be turned into this rank's ops."""
    return any(hasattr(each, "_local_tensor") or hasattr(each, "trigger_wait") for each in types)


def is_inferring_shapes() -> bool:
    """DTensor first tries each new op on fake tensors, in full view of any dispatch mode."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def is_functional_collective(func: Any) -> bool:
    """Whether an op is of the family that DTensor communicates with, unlike DDP and FSDP."""
    return bool(func.namespace.startswith("_c10d_functional"))


def is_partial(tensor: Any) -> bool:
    return is_sharded(tensor) and any(each.is_partial() for each in tensor.placements)


def summed(tensor: Any) -> Tensor:
    """Return a partial tensor's sum, which takes a collective, or any other tensor as it is."""
    if is_partial(tensor) and (shard := Shard.of(tensor)) is not None:
        tensor = tensor.detach().redistribute(placements=shard.placements)
    result: Tensor = tensor
    return result


def cut_like(grad: Any, weight: Any) -> Tensor:
    """Return a gradient whose piece matches the weight's. With no FSDP, autograd does not see to
    that: the gradient of a split embedding is whole. This may take a collective.
    """
    if is_sharded(grad) and grad.placements != weight.placements:
        grad = grad.detach().redistribute(placements=weight.placements)
    result: Tensor = grad
    return result


def term_of(tensor: Tensor, piece: Tensor) -> Tensor:
    """Return what this rank must hold of `tensor`, for its piece of the sum to be `piece`."""
    is_first = all(index == 0 for _, index in _sums(tensor))
    return piece if is_first else torch.zeros_like(piece)


def share_of_mean(loss: Tensor) -> Tensor:
    """Return a plain tensor whose mean over the ranks is that of `loss`, with no collective."""
    terms = math.prod(size for size, _ in _sums(loss))
    return own_values(loss) if terms == 1 else own_values(loss).float() * terms


def _sums(tensor: Any) -> list[tuple[int, int]]:
    """Return the size of each mesh dimension that it is a sum over, and this rank's index there."""
    if not is_sharded(tensor):
        return []
    mesh = tensor.device_mesh
    along = zip(tensor.placements, mesh.shape, mesh.get_coordinate(), strict=True)
    return [(size, index) for placement, size, index in along if placement.is_partial("sum")]


def is_interleaved(tensor: Any) -> bool:
    """Whether a rank's piece is several blocks of the whole, as of a packed gate and up projection.

    FSDP's strided shards of a weight that is already split are one block each.
    """
    along = list(zip(tensor.placements, tensor.device_mesh.shape, strict=True))
    for index, (placement, _) in enumerate(along):
        if hasattr(placement, "split_factor"):
            later = (n for p, n in along[index + 1 :] if getattr(p, "dim", None) == placement.dim)
            if placement.split_factor != math.prod(later):
                return True
    return False


def layout_of(weights: Iterable[Any]) -> list[list[int]]:
    """Return the shapes of the meshes that they are on."""
    shapes = {weight.device_mesh.shape for weight in weights if is_sharded(weight)}
    return sorted(map(list, shapes))
