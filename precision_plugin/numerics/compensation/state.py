"""What compensation keeps in an optimizer, and how that survives `load_state_dict`."""

from collections.abc import Callable, Mapping, Set
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from precision_plugin.base import nested
from precision_plugin.base.patches import Patches
from precision_plugin.numerics.masters import weights_of

REMAINDER = "bf16_remainder"
"""In a weight's state: its next 8 bits, as int8."""
STEPS = "bf16_steps"
"""In a parameter group: the count of compensated steps, which keys the dither."""

KeepsInBf16 = Callable[[str, Tensor, Tensor], bool]
"""Given a key, its tensor and the weight: whether the optimizer alone would hold that in bf16."""


def remainder_of(weight: Tensor, state: Mapping[str, Any]) -> Tensor:
    """Return the weight's remainder, which is zero at first.

    One that was loaded before compensation began has been cast to bf16, which loses nothing.
    """
    remainder: Tensor | None = state.get(REMAINDER)
    if remainder is None or remainder.shape != weight.shape:
        return torch.zeros_like(weight, dtype=torch.int8)
    return remainder.to(weight.device, torch.int8)


def remove(optimizer: Optimizer, weight_copies: Set[str] = frozenset()) -> None:
    """Leave the optimizer's state as stock would have it."""
    for weight in weights_of([optimizer]):
        state = optimizer.state.get(weight, {})
        for key in weight_copies & state.keys():
            state[key] = state[key].to(weight.dtype)
        if state.pop(REMAINDER, None) is not None and not state:
            del optimizer.state[weight]
    for group in optimizer.param_groups:
        group.pop(STEPS, None)


def is_saved_by(optimizer: Optimizer, weight: Tensor) -> bool:
    """Whether what we add to the weight's state comes out in `state_dict()`."""
    if type(optimizer).state_dict is Optimizer.state_dict:
        return True
    marker, state = torch.zeros(1, dtype=torch.int8), optimizer.state.setdefault(weight, {})
    state["marker"] = marker
    try:
        return any(path.endswith("/marker") for path, _ in nested.named(optimizer.state_dict()))
    finally:
        del state["marker"]
        if not state:
            del optimizer.state[weight]


def load(
    optimizer: Optimizer,
    keeps_in_bf16: KeepsInBf16,
    stock_load: Callable[..., Any],
    state_dict: Mapping[str, Any],
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Load as stock does, but for its cast of every state tensor to the weight's dtype."""
    if not {"state", "param_groups"} <= state_dict.keys():
        return stock_load(state_dict, *args, **kwargs)
    saved = state_dict["state"]
    stripped = {
        index: {k: v for k, v in each.items() if k != REMAINDER} if isinstance(each, dict) else each
        for index, each in saved.items()
    }
    result = stock_load({**state_dict, "state": stripped}, *args, **kwargs)
    for group, saved_group in zip(optimizer.param_groups, state_dict["param_groups"], strict=True):
        group.setdefault(STEPS, 0)
        for weight, index in zip(group["params"], saved_group["params"], strict=True):
            if weight.dtype == torch.bfloat16 and index in saved:
                _undo_casts(weight, optimizer.state[weight], saved[index], keeps_in_bf16)
    return result


def _undo_casts(
    weight: Tensor, state: dict[str, Any], saved: Mapping[str, Any], keeps_in_bf16: KeepsInBf16
) -> None:
    for key, value in saved.items():
        if key == REMAINDER:
            state[key] = remainder_of(weight, saved)
        elif not (isinstance(value, Tensor) and keeps_in_bf16(key, value, weight)) and any(
            each.dtype == torch.bfloat16 for each in nested.tensors(state.get(key))
        ):
            state[key] = nested.map_tensors(lambda each: each.to(weight.device), value)


def accept_stock_distributed_checkpoints(patches: Patches) -> None:
    """`torch.distributed.checkpoint` loads in place, and refuses a file that lacks a key."""
    from torch.distributed.checkpoint import default_planner

    def plan(stock_plan: Callable[..., Any], wanted: Any, metadata: Any, *args: Any) -> Any:
        ours = (name for name in wanted if name.endswith((REMAINDER, STEPS)))
        absent = {name for name in ours if name not in metadata.state_dict_metadata}
        for tensor in nested.tensors([wanted[name] for name in absent]):
            tensor.zero_()
        return stock_plan({k: v for k, v in wanted.items() if k not in absent}, metadata, *args)

    patches.wrap(default_planner, "create_default_local_load_plan", plan)
