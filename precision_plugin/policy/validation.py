"""Before step one, refuse a run that would go wrong."""

import inspect
import warnings
from collections.abc import Sequence

import torch
from torch import nn
from torch.optim import Optimizer

from precision_plugin.base import meshes
from precision_plugin.base.model import ModelTree
from precision_plugin.base.parallel import is_a, is_sharded
from precision_plugin.base.ranks import Ranks, process_rank
from precision_plugin.errors import SettingsError
from precision_plugin.numerics import masters
from precision_plugin.policy import master_weights
from precision_plugin.settings import Settings

_REFUSED = {
    "FullyShardedDataParallel": "FSDP1 (FullyShardedDataParallel) is not supported: its flat "
    "parameters have no module to promote. Use FSDP2: torch.distributed.fsdp.fully_shard.",
    "DeepSpeedEngine": "For a DeepSpeed engine, call protect(engine).",
}
_PIPELINE = "Pipeline parallelism is not supported. Use FSDP2 or tensor parallelism."


def check_model(tree: ModelTree, settings: Settings) -> None:
    master_weights.check_wrapped(tree, settings)
    if tree.wrappers.splits_layers:
        _check_mesh(tree, settings)
    for name, module in tree.modules.items():
        if "make_graphed_callables" in getattr(vars(module).get("forward"), "__qualname__", ""):
            warnings.warn(
                f"{name or 'The model'} replays a CUDA graph, so nothing in it can be promoted or "
                'audited. torch.compile(model, mode="reduce-overhead") has no such limit.',
                stacklevel=2,
            )
        if isinstance(module, nn.DataParallel) and len(module.device_ids) > 1:
            raise SettingsError(
                "nn.DataParallel is not supported on several GPUs: its replicas would call the "
                "original's forward, on the wrong one. Use DistributedDataParallel, and launch "
                "with `torchrun --nproc-per-node=gpu train.py`."
            )
    for cls in {type(module) for module in tree.names}:
        for kind in cls.__mro__:
            if kind.__name__ in _REFUSED:
                raise SettingsError(_REFUSED[kind.__name__])


def other_parallelism(model: nn.Module) -> str | None:
    """Say why a model that transformers has spread over the ranks cannot be protected."""
    split = getattr(getattr(model, "config", None), "distributed_config", None)
    if (getattr(split, "pp_size", None) or 1) > 1:
        return _PIPELINE
    if getattr(split, "enable_expert_parallel", False):
        return "Expert parallelism is not supported. Use FSDP2 or tensor parallelism."
    return None


def _check_mesh(tree: ModelTree, settings: Settings) -> None:
    if (reason := next(filter(None, map(other_parallelism, tree.names)), None)) is not None:
        raise SettingsError(reason)
    if any(tree.wrappers_in(wrapper).splits_layers for wrapper in tree.wrappers.ddp):
        raise SettingsError(
            "Tensor parallelism inside DistributedDataParallel is not supported. Use FSDP2 for the "
            "other dimension of the mesh: torch.distributed.fsdp.fully_shard."
        )
    for name, weight in tree.parameters.items() if settings.checkpoint_dir is not None else ():
        if is_sharded(weight) and meshes.is_interleaved(weight):
            raise SettingsError(
                f"{name} cannot be saved in checkpoint_dir, since each rank holds several blocks "
                "of it. Leave that out and save the model yourself."
            )


def check_ranks(tree: ModelTree, settings: Settings, ranks: Ranks) -> None:
    """Paths are left out: one folder may have another path on another node."""
    _check_same_model(tree, ranks)
    own = vars(settings) | {"log_dir": None, "source": None}
    own["checkpoint_dir"] = settings.checkpoint_dir and "set"
    own["plan"] = settings.plan and "set"
    first, *others = ranks.gather({name: repr(value) for name, value in own.items()})
    for rank, theirs in enumerate(others, start=1):
        for name in first:
            if theirs[name] != first[name]:
                raise SettingsError(
                    f"Every rank needs the same settings, but {name} is {first[name]} on rank 0 "
                    f"and {theirs[name]} on rank {rank}."
                )


def _check_same_model(tree: ModelTree, ranks: Ranks) -> None:
    """The stages of a pipeline have different weights, and cannot replay a step together."""
    if ranks.all(not tree.wrappers.splits_layers):
        return
    own = list(tree.parameters)
    if not ranks.all(own == ranks.broadcast_object(own)):
        raise SettingsError(f"The ranks hold different layers of the model. {_PIPELINE}")


def check_optimizer(optimizer: object) -> None:
    if not isinstance(optimizer, Optimizer):
        raise SettingsError(f"The optimizer must be a torch Optimizer, not {optimizer!r}.")


def needs_closure(optimizer: Optimizer) -> bool:
    """Whether its `step` must be given the means to compute the loss, as that of LBFGS must."""
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is inspect.Parameter.empty


def evaluates_again(optimizer: Optimizer) -> bool:
    """Whether it may move the weights and then want another backward, all in one update."""
    return needs_closure(optimizer) or hasattr(optimizer, "second_step")  # SAM, stepped by hand


def check_needs_no_closure(optimizer: Optimizer) -> None:
    """For a loop that has no closure to give."""
    if needs_closure(optimizer):
        raise SettingsError(
            f"{type(optimizer).__name__} cannot be used here: its step needs a closure. Use it "
            "through Lightning, Fabric or Accelerate, which pass one."
        )


def check_step(tree: ModelTree, settings: Settings, ranks: Ranks) -> None:
    """Refuse what shows only once a step begins."""
    if ranks.size == 1 and not settings.alone and process_rank() is not None:
        raise SettingsError("Make the guard after init_process_group, so that the ranks agree.")
    if tree.wrappers.ddp and tree.wrappers.is_joining:
        raise SettingsError(
            "Uneven inputs, with DistributedDataParallel.join() or join_uneven_inputs(), are not "
            "supported: every rank must take part in the verdict on each step. Give the ranks the "
            "same number of batches, as DistributedSampler does."
        )
    if tree.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise SettingsError(
            "A protected step cannot be captured in a CUDA graph, since it reads its loss on the "
            'host. Graph the model alone, with torch.compile(model, mode="reduce-overhead").'
        )


def _check_sharded_optimizer(optimizer: Optimizer, settings: Settings) -> None:
    if settings.checkpoint_dir is not None:
        raise SettingsError(
            "ZeroRedundancyOptimizer cannot be saved in checkpoint_dir. Leave that out and save it "
            "yourself, or use FSDP2."
        )
    if getattr(optimizer, "_overlap_with_ddp", False):
        raise SettingsError(
            "With overlap_with_ddp, ZeroRedundancyOptimizer updates the weights during the "
            "backward, before the gradients can be unscaled and checked. Turn that off."
        )


def check_optimizers(optimizers: Sequence[Optimizer], tree: ModelTree, settings: Settings) -> None:
    for optimizer in optimizers:
        check_optimizer(optimizer)
        if is_a(optimizer, "ZeroRedundancyOptimizer"):
            _check_sharded_optimizer(optimizer, settings)
    trainable = {p for p in tree.parameters.values() if p.requires_grad}
    # With a frozen model the optimizer may well hold something else, such as a soft prompt.
    if optimizers and trainable and trainable.isdisjoint(masters.weights_of(optimizers)):
        raise SettingsError(
            "The optimizer holds none of the model's trainable parameters. Was it built for "
            "another copy? If the model is not meant to train, call model.requires_grad_(False)."
        )
