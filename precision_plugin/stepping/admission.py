"""Before step one: refuse what cannot be protected, and give the rest fp32 master weights."""

import inspect
import warnings
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer

from precision_plugin.errors import SettingsError
from precision_plugin.model import ModelTree
from precision_plugin.numerics import masters
from precision_plugin.reporting.incidents import IncidentLog
from precision_plugin.settings import Settings


def check_model(tree: ModelTree) -> None:
    masters.refuse_wrapped(tree, masters.half_trainable(tree.parameters.values()))
    for module in tree.names:
        if isinstance(module, nn.DataParallel):
            raise SettingsError(
                "nn.DataParallel is not supported: its replicas would call the original's "
                "forward, on the wrong GPU. Pass model.module and launch with "
                "`CUDA_VISIBLE_DEVICES=0 python train.py`. (`torchrun` with more than one process "
                "is not supported in this version either.)"
            )
        kinds = {cls.__name__ for cls in type(module).__mro__}
        if sharded := kinds & {"FullyShardedDataParallel", "FSDPModule", "DeepSpeedEngine"}:
            raise SettingsError(f"{sharded.pop()} is not supported in this version.")
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        check_world_size(torch.distributed.get_world_size())


def check_world_size(processes: int) -> None:
    if processes > 1:
        raise SettingsError(
            f"This run has {processes} processes, and this version protects only one: a replay "
            "on one rank would hang the others. Train on one device."
        )


def check_optimizer(optimizer: object) -> None:
    if not isinstance(optimizer, Optimizer):
        raise SettingsError(f"The optimizer must be a torch Optimizer, not {optimizer!r}.")
    name = type(optimizer).__name__
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    if isinstance(optimizer, LBFGS) or (closure and closure.default is inspect.Parameter.empty):
        raise SettingsError(
            f"{name} cannot be used: it computes the loss again inside its step, where the "
            "gradients cannot be unscaled or checked. Use a first-order optimizer."
        )


def check_optimizers(optimizers: Sequence[Optimizer], tree: ModelTree) -> None:
    for optimizer in optimizers:
        check_optimizer(optimizer)
    trainable = {p for p in tree.parameters.values() if p.requires_grad}
    # With a frozen model the optimizer may well hold something else, such as a soft prompt.
    if optimizers and trainable and trainable.isdisjoint(_weights_of(optimizers)):
        raise SettingsError(
            "The optimizer holds none of the model's trainable parameters. Was it built for "
            "another copy? If the model is not meant to train, call model.requires_grad_(False)."
        )


def make_masters(
    tree: ModelTree,
    settings: Settings,
    log: IncidentLog,
    step: int = 0,
    optimizers: Sequence[Optimizer] = (),
) -> None:
    """Upcast half trainable weights, or say why they stay as they are."""
    weights = masters.half_trainable(
        dict.fromkeys([*tree.parameters.values(), *_weights_of(optimizers)])
    )
    masters.refuse_wrapped(tree, weights)
    if not settings.master_weights:
        return _keep_half(weights, "master_weights=False")
    if not masters.fits(weights, optimizers):
        return _keep_half(weights, "fp32 master weights would not fit on the GPU")
    buffers = masters.half_buffers(tree)
    if weights or buffers:
        masters.widen([*weights, *buffers], optimizers)
        count = sum(p.numel() for p in weights)
        log.record(
            step,
            "upcast",
            f"{count:,} trainable weights and {len(buffers)} buffers were in half precision, "
            "where an optimizer's small updates are lost.\n"
            f"  They are now fp32, which takes {2 * count / 2**20:,.1f} MiB more, and as much "
            "again for the gradients and for each optimizer moment.",
        )
    return None


def _weights_of(optimizers: Sequence[Optimizer]) -> list[Tensor]:
    return [p for each in optimizers for group in each.param_groups for p in group["params"]]


def _keep_half(weights: Sequence[Tensor], reason: str) -> None:
    if any(p.dtype == torch.float16 for p in weights):
        raise SettingsError(
            f"The trainable weights are fp16 and {reason}. An optimizer cannot train them: its "
            "epsilon and squared gradients round to zero. Allow master_weights, load the model in "
            "bf16, or train an adapter over a frozen base."
        )
    if weights:
        warnings.warn(
            f"The trainable weights stay in bf16 because {reason}. Updates below 0.4% of a weight "
            "will be rounded away.",
            stacklevel=2,
        )
