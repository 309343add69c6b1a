"""Every private name of Accelerate's that we rely on, and the set-ups that we cannot protect."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from precision_plugin.base.patches import Patches
from precision_plugin.numerics.masters import HALF

PRIVATE_NAMES = ("_models", "_optimizers", "_schedulers")

PRECISIONS = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "no"}


def obstacle(accelerator: Any) -> str | None:
    """Return why it cannot be protected."""
    for name in PRIVATE_NAMES:
        if not hasattr(accelerator, name):
            return f"This Accelerate has no Accelerator.{name}. Upgrade precision-plugin."
    kind = accelerator.distributed_type.value
    split = getattr(accelerator, "parallelism_config", None)
    is_split_under_plugin = split and split.tp_size > 1 and kind in ("FSDP", "DEEPSPEED")
    unsupported = {
        kind: kind in ("XLA", "MEGATRON_LM"),
        "FSDP1 (set fsdp_version: 2)": kind == "FSDP" and not accelerator.is_fsdp2,
        "fp8": accelerator.state.mixed_precision == "fp8",
        "context parallelism, or Ulysses": split and split.non_data_parallel_size > split.tp_size,
        "tensor parallelism under an FSDP or DeepSpeed plugin. Have transformers shard the model, "
        "with DistributedConfig(tp_size=..., fsdp_size=...)": is_split_under_plugin,
    }
    return next(
        (f"protect() does not support {name}." for name, holds in unsupported.items() if holds),
        None,
    )


def given_dtype(accelerator: Any) -> torch.dtype:
    given = accelerator.state.mixed_precision
    return next((dtype for dtype, name in PRECISIONS.items() if name == given), torch.float32)


def is_prepared(model: Any) -> bool:
    return bool(getattr(model, "_is_accelerate_prepared", False))


def prepared_models(accelerator: Any) -> list[Any]:
    return list(accelerator._models)


def prepared_optimizers(accelerator: Any) -> list[Any]:
    return list(accelerator._optimizers)


def prepared_schedulers(accelerator: Any) -> list[Any]:
    return list(accelerator._schedulers)


def custom_objects(accelerator: Any) -> list[Any]:
    """Return what was given to `register_for_checkpointing`."""
    return list(getattr(accelerator, "_custom_objects", ()))


def load_only(patches: Patches, accelerator: Any, custom: list[Any]) -> None:
    """Keep `load_state` to the models, the optimizers and the `custom` objects."""
    lists = {"_schedulers": [], "_dataloaders": [], "_custom_objects": custom}
    for name, value in (lists | {"scaler": None, "step": accelerator.step}).items():
        patches.set(accelerator, name, value)
    for model, prepared in zip(accelerator._models, accelerator._optimizers, strict=False):
        read_moments_by_name(patches, accelerator, model, prepared)


def read_moments_by_name(patches: Patches, accelerator: Any, model: Any, prepared: Any) -> None:
    """Before 1.13 it saves FSDP2's sharded moments by name, and then asks for them by index."""
    from accelerate.utils import compare_versions

    if not accelerator.is_fsdp2 or compare_versions("accelerate", ">=", "1.13"):
        return
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
    from torch.distributed.fsdp import StateDictType

    if accelerator.state.fsdp_plugin.state_dict_type != StateDictType.FULL_STATE_DICT:
        by_name = partial(get_optimizer_state_dict, model, prepared.optimizer)
        patches.set(prepared, "state_dict", by_name)


def mix_in(patches: Patches, accelerator: Any, methods: type) -> None:
    """Put `methods` in front of those of this one object."""
    stock = type(accelerator)
    patches.set(accelerator, "__class__", type(stock.__name__, (methods, stock), {}))


def set_scaler(optimizer: Any, scaler: Any) -> None:
    """Give a prepared optimizer another scaler. It keeps the one that it was made with."""
    optimizer.__setstate__(optimizer.__getstate__() | {"scaler": scaler})


def note_skipped(accelerator: Any, optimizer: Any) -> None:
    """Accelerate takes a step for applied once `optimizer.step` has been entered."""
    _set_step_called(accelerator, optimizer, False)


def note_overflow(accelerator: Any, optimizer: Any) -> None:
    """GradScaler has a fused optimizer drop the step itself, so stock's scheduler moves on."""
    if getattr(optimizer, "_step_supports_amp_scaling", False):
        optimizer._opt_called = True  # or the scheduler would warn that it came first
        _set_step_called(accelerator, optimizer, True)


def _set_step_called(accelerator: Any, optimizer: Any, called: bool) -> None:
    for prepared in accelerator._optimizers:
        if prepared.optimizer is optimizer:
            prepared._accelerate_step_called = called


def has_stock_autocast(model: Any) -> bool:
    return "_original_forward" in vars(model)


def add_stock_autocast(accelerator: Any, model: Any) -> None:
    """Wrap a model's forward as `prepare_model` would have, had it not been protected."""
    from accelerate.utils import convert_outputs_to_fp32, get_mixed_precision_context_manager

    if accelerator.native_amp and not has_stock_autocast(model):
        autocast = get_mixed_precision_context_manager(True, accelerator.autocast_handler)
        model._original_forward = model.forward
        model.forward = convert_outputs_to_fp32(autocast(model.forward))


def remove_stock_autocast(model: Any) -> None:
    if (original := vars(model).pop("_original_forward", None)) is not None:
        del model.forward
        if model.forward != original:
            model.forward = original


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
