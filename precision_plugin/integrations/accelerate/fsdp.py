"""What must change in how Accelerate sets up FSDP2."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from precision_plugin.base.patches import Patches
from precision_plugin.numerics.masters import HALF

_POLICY_DTYPES = ("param_dtype", "reduce_dtype", "output_dtype")


@contextmanager
def sharding_as_loaded(accelerator: Any, dtype: torch.dtype) -> Iterator[None]:
    """Have half weights sharded in half, and gathered in the run's `dtype` if in half at all.

    Accelerate would upcast the whole model on each rank, unless its `mixed_precision` is "no".
    """
    plugin = accelerator.state.fsdp_plugin
    with Patches() as patches:
        patches.set(type(accelerator), "mixed_precision", "no")  # the class is its own
        if (policy := plugin.mixed_precision_policy) is not None:
            halves = (name for name in _POLICY_DTYPES if getattr(policy, name) in HALF)
            policy = replace(policy, **dict.fromkeys(halves, dtype))
            patches.set(plugin, "mixed_precision_policy", policy)
        yield
