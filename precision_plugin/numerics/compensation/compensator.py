"""Compensation for one optimizer, through its step hooks.

Hooks are reached however `step` was wrapped, and whoever kept a reference to it. The hook before
the step updates all the pieces but the last, unobserved. It leaves the last to the real call, so
the user's hooks and schedulers see one step.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from precision_plugin.base.meshes import cut_like
from precision_plugin.base.parallel import is_a, is_sharded, local, pieces
from precision_plugin.base.patches import Patches
from precision_plugin.base.ranks import Ranks
from precision_plugin.numerics.compensation import adam, rounding, state
from precision_plugin.numerics.compensation.slices import step_in_slices
from precision_plugin.numerics.compensation.stepping import holding_only, step_unobserved
from precision_plugin.numerics.compensation.tensors import widened
from precision_plugin.numerics.compensation.traits import Split, Traits
from precision_plugin.numerics.finite import is_plain
from precision_plugin.numerics.masters import weights_of

WIDENED_BYTES = 24
"""For each element: an fp32 weight, a gradient, two moments and the optimizer's two temporaries."""

_HOOK_ID = -2
_PIECES = 160
"""So that one piece, at `WIDENED_BYTES` an element, takes under a tenth of the weights' bytes."""
_SMALLEST_PIECE = 2**14
_LARGEST_PIECE_ON_CPU = 2**17
"""It stays in the cache."""

_Call = tuple[tuple[Any, ...], dict[str, Any]]


def bf16_weights(optimizer: Optimizer) -> list[Tensor]:
    return [p for p in weights_of([optimizer]) if p.dtype == torch.bfloat16 and p.requires_grad]


def obstacle(optimizer: Optimizer) -> str | None:
    """Say why this optimizer cannot be compensated, if it cannot."""
    name, weights = type(optimizer).__name__, bf16_weights(optimizer)
    if is_a(optimizer, "ZeroRedundancyOptimizer"):
        return f"{name} keeps its state in another optimizer"
    has_hooks = "_optimizer_step_pre_hooks" in vars(optimizer)
    if not (has_hooks and getattr(type(optimizer).step, "hooked", False)):
        return f"{name} has no step hooks, since it does not call Optimizer.__init__"
    if any(group.get("differentiable") for group in optimizer.param_groups):
        return f"{name} is differentiable, and rounding is not"
    for weight in weights:
        if not (weight.is_meta or is_plain(local(weight)) or torch.nn.parameter.is_lazy(weight)):
            return f"a weight is a {type(local(weight)).__name__}, not a plain tensor"
    if weights and not state.is_saved_by(optimizer, weights[0]):
        return f"{name}.state_dict() leaves out its own state, where the compensation is kept"
    return None


