"""What is said of a model that is protected with no optimizer."""

from collections.abc import Sequence

import torch

from precision_plugin.settings import DTYPE_NAMES

_NAMED = 5

TRAINED_WITHOUT_GUARD = (
    "A backward has reached trainable weights that were protected with no optimizer.\n"
    "  Their forward is healed, but there is no loss scaling, no master weights and no rollback.\n"
    "  To train them, use Guard(model, optimizer). If they are frozen: model.requires_grad_(False)"
)
NO_OPTIMIZER = (
    "This guard has no optimizer, so call the model as usual. To keep its promotions, use "
    "guard.save_plan(path). To train, use Guard(model, optimizer)."
)
IN_TRAINING = (
    "This model is already protected for training, and its calls are healed by that guard. "
    "To serve it, call guard.save_plan(path) and guard.close(), then protect(model, plan=path)."
)
SHARDED = (
    "A model with sharded weights cannot be healed by one rank alone. Give it a saved plan with "
    "heal=False and audit=False, or prepare it with the protected Accelerator."
)
SCRIPTED = "A TorchScript model has no modules to promote. Protect the model that it was made from."


def other_dtype(asked: torch.dtype, found: torch.dtype) -> str:
    return (
        f'dtype="{DTYPE_NAMES[asked]}" was given, but the weights are {DTYPE_NAMES[found]}, and '
        f"with no optimizer they stay so. Leave dtype out, or call model.to({asked}) first."
    )


def unused_settings(names: Sequence[str]) -> str:
    return f"With no optimizer, these settings have no effect: {', '.join(names)}."


def non_finite_weights(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMED:,} more" if len(names) > _NAMED else ""
    return (
        f"These weights already hold infinity or NaN: {', '.join(names[:_NAMED])}{more}.\n"
        "  A cast to fp16 does that to values over 65,504, and no promotion brings them back.\n"
        "  Load the model again in bf16, or leave those modules in fp32 and `exclude` them."
    )


def not_healed(cause: str, raised: bool) -> str:
    sequel = "its exception was raised" if raised else "its output was returned as it is"
    return f"{cause}\n  The call was not healed, and {sequel}."


def inside_compiled_function(model: str) -> str:
    return (
        f"A compiled function calls a protected {model}. Its promotions apply there, but its "
        "output is not checked.\n  To have it healed, compile the model in the function's place."
    )


def without_exclude(text: str) -> str:
    """No rule of `exclude` can name a model that is not part of the run."""
    return text.partition("\n  To start that way: exclude")[0]
