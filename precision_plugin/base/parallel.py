"""What must be known of DDP and FSDP2, with every private name of theirs that we rely on.

Nothing here imports FSDP or DTensor, which are slow to load. See also [Note: tensor parallelism].
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from precision_plugin.base.patches import Patches
from precision_plugin.errors import PrecisionError


class Shard(NamedTuple):
    """Where one rank's piece lies in a sharded tensor. For a partial one, in its sum."""

    mesh: Any
    placements: Any
    shape: torch.Size
    stride: tuple[int, ...]
    offsets: torch.Size
    is_replica: bool
    """Whether a lower rank has the same piece."""

    @classmethod
    def of(cls, tensor: Any) -> "Shard | None":
        if not is_sharded(tensor):
            return None
        mesh, placements = tensor.device_mesh, tensor.placements
        if any(each.is_partial() for each in placements):
            from torch.distributed.tensor import DTensor, Replicate

            placements = tuple(Replicate() if each.is_partial() else each for each in placements)
            layout = {"shape": tensor.shape, "stride": tensor.stride()}
            tensor = DTensor.from_local(local(tensor), mesh, placements, **layout)
        along = zip(placements, mesh.get_coordinate(), strict=True)
        is_replica = any(placement.is_replicate() and index for placement, index in along)
        offsets = tensor.__create_chunk_list__()[0].offsets
        return cls(mesh, placements, tensor.shape, tensor.stride(), offsets, is_replica)

    def around(self, piece: Tensor) -> Tensor:
        from torch.distributed.tensor import DTensor

        whole: Tensor = DTensor.from_local(
            piece, self.mesh, self.placements, shape=self.shape, stride=self.stride
        )
        return whole


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "_local_tensor")


def local(tensor: Tensor) -> Tensor:
    """Return this rank's piece of a tensor, which for a plain tensor is all of it."""
    return getattr(tensor, "_local_tensor", tensor)


def pieces(tensor: Any) -> int:
    """Return how many different pieces the ranks hold."""
    if not is_sharded(tensor):
        return 1
    along = zip(tensor.placements, tensor.device_mesh.shape, strict=True)
    return int(math.prod(size for placement, size in along if not placement.is_replicate()))


def widen_shards(module: nn.Module, weights: Iterable[Tensor]) -> None:
    """Make these weights of an FSDP module fp32, as `module.float()` would all of them."""
    chosen = set(map(id, weights))
    module._apply(lambda tensor: tensor.float() if id(tensor) in chosen else tensor)


def is_under_fsdp(module: nn.Module) -> bool:
    """Whether FSDP looks after this module's own weights, which are shards between its calls."""
    return "_is_fsdp_managed_module" in vars(module)


def _is_tensor_parallel(module: nn.Module) -> bool:
    if "_distribute_module_applied" in vars(module):
        return True
    weights: list[Any] = [w for w in module._parameters.values() if w is not None and is_sharded(w)]
    if not is_under_fsdp(module):
        return bool(weights)
    # FSDP and HSDP shard along their mesh's last dimension. Tensor parallelism adds one after it.
    return any(not each.is_replicate() for weight in weights for each in weight.placements[:-1])


def is_a(value: object, class_name: str) -> bool:
    return any(cls.__name__ == class_name for cls in type(value).__mro__)


def ddp_around(module: nn.Module) -> nn.Module | None:
    """Return the DDP wrapper that is calling `module` right now."""
    active: Any = DistributedDataParallel._get_active_ddp_module()
    return active if active is not None and active.module is module else None


def awaits_first_backward(wrapper: Any) -> bool:
    """With `static_graph`, DDP takes the first pass through its output for the real backward."""
    return (
        getattr(wrapper, "static_graph", False)
        and not wrapper._static_graph_delay_allreduce_enqueued
    )


def collectives_so_far() -> int:
    """Count this process's collectives, to learn whether some code takes part in any."""
    return sum(collectives_by_group().values())


def collectives_by_group() -> dict[str, int]:
    """Count those that this process has begun. A group has the same name on all its ranks."""
    counts: dict[str, int] = {}
    for group, name in torch.distributed.distributed_c10d._world.pg_names.items():
        with suppress(RuntimeError):  # a back end that does not count
            counts[name] = group._get_sequence_number_for_group()  # type: ignore[attr-defined]
    return counts


class Sharding(Protocol):
    """A framework's own way to shard weights, such as ZeRO."""

    @property
    def communicates(self) -> bool:
        """Whether a forward needs the other ranks."""

    def reshard(self) -> None:
        """Drop gathered weights."""