def piece_size(weights: Sequence[Tensor]) -> int:
    """Return how many elements to widen at once. All ranks get the same answer."""
    size = max(sum(p.numel() // pieces(p) for p in weights) // _PIECES, _SMALLEST_PIECE)
    return min(size, _LARGEST_PIECE_ON_CPU) if weights[0].is_cpu else size


class Compensator:
    """Makes each step of one optimizer update its bf16 weights in fp32, until `close`."""

    def __init__(self, optimizer: Optimizer, traits: Traits, ranks: Ranks) -> None:
        self.optimizer, self._traits, self._ranks = optimizer, traits, ranks
        self._last_piece = ExitStack()
        self._open_call: dict[str, Any] | None = None
        """The keywords of the step in progress, by which its second hook knows it."""
        self._before: Any = optimizer._optimizer_step_pre_hooks
        self._after: Any = optimizer._optimizer_step_post_hooks
        earlier: Any = self._before.get(_HOOK_ID)
        if earlier is not None:  # a guard that was left open
            earlier.__self__.detach()
        self._patches = patches = Patches()
        for hooks, hook in ((self._before, self._begin), (self._after, self._end)):
            hooks[_HOOK_ID] = hook
            patches.on_close(hooks.pop, _HOOK_ID)
        load = partial(state.load, optimizer, traits.keeps_in_bf16)
        patches.wrap(optimizer, "load_state_dict", load)
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            patches.share(state.accept_stock_distributed_checkpoints)
        self._attached = True

    def detach(self) -> None:
        self._attached = False
        self._patches.close()

    def close(self) -> None:
        if self._attached:
            self.detach()
            state.remove(self.optimizer, self._traits.weight_copies)

    @contextmanager
    def stepping(self) -> Iterator[None]:
        """Around a step: be the innermost hooks, and leave nothing widened if it raises."""
        if self._attached:
            self._before.move_to_end(_HOOK_ID)
            self._after.move_to_end(_HOOK_ID, last=False)
        try:
            yield
        finally:
            self._finish()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _begin(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Call | None:
        if self._open_call is not None:  # the hooks run again where a step calls its parent's
            return None
        args, kwargs = _with_closure_run(args, kwargs)
        with torch.inference_mode(False), torch.no_grad(), ExitStack() as stack:
            self._step_all_but_last(stack, args[1:], kwargs)
            self._last_piece, self._open_call = stack.pop_all(), kwargs
        return args, kwargs

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _end(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if kwargs is self._open_call:
            self._finish()

    def _finish(self) -> None:
        self._open_call = None
        with torch.inference_mode(False), torch.no_grad():
            self._last_piece.close()

    def _step_all_but_last(
        self, stack: ExitStack, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> None:
        """Leave the optimizer, until `stack` closes, with only what is still to be updated."""
        optimizer, split = self.optimizer, self._traits.split
        weights, dithers = self._count_step()
        if not weights:
            return
        for weight in filter(is_sharded, weights):
            if (grad := weight.grad) is not None:
                stack.callback(setattr, weight, "grad", grad)
                weight.grad = cut_like(grad, weight)
        widen = partial(
            widened, optimizer, dithers=dithers, keeps_in_bf16=self._traits.keeps_in_bf16
        )
        if split is Split.NONE:
            stack.enter_context(widen(weights))
            return
        limit = piece_size(weights)
        if split is Split.ELEMENT:
            weights = self._step_dense(weights, dithers, limit)
        *early, last = _in_pieces(weights, limit)
        for piece in early:
            with widen(piece), holding_only(optimizer, {id(p): p for p in piece}):
                step_unobserved(optimizer, args, kwargs)
        others = (p for p in weights_of([optimizer]) if id(p) not in dithers)
        stack.enter_context(widen(last))
        stack.enter_context(holding_only(optimizer, {id(p): p for p in (*last, *others)}))

    def _count_step(self) -> tuple[list[Tensor], dict[int, int]]:
        """Return the bf16 weights to update, and the dither of each by its `id`."""
        weights: list[Tensor] = []
        dithers: dict[int, int] = {}
        for group in self.optimizer.param_groups:
            found = [p for p in group["params"] if p.dtype == torch.bfloat16]
            # One that is stepped whole may also read or move the weights that have no gradient.
            idle = self._traits.split is Split.NONE and any(p.grad is not None for p in found)
            if found := [p for p in found if p.grad is not None or (idle and p.requires_grad)]:
                group[state.STEPS] = group.get(state.STEPS, 0) + 1
                weights += found
                dithers |= dict.fromkeys(map(id, found), rounding.dither_at(group[state.STEPS]))
        return weights, dithers

    def _step_dense(
        self, weights: list[Tensor], dithers: dict[int, int], limit: int
    ) -> list[Tensor]:
        """Update the weights whose gradients are dense, and return the others."""
        sparse = [p for p in weights if p.grad is not None and p.grad.is_sparse]
        dense = [p for p in weights if p.grad is not None and not p.grad.is_sparse]
        if (kernel := self._kernel) is not None and dense:
            dense = adam.step(kernel, self.optimizer, dense, dithers)
        step_in_slices(self.optimizer, dense, dithers, limit)
        return sparse

    @cached_property
    def _kernel(self) -> adam.Kernel | None:
        """It rounds differently from torch's own code, so all ranks use it or none."""
        weights = bf16_weights(self.optimizer)
        if not weights or not adam.applies_to(self.optimizer, weights):
            return None
        kernel = adam.kernel_for(weights[0].device)
        return kernel if self._ranks.all(kernel is not None) else None


def _in_pieces(weights: Sequence[Tensor], limit: int) -> list[list[Tensor]]:
    """Group whole tensors up to `limit` elements. There is always one group, if an empty one."""
    groups: list[list[Tensor]] = [[]]
    size = 0
    for weight in weights:
        count = weight.numel() // pieces(weight)
        if groups[-1] and size + count > limit:
            groups.append([])
            size = 0
        groups[-1].append(weight)
        size += count
    return groups


def _with_closure_run(args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Call:
    """Run the closure now, on the bf16 weights, and give the step one that returns its loss."""
    positional = len(args) > 1 and callable(args[1])
    if (closure := args[1] if positional else kwargs.get("closure")) is None:
        return args, dict(kwargs)
    with torch.enable_grad():
        loss = closure()
    if positional:
        return (args[0], lambda: loss, *args[2:]), dict(kwargs)
    return args, kwargs | {"closure": lambda: loss}
