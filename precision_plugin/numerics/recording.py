"""Tell when torch is recording the code that runs."""

import torch


def values_are_out_of_reach(device_type: str) -> bool:
    """Whether the call is being recorded or transformed, so that its output cannot be read."""
    return (
        torch.compiler.is_exporting()
        or torch._C._is_tracing()
        or torch._C._functorch.peek_interpreter_stack() is not None
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
        or (device_type == "cuda" and torch.cuda.is_current_stream_capturing())
    )
