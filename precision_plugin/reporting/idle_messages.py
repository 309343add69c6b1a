"""What is said when a guard protects less than the user would think."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch.optim import Optimizer

from precision_plugin.settings import DTYPE_NAMES


class Advice(NamedTuple):
    """The line to change, which depends on the entry point."""

    forward: str
    update: str


_COMPILED = "A compiled function hides the calls in it: compile the model in its place."

GUARD = Advice(
    forward=f"Put the line that calls the model inside `with guard.autocast():`.\n  {_COMPILED}",
    update="Call guard.step() in place of optimizer.step() or scaler.step(optimizer).",
)
FRAMEWORK = Advice(
    forward=f"Call the model that the framework has prepared.\n  {_COMPILED}",
    update="Step the optimizer that the framework has prepared.",
)
TORCH_LOOP = Advice(
    forward=f"Give protect() the model that the loop calls.\n  {_COMPILED}",
    update="Give protect() the optimizer whose step() the loop calls, or a list of them all.",
)

NO_STEP_THROUGH_GUARD = (
    "This Guard protects nothing: the model is being trained, but not through guard.step().\n"
    "  To keep your loop as it is, replace Guard(model, optimizer) by protect(model, optimizer)."
)
NO_BACKWARD_IN_CLOSURE = (
    "This step was not checked: its closure made no backward that reaches the protected model.\n"
    "  Call loss.backward() in the closure."
)
NOT_FOR_THE_GUARD = (
    "protect(model, optimizer) leaves the loop as it was: call {}. To hand the step to the guard, "
    "make it with Guard(model, optimizer)."
)


def found(models: Iterable[torch.nn.Module], optimizers: Iterable[Optimizer]) -> str:
    named = (
        f"{type(each).__name__} ({sum(map(_size, each.parameters())):,} weights)" for each in models
    )
    stepping = (type(each).__name__ for each in optimizers)
    return f"Protecting {' and '.join(named)}, trained by {' and '.join(stepping)}."


def _size(weight: torch.Tensor) -> int:
    return 0 if torch.nn.parameter.is_lazy(weight) else weight.numel()


def no_forward(advice: Advice) -> str:
    return (
        "The guard has seen backwards but no forward, so no module can be healed or audited.\n"
        f"  {advice.forward}"
    )


def no_update(advice: Advice) -> str:
    return (
        "The guard has seen backwards but no update, so no step can be skipped or rolled back.\n"
        f"  {advice.update}"
    )


def no_half(device_type: str) -> str:
    return (
        "The guard has seen no half arithmetic, so it only skips bad steps and rolls back.\n"
        f'  Call the model inside `with torch.autocast("{device_type}", ...):`. '
        'If fp32 is meant, say dtype="fp32".'
    )


def other_dtype(asked: torch.dtype | None, found: torch.dtype) -> str:
    name = DTYPE_NAMES[found]
    return (
        f"dtype is set to {DTYPE_NAMES.get(asked or found)}, but the loop's autocast is {name}, "
        "and that decides.\n  Change the loop's torch.autocast, or leave the setting out."
    )


def two_dtypes(first: torch.dtype, second: torch.dtype) -> str:
    return (
        f"A step that began in {DTYPE_NAMES[first]} calls the model in {DTYPE_NAMES[second]} too. "
        "Those calls cannot be healed or audited.\n  Use one dtype in each torch.autocast."
    )
