"""Save and put back the random state of cuDNN's RNNs, which torch's generator does not hold.

[Note: cuDNN's dropout state]
An RNN with dropout between its layers draws from one buffer for each device (`get_dropout_state`
in torch's cudnn/RNN.cpp). Setting the generator marks that buffer as stale, and the next such RNN
then seeds a new one from the generator. So after a plain `set_rng_state`, a replay would draw other
masks than its attempt, and the rest of the run other masks than stock.

torch shows neither the buffer nor the mark. Both are found by calling an RNN of one layer, which
asks for the buffer and has nowhere to use it.
"""

import functools
import logging
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from precision_plugin.replay import generators


def has_dropout(module: nn.Module) -> bool:
    return isinstance(module, nn.RNNBase) and module.dropout > 0 and module.num_layers > 1


def capture(rnns: Iterable[nn.Module]) -> list[Callable[[], None]]:
    """Return what puts each buffer back. Call those after the generators have been set."""
    devices = {weight.device for rnn in rnns if rnn.training for weight in rnn.parameters()}
    undos: list[Callable[[], None]] = []
    for device in (each for each in devices if each.type == "cuda"):
        state = torch.cuda.get_rng_state(device)
        buffer = _live_buffer(device)
        if not torch.equal(state, torch.cuda.get_rng_state(device)):
            torch.cuda.set_rng_state(state, device)  # it was stale, and now is so again
        elif buffer is not None:
            undos.append(functools.partial(_put_back, device, state, buffer.clone()))
    return undos


def _put_back(device: torch.device, state: Tensor, saved: Tensor) -> None:
    if (buffer := _live_buffer(device)) is not None:
        with torch.inference_mode(buffer.is_inference()):
            buffer.data.copy_(saved)  # a graph may have saved it, and would check its version
    generators.move_to(device, state)


def _live_buffer(device: torch.device) -> Tensor | None:
    """Return the buffer, which is seeded first if it is stale. None if it cannot be had."""
    try:
        return _find_buffer(device)
    except Exception:  # this runs in healthy steps, which need no buffer
        logging.getLogger("precision_plugin").debug("No cuDNN dropout state", exc_info=True)
        return None


def _find_buffer(device: torch.device) -> Tensor | None:
    with (
        _disable_current_modes(),
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast("cuda", enabled=False),
    ):
        rnn, sample = _one_layer(device)
        with _BufferFinder() as finder:
            rnn.forward(sample)
    buffer: Tensor | None = finder.buffer
    return buffer


@functools.cache
def _one_layer(device: torch.device) -> tuple[nn.RNN, Tensor]:
    # Its weights are left unset, since drawing them would move the generator.
    rnn = nn.RNN(1, 1, device="meta", dtype=torch.float32).to_empty(device=device)
    rnn.dropout = 0.5
    return rnn, torch.zeros(1, 1, 1, device=device, dtype=torch.float32)


class _BufferFinder(TorchDispatchMode):
    buffer: Tensor | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten._cudnn_rnn.default:
            self.buffer = args[-1]
        return func(*args, **kwargs or {})
