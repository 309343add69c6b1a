"""Every private name of Accelerate's that we rely on, and the set-ups that we cannot protect."""

from typing import Any

import torch

from precision_plugin.errors import SettingsError

PRIVATE_NAMES = ("_models", "_optimizers", "_schedulers")

PRECISIONS = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "no"}


def check(accelerator: Any) -> None:
    for name in PRIVATE_NAMES:
        if not hasattr(accelerator, name):
            raise SettingsError(
                f"This Accelerate has no Accelerator.{name}, which protect() needs. "
                "Upgrade precision-plugin."
            )
    kind = accelerator.distributed_type.value
    split = getattr(accelerator, "parallelism_config", None)
    refused = {
        kind: kind in ("XLA", "MEGATRON_LM"),
        "FSDP1 (set fsdp_version: 2)": kind == "FSDP" and not accelerator.is_fsdp2,
        "fp8": accelerator.state.mixed_precision == "fp8",
        "tensor, context or sequence parallelism": split and split.non_data_parallel_size > 1,
    }
    for name, applies in refused.items():
        if applies:
            raise SettingsError(f"protect() does not support {name}.")


def given_dtype(accelerator: Any) -> torch.dtype | None:
    """Accelerate says "no" when nothing was set, so that is no choice."""
    return {"fp16": torch.float16, "bf16": torch.bfloat16}.get(accelerator.state.mixed_precision)


def is_prepared(model: Any) -> bool:
    return bool(getattr(model, "_is_accelerate_prepared", False))


def has_prepared_any(accelerator: Any) -> bool:
    return bool(accelerator._models or accelerator._optimizers)
