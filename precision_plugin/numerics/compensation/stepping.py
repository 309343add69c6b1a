"""Let an optimizer step only some of its weights."""

import importlib
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from precision_plugin.base.patches import Patches

_TORCH = importlib.import_module("torch.optim.optimizer")  # torch.optim deletes this attribute


@contextmanager
def holding_only(optimizer: Optimizer, tensors: Mapping[int, Tensor]) -> Iterator[None]:
    """Leave in the groups only `tensors`, each in place of the weight whose `id` is its key."""
    before: list[dict[str, Any]] = [
        {key: group[key] for key in ("params", "param_names") if key in group}
        for group in optimizer.param_groups
    ]
    try:
        for group in optimizer.param_groups:
            weights = group["params"]
            places = [index for index, weight in enumerate(weights) if id(weight) in tensors]
            group["params"] = [tensors[id(weights[index])] for index in places]
            if len(names := group.get("param_names", ())) == len(weights) > 0:
                group["param_names"] = [names[index] for index in places]
        yield
    finally:
        for group, lists in zip(optimizer.param_groups, before, strict=False):
            group.update(lists)


def step_unobserved(optimizer: Optimizer, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """Step, unseen by hooks and by whatever wraps this optimizer's method, such as a scheduler."""
    with Patches() as patches:
        for when in ("pre", "post"):
            patches.set(optimizer, f"_optimizer_step_{when}_hooks", OrderedDict())
            patches.set(_TORCH, f"_global_optimizer_{when}_hooks", OrderedDict())
        type(optimizer).step(optimizer, *args, **kwargs)
