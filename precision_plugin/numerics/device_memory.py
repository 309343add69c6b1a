"""Estimate whether a GPU has room for master weights, or for compensation.

Nobody knows the size of the activations before the first step. So an extra may take at most half
of the room that stock training would have left for them::

    spare = free - (weights still to be moved + gradients + optimizer state)
    fits  = 2 * extra <= spare

If one rank has no room for masters, all compensate. That fall-back never refuses a run: where
compensation cannot fit or work either, the weights stay in plain bf16, with a warning.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from precision_plugin.base import nested
from precision_plugin.base.model import ModelTree
from precision_plugin.base.parallel import is_sharded, local
from precision_plugin.numerics.masters import weights_of


class Placement(NamedTuple):
    """Where a framework is about to put a model."""

    device: torch.device | None = None
    """None if the model stays where it is."""
    shards: int = 1
    """How many ranks will each hold a part of every weight."""


STAYS = Placement()


def moments_of(optimizer: Optimizer) -> int:
    """Guess how many tensors like a weight it keeps for each."""
    return 2 if "betas" in optimizer.defaults else int(bool(optimizer.defaults.get("momentum")))


class DeviceMemory:
    """What each GPU would have to spare if the model trained on it as it is."""

    def __init__(
        self,
        tree: ModelTree,
        optimizers: Sequence[Optimizer],
        placement: Placement,
        moments: float,
    ) -> None:
        """`moments` is the size of the optimizer's state, as a multiple of the weights'."""
        weights = list(dict.fromkeys([*tree.parameters.values(), *weights_of(optimizers)]))
        # A model that is partly on a GPU was placed by its owner.
        self._placement = placement
        self._target = None if any(p.is_cuda for p in weights) else placement.device
        self._spare: dict[torch.device, float] = {}
        for weight in weights:
            device, size = self._place(weight)
            if device.type != "cuda":
                continue
            if device not in self._spare:
                self._spare[device] = free_bytes(device)
            held = [weight, weight.grad, *(each.state.get(weight) for each in optimizers)]
            present = sum(local(t).nbytes for t in nested.tensors(held) if _is_dense_on_gpu(t))
            copies = 2 + moments if weight.requires_grad else 1
            self._spare[device] -= copies * size * weight.element_size() - present

    def fits(self, weights: Iterable[Tensor], bytes_each: float) -> bool:
        """Whether there is room for that many more bytes for each element of `weights`."""
        needed: Counter[torch.device] = Counter()
        for device, size in map(self._place, weights):
            needed[device] += size
        return all(bytes_each * needed[d] <= room for d, room in self._spare.items() if needed[d])

    def _place(self, weight: Tensor) -> tuple[torch.device, int]:
        """Return the device that a weight will be on, and this rank's count of its elements."""
        size = 0 if torch.nn.parameter.is_lazy(weight) else local(weight).numel()
        if is_sharded(weight):  # on the CPU, it has been offloaded
            return weight.device, size
        return self._target or weight.device, -(-size // self._placement.shards)


def _is_dense_on_gpu(tensor: Tensor) -> bool:
    return tensor.is_cuda and not (tensor.is_sparse or torch.nn.parameter.is_lazy(tensor))


def free_bytes(device: torch.device) -> int:
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached
