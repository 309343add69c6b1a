"""TF32 has the mantissa of fp16, so a reference in fp32 must turn it off."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch


def tf32_may_be_on(device: torch.device) -> bool:
    """cuDNN has it on by default. A CPU has it, or bf16 in its place, only when asked."""
    backends: Any = torch.backends
    switches = backends.cuda.matmul, backends.mkldnn.matmul, backends.mkldnn.conv
    return device.type != "cpu" or any(each.fp32_precision in ("tf32", "bf16") for each in switches)


@contextmanager
def tf32_off() -> Iterator[None]:
    """Compute fp32 products in full, then put every switch back as it was.

    A switch that is not set shows its parent's value. So parents go first, and only a switch that
    does not follow its parent is touched.
    """
    backends: Any = torch.backends
    products = backends.cuda.matmul, backends.mkldnn.matmul
    with ExitStack() as undo:
        # torch has an older way to set the products, and refuses to read it once the two disagree.
        with suppress(RuntimeError):
            if (older := torch.get_float32_matmul_precision()) != "highest":
                for switch in products:
                    undo.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
                undo.callback(torch.set_float32_matmul_precision, older)
                torch.set_float32_matmul_precision("highest")
        cudnn = backends.cudnn
        for switch in (backends, cudnn, *products, cudnn.conv, cudnn.rnn):
            if switch.fp32_precision != "ieee":
                undo.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
                switch.fp32_precision = "ieee"
        yield
