"""Give half trainable weights fp32 masters, or say why they stay as they are."""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

from precision_plugin.errors import SettingsError
from precision_plugin.model import ModelTree
from precision_plugin.numerics import masters
from precision_plugin.reporting.incidents import IncidentLog
from precision_plugin.settings import Settings


def prepare(
    tree: ModelTree,
    settings: Settings,
    log: IncidentLog,
    step: int = 0,
    optimizers: Sequence[Optimizer] = (),
) -> None:
    """Call before a framework wraps the model, and again once there are optimizers."""
    weights = masters.half_trainable(
        dict.fromkeys([*tree.parameters.values(), *masters.weights_of(optimizers)])
    )
    if not settings.master_weights:
        return _keep_half(weights, "master_weights=False")
    masters.refuse_wrapped(tree, weights)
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
