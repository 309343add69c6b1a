"""TF32 has the mantissa of fp16, so a reference in fp32 must turn it off."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


@contextmanager
def tf32_off() -> Iterator[None]:
    """Compute fp32 products in full, then put every switch back as it was."""
    backends: Any = torch.backends
    switches = [
        backends.cuda.matmul,
        backends.mkldnn.matmul,
        backends.cudnn.conv,
        backends.cudnn.rnn,
    ]
    before = [switch.fp32_precision for switch in switches]
    try:
        # torch has two ways to set this, and refuses to read the older once they disagree.
        older = torch.get_float32_matmul_precision(), backends.cudnn.allow_tf32
    except RuntimeError:
        older = None
    try:
        if older:
            torch.set_float32_matmul_precision("highest")
            backends.cudnn.allow_tf32 = False
        else:
            for switch in switches:
                switch.fp32_precision = "ieee"
        yield
    finally:
        if older:
            torch.set_float32_matmul_precision(older[0])
            backends.cudnn.allow_tf32 = older[1]
        for switch, precision in zip(switches, before, strict=True):
            switch.fp32_precision = precision
