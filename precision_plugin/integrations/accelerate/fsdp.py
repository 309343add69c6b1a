"""What Accelerate's FSDP2 means for master weights."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import nn

from precision_plugin.numerics.device_memory import STAYS, Placement
from precision_plugin.numerics.masters import half_trainable
from precision_plugin.parallel import is_a
from precision_plugin.patches import Patches


def placement(accelerator: Any) -> Placement:
    if is_a(accelerator.state.fsdp_plugin.cpu_offload, "CPUOffloadPolicy"):
        return STAYS
    split = getattr(accelerator, "parallelism_config", None)
    replicas = split.dp_replicate_size if split else 1
    return Placement(accelerator.device, accelerator.num_processes // replicas)


@contextmanager
def keeping_bf16(accelerator: Any, models: Sequence[nn.Module]) -> Iterator[None]:
    """Accelerate upcasts the weights that it shards, unless its `mixed_precision` is "no"."""
    with Patches() as patches:
        if any(half_trainable(model.parameters()) for model in models):
            patches.set(type(accelerator), "mixed_precision", "no")  # the class is its own
        yield
