"""The private names of torch that could stop working in silence.

If torch changed one of these, nothing would raise: a call would go unwatched, or a fault would be
blamed on the wrong module. So each has a test in `tests/base/test_torch_internals.py`, which fails
when it no longer does what is said here. Those of DDP and FSDP are in `parallel.py`. A private name
that would raise if it went away is used where it is needed.
"""

import functools
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from types import FrameType
from typing import Any

import torch
import torch._functorch.config
from torch import nn
from torch._C._dynamo import eval_frame
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_pre_hooks
from torch.overrides import (
    TorchFunctionMode,
    _get_current_function_mode_stack,
    _pop_mode,
    _push_mode,
)
from torch.utils._device import DeviceContext

# Module calls.

CALL_SLOT = "_compiled_call_impl"
"""`Module.__call__` defers to this attribute when it is set, so whatever is there takes the whole
call, with the module's hooks. torch also leaves it out of pickles and deep copies."""

MODULE_CALL = nn.Module._call_impl.__code__
"""The code of the one frame that each call of a module puts on the stack."""

AUTOGRAD_ENGINE = torch.autograd.graph._engine_run_backward.__code__
"""The code of the last frame of whoever started a backward."""


def call_impl(module: nn.Module) -> Callable[..., Any]:
    """Return what calls a module with its hooks, whatever is in its `CALL_SLOT`."""
    return module._call_impl


def owner_of(frame: FrameType) -> Any:
    """Return the `self` of a frame: the module of a `MODULE_CALL`, or the node of a backward."""
    return frame.f_locals.get("self")


# Autograd.


next_node_number: Callable[[], int] = torch._C._autograd._get_sequence_nr
"""Returns the sequence number of the next autograd node that this thread makes."""

running_node: Callable[[], Any] = torch._C._current_autograd_node
"""Returns the autograd node that this thread is running, or None."""


def in_backward() -> bool:
    """Whether this thread is running an autograd node, as when a checkpoint recomputes."""
    return running_node() is not None


def runs_only_torchs_code(node: Any) -> bool:
    """Whether an autograd node can be evaluated twice, with no code of the user's being run.

    A saved tensor with an unpack hook, as under a checkpoint, would run theirs.
    """
    name = type(node).__name__
    if getattr(torch._C._functions, name, None) is not type(node) or name == "CopySlices":
        return False
    saved = (getattr(node, key) for key in dir(node) if key.startswith("_raw_saved_"))
    return all(getattr(each, "unpack_hook", None) is None for each in saved)


def get_flag(key: str) -> bool:
    """Read a flag of this thread, which autograd hands on to the threads that run a backward."""
    return bool(torch._C._is_key_in_tls(key) and torch._C._get_obj_in_tls(key))


def set_flag(key: str, value: bool) -> None:
    if value or not hasattr(torch._C, "_remove_obj_from_tls"):
        torch._C._stash_obj_in_tls(key, value)
    else:
        torch._C._remove_obj_from_tls(key)


# The dispatcher.


def values_are_out_of_reach(device_type: str) -> bool:
    """Whether the running code is being recorded or transformed, so that no value can be read."""
    return (
        torch.compiler.is_exporting()
        or torch._C._is_tracing()
        or torch._C._functorch.peek_interpreter_stack() is not None
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
        or (device_type == "cuda" and torch.cuda.is_current_stream_capturing())
    )


def ops_as_under_no_grad() -> AbstractContextManager[Any]:
    """Under `inference_mode`, show a dispatch mode `addmm` and `_to_copy`, not `linear` and `to`.

    It is autograd's dispatch key that splits such ops up, so this puts the key back. The mode
    itself stays on: no graph is recorded, and inference tensors can be edited.
    """
    if not torch.is_inference_mode_enabled():
        return nullcontext()
    core: Any = torch._C
    included = core._dispatch_tls_local_include_set().add(core.DispatchKey.AutogradCPU)
    excluded = core._dispatch_tls_local_exclude_set().remove(core.DispatchKey.AutogradFunctionality)
    guard: AbstractContextManager[Any] = core._ForceDispatchKeyGuard(included, excluded)
    return guard


without_autocast: Callable[[], AbstractContextManager[Any]] = torch._C._DisableAutocast
"""For our own ops inside the user's autocast, whose `cat` refuses the other half type on a CPU.
Unlike `torch.autocast(enabled=False)` it covers every device, and leaves the weight cache alone."""


# Function modes.


def has_foreign_function_mode() -> bool:
    """Whether one is on, other than that of `torch.device`, which keeps to the stack's bottom."""
    return not all(isinstance(mode, DeviceContext) for mode in _get_current_function_mode_stack())


def remove_function_mode(mode: TorchFunctionMode) -> int | None:
    """Take a mode out from under any others. Return how many those were, or None if it is off."""
    stack = _get_current_function_mode_stack()
    if mode not in stack:
        return None
    above = stack[stack.index(mode) + 1 :]
    _replace_top_modes(len(above) + 1, above)
    return len(above)


def insert_function_mode(mode: TorchFunctionMode, depth: int) -> None:
    stack = _get_current_function_mode_stack()
    above = stack[max(len(stack) - depth, 0) :]
    _replace_top_modes(len(above), [mode, *above])


def _replace_top_modes(count: int, modes: list[TorchFunctionMode]) -> None:
    for _ in range(count):
        _pop_mode()
    for mode in modes:
        _push_mode(mode)


# Frames.

_LIBRARIES = tuple(f"{Path(path).parent}/" for path in (torch.__file__, Path(__file__).parent))


@functools.cache
def is_library_file(path: str) -> bool:
    """Whether a source file is torch's or ours, and so not the user's."""
    return path.startswith(_LIBRARIES)


def users_frame(frame: FrameType | None) -> FrameType | None:
    """Return the innermost frame of the user's code, from `frame` outwards."""
    while frame is not None and is_library_file(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


# The compiler.


def swap_backward_autocast(assumed: Any) -> Any:
    """Set what a graph compiled from now on assumes of its backward. Returns the old value.

    torch assumes the forward's autocast, which would put a promoted module's backward in half.
    """
    config = torch._functorch.config
    before, config.backward_pass_autocast = config.backward_pass_autocast, assumed
    return before


def never_compile_alone(*functions: Callable[..., Any]) -> None:
    """Have the compiler trace these only as a part of their callers.

    After a graph break, code that all modules share would be compiled anew for each of them, until
    the compiler gave up.
    """
    skip, usual = eval_frame._FrameAction.SKIP, eval_frame._FrameAction.DEFAULT
    for function in functions:
        strategy = eval_frame._FrameExecStrategy(skip, usual)
        eval_frame.set_code_exec_strategy(function.__code__, strategy)


def never_compile_from(function: Callable[..., Any]) -> None:
    """Have the compiler skip this function, and all that it calls."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))


def is_compiled_function(function: Any) -> bool:
    disabled = getattr(function, "_torchdynamo_disable", False)
    return hasattr(function, "_torchdynamo_orig_callable") and not disabled


# Optimizers.


def has_step_pre_hooks(optimizer: Optimizer) -> bool:
    """Whether a hook, its own or a global one, sees the gradients before its `step` does."""
    return bool(optimizer._optimizer_step_pre_hooks or _global_optimizer_pre_hooks)


def version_counters_kept(tensors: Iterable[torch.Tensor]) -> AbstractContextManager[None]:
    """Hide from autograd the edits of a block that leaves these with the values that they had."""
    counted = tuple(each for each in tensors if not each.is_inference())
    return torch.autograd.grad_mode._unsafe_preserve_version_counter(counted)