class Wrappers:
    """The DDP wrappers, FSDP modules and tensor-parallel layers of a model."""

    def __init__(
        self, modules: Iterable[nn.Module], sharding: Mapping[nn.Module, Sharding]
    ) -> None:
        self._modules = modules = list(dict.fromkeys(modules))
        self.ddp = [module for module in modules if isinstance(module, DistributedDataParallel)]
        self.fsdp: list[Any] = [module for module in modules if hasattr(module, "_get_fsdp_state")]
        self._zero = [sharding[module] for module in modules if module in sharding]
        self._norms = [module for module in modules if isinstance(module, nn.SyncBatchNorm)]

    @cached_property
    def splits_layers(self) -> bool:
        """Whether there is tensor or sequence parallelism."""
        return any(map(_is_tensor_parallel, self._modules))

    @property
    def has_dtensors(self) -> bool:
        return bool(self.fsdp) or self.splits_layers

    @property
    def forward_may_communicate(self) -> bool:
        """A layer that is split counts even with no collective: the next one will have one."""
        training = any(norm.training for norm in self._norms)
        syncing = any(
            w.require_backward_grad_sync or w.will_sync_module_buffers() for w in self.ddp
        )
        is_sharing = self.shards_weights or self.splits_layers
        return bool(is_sharing or training or (syncing and torch.is_grad_enabled()))

    @property
    def backward_stays_on_rank(self) -> bool:
        """Whether this is inside DDP's `no_sync`, with nothing else that needs the other ranks."""
        syncing = any(wrapper.require_backward_grad_sync for wrapper in self.ddp)
        return bool(self.ddp) and not (syncing or self.fsdp or self._zero or self._norms)

    @property
    def shards_weights(self) -> bool:
        return bool(self.fsdp) or any(each.communicates for each in self._zero)

    @property
    def is_joining(self) -> bool:
        """Whether we are inside `ddp.join()`, where the ranks may take unequal numbers of steps."""
        return any(wrapper._join_config.enable for wrapper in self.ddp)

    @property
    def compute_devices(self) -> list[torch.device]:
        """Where FSDP gathers weights, whose shards may have been offloaded to the CPU."""
        return [module._get_fsdp_state()._device for module in self.fsdp]

    @property
    def gathered_dtypes(self) -> list[torch.dtype | None]:
        """What FSDP's mixed precision casts weights to."""
        return [module._get_fsdp_state()._mp_policy.param_dtype for module in self.fsdp]

    def have_fixed_dtypes(self) -> list[nn.Module]:
        """Return those whose weights may no longer be cast. FSDP's may, until its first forward."""
        started = (each for each in self.fsdp if each._get_fsdp_state()._is_root is not None)
        return [*self.ddp, *started]

    def let_fp32_cross(self, patches: Patches) -> None:
        """FSDP's mixed precision casts what enters and leaves each sharded module to half."""
        for state in {module._get_fsdp_state() for module in self.fsdp}:
            output = state._mp_policy.output_dtype
            narrows = output is not None and output.itemsize < 4
            changes = {"cast_forward_inputs": False, "output_dtype": None if narrows else output}
            patches.set(state, "_mp_policy", replace(state._mp_policy, **changes))

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        """Put off DDP's all-reduce. With `static_graph`, DDP cannot."""
        with ExitStack() as stack:
            for wrapper in self.ddp:
                if not wrapper.static_graph:
                    stack.enter_context(wrapper.no_sync())
            yield

    @contextmanager
    def without_backward(self) -> Iterator[None]:
        """Run forwards that no backward will follow, and leave DDP as they were."""
        syncs_buffers = [wrapper.require_forward_param_sync for wrapper in self.ddp]
        try:
            with self.accumulating():
                yield
        finally:
            for wrapper, flag in zip(self.ddp, syncs_buffers, strict=True):
                wrapper.require_forward_param_sync = flag

    def forget_step(self) -> None:
        """After a dropped step, DDP may still expect a backward, or count a weight as used."""
        for wrapper in self.ddp:
            if wrapper.find_unused_parameters and not wrapper.static_graph:
                wrapper.reducer._reset_state()

    def reshard(self) -> None:
        """Drop the gathered weights that a forward with no backward leaves in the modules."""
        for each in (*self.fsdp, *self._zero):
            each.reshard()

    def discard_gradients(self) -> None:
        """Drop the gradients that FSDP keeps to itself while its sync is off."""
        for module in self.fsdp:
            state = module._get_fsdp_state()
            groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
            for group in filter(None, groups):
                group._partial_reduce_output = None
                for weight in group.fsdp_params:
                    weight.unsharded_accumulated_grad = None
                    if hasattr(weight, "_unsharded_param"):
                        weight._unsharded_param.grad = None

    def reset(self, with_ddp: bool) -> None:
        """Start clean after an exception cut a pass short. DDP is reset on all ranks or none."""
        for wrapper in self.ddp if with_ddp else ():
            wrapper.require_forward_param_sync = True
            wrapper.reducer._reset_state()
        for each in self._zero:
            each.reshard()
        for module in self.fsdp:
            if module._get_fsdp_state()._is_root:
                if not hasattr(module, "reset_iter_state"):
                    raise PrecisionError(
                        "This torch cannot reset FSDP after an exception, so the step cannot be "
                        "replayed. Install torch 2.13, or `exclude` the module that raised."
                    )
                module.reset_iter_state()
