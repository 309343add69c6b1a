"""The shadow of the backward of a cuDNN RNN.

Autocast runs these RNNs in fp16 even when it is asked for bf16 (torch's AutocastRNN.cpp). A bf16
run has no loss scale, so their gradients can vanish.

The backward cannot run in fp32, since it reads a workspace that the forward laid out for half. But
it is linear in the gradients that it is given. So it runs again in half, with those scaled up, and
its results are scaled back in fp32. That also keeps the real run's dropout masks.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.linalg import vector_norm

_UPSTREAM = ("grad_output", "grad_hy", "grad_cy")
_SCALED_NORM = 16.0
"""Each value is then well above fp16's smallest, and a sum over a million positions still fits."""
_LARGEST_SCALE = 2.0**100


def shadow_rnn_backward(
    func: Any, named: dict[str, Any], read: Callable[[Tensor], Tensor]
) -> list[Tensor | None]:
    """Return the shadows of `gradients_in` the result. Call this before the real op."""
    given = {name: read(named[name]) for name in _UPSTREAM if named[name] is not None}
    if named["output"].dtype != torch.float16 or not given:
        return []
    norm = vector_norm(torch.stack([vector_norm(each) for each in given.values()]))
    scale = (_SCALED_NORM / norm).clamp(1, _LARGEST_SCALE).log2().floor().exp2()
    scaled = {name: (each * scale).half() for name, each in given.items()}
    result = func(**named | scaled | {"reserve": named["reserve"].clone()})  # it writes to that
    return [None if each is None else each.float() / scale for each in gradients_in(result)]


def gradients_in(result: tuple[Any, ...]) -> list[Tensor | None]:
    """Return one tensor for each storage. The weights' gradients are often views of one buffer."""
    *for_inputs, for_weights = result
    by_storage = {each.untyped_storage()._cdata: each for each in for_weights if each is not None}
    buffers = [
        each.as_strided((each.untyped_storage().nbytes() // each.element_size(),), (1,), 0)
        for each in by_storage.values()
    ]
    return [*for_inputs, *buffers]
