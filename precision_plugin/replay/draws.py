"""Give every replay the same random numbers, whatever the dtype.

Restoring the generator is not enough. CUDA's dropout kernel draws one mask for a half tensor and
another for an fp32 one, so a promotion could seem to work only because the large value was dropped.

So the masks are recorded and used again. That cannot be done inside a fused attention kernel.
"""

from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from precision_plugin.replay.dispatch import OpMode, run_as_asked
from precision_plugin.replay.generators import move_to, state_of

aten = torch.ops.aten

# Ops whose draw does not depend on the values of a tensor, which may have been NaN when recorded.
_RECORDED = {
    aten.native_dropout.default,
    aten.bernoulli.p,
    aten.bernoulli_.float,
    aten.exponential_.default,
    aten.normal_.default,
    aten.uniform_.default,
    aten.rand.default,
    aten.rand_like.default,
    aten.randn.default,
    aten.randn_like.default,
}


class _Draw(NamedTuple):
    """What one random op drew, and the generator's state after it."""

    values: Tensor
    state_after: Tensor


class RngReplay:
    """Records the draws of the first run in host memory, and hands them to each later run."""

    def __init__(self) -> None:
        self._recorded: dict[Any, list[_Draw]] = defaultdict(list)

    @contextmanager
    def reused(self) -> Iterator[None]:
        with _Reuse(self._recorded):
            yield


class _Reuse(OpMode):
    """Replaces what each random op draws by what was recorded."""

    def __init__(self, recorded: dict[Any, list[_Draw]]) -> None:
        super().__init__()
        self.recorded = recorded
        self.unused = defaultdict(deque, {key: deque(draws) for key, draws in recorded.items()})
        # Activation checkpointing repeats a draw from the same generator state.
        self.by_state: dict[Any, _Draw] = {}

    def on_op(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func not in _RECORDED or kwargs.get("generator") is not None:
            return run_as_asked(func, args, kwargs)
        sample = args[0] if isinstance(args[0], Tensor) else None
        device = torch.device(kwargs.get("device") or getattr(sample, "device", "cpu"))
        state = bytes(state_of(device).tolist())
        result = func(*args, **kwargs)
        is_dropout = func is aten.native_dropout.default
        drawn = result[1] if is_dropout else result
        key = func, drawn.shape, device
        if (key, state) not in self.by_state:
            if not self.unused[key]:
                self.recorded[key].append(_Draw(drawn.to("cpu", copy=True), state_of(device)))
                self.unused[key].append(self.recorded[key][-1])
            self.by_state[key, state] = self.unused[key].popleft()
        draw = self.by_state[key, state]
        move_to(device, draw.state_after)
        drawn.copy_(draw.values)
        if is_dropout and args[1] < 1 and args[2] is not False:
            result[0].copy_(args[0] * drawn * (1 / (1 - args[1])))
        return result
