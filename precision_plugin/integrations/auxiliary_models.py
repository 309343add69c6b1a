"""The other models that a trainer holds or has prepared: a reference, a teacher, a reward model."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from precision_plugin.base.model import ModelTree, unwrap
from precision_plugin.base.parallel import is_a
from precision_plugin.base.patches import Patches
from precision_plugin.calls import ownership
from precision_plugin.drivers.user_loop.loop import UserLoop
from precision_plugin.integrations import entry, frozen_calls
from precision_plugin.integrations.accelerate import compat
from precision_plugin.numerics import masters
from precision_plugin.numerics.twins import beside_the_roots
from precision_plugin.serving.found_models import serve_unasked


def take_in_auxiliary_models(trainer: Any, loop: UserLoop, patches: Patches) -> None:
    """Let their modules be promoted, alone or as the twins of the trained model's."""
    run, prepared = loop.run, compat.prepared_models(trainer.accelerator)
    for name, held in _candidates(trainer, prepared):
        is_engine = is_a(held, "DeepSpeedEngine")
        model = unwrap(held.module if is_engine else held)
        known = {p for module in run.tree.names for p in module.parameters(recurse=False)}
        weights = set(model.parameters())
        if not weights or not weights.isdisjoint(known) or not _can_be_protected(model):
            continue
        if ownership.is_held(model):  # it has a guard of its own
            continue
        is_prepared = compat.is_prepared(held) or any(held is each for each in prepared)
        in_fp32_run = run.precision.dtype == torch.float32 and not (is_engine or is_prepared)
        if in_fp32_run and any(weight.dtype in masters.HALF for weight in weights):
            # In the run's own tree it would be widened, though it has shown no fault.
            patches.on_close(serve_unasked(model, run.settings))
            continue
        _widen_if_twin(model, run.tree)
        if is_engine or is_prepared or masters.has_masters(model):
            # It computes in the precision of the run, as it would have under Accelerate's own,
            # or with the half weights that its masters stand for.
            compat.remove_stock_autocast(model)
            entry.attach(patches, model, loop, widen=not is_engine)
        run.add_auxiliary(name, model)
        if not is_engine:
            frozen_calls.attach(patches, model, loop)


def _widen_if_twin(model: nn.Module, tree: ModelTree) -> None:
    if any(map(masters.has_masters, tree.roots.values())):
        masters.widen_twins(beside_the_roots(tree, model))


def _candidates(trainer: Any, prepared: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    for key, value in list(vars(trainer).items()):
        if isinstance(value, nn.Module):
            yield key, value
        elif isinstance(value, list | tuple) and value and isinstance(value[0], nn.Module):
            members = (each for each in enumerate(value) if isinstance(each[1], nn.Module))
            yield from ((f"{key}_{index}", model) for index, model in members)
    yield from ((f"prepared_{index}", model) for index, model in enumerate(prepared))


def _can_be_protected(model: nn.Module) -> bool:
    """What would be refused as the trained model must not stop a run as an auxiliary one."""
    refused = ("DataParallel", "FullyShardedDataParallel")
    return not any(is_a(module, name) for module in model.modules() for name in refused)
