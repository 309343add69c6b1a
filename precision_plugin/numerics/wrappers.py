"""What is attached to a module to change the precision that it runs in.

Inside an fp32 region, autocast is off and its dtype is set to float32 as a mark. Keeping the mark
in autocast's own state matters: activation checkpointing saves that state and restores it for the
recomputation, on whichever thread runs it. With autocast off and no mark, the model is being used
outside mixed precision, and the wrappers step aside.

Each wrapper is an object that holds its module, not a closure, so that `deepcopy` and pickle give
the copy a wrapper of its own. `torch.compile` traces all of this, and must find nothing in it that
differs between two wrappers that do the same.
"""

import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from inspect import Parameter, signature
from types import MethodType
from typing import Any, Self

import torch
from torch import Tensor, nn

from precision_plugin.base import stand_ins
from precision_plugin.base.nested import map_tensors
from precision_plugin.base.stand_ins import StandIn, forward_key
from precision_plugin.errors import PrecisionError
from precision_plugin.numerics import quantised
from precision_plugin.numerics.fixed_casts import NoHalfCasts
from precision_plugin.numerics.fp32_copies import Fp32Copies
from precision_plugin.numerics.masters import HALF

ALL_HALF = torch.float64
"""The mark of a model that computes in half because its weights are half.

It goes in the CPU's autocast state, where a model's own `torch.autocast("cuda")` does not find it.
"""

HOOK_ID = -1
"""torch counts its own up from 0."""

_MAKERS: "weakref.WeakValueDictionary[int, Wrapper]" = weakref.WeakValueDictionary()
"""By id, since torch 2.11 cannot compile a closure that holds a weak reference."""


def autocast(device_type: str, dtype: torch.dtype) -> torch.autocast:
    """Autocast to a half dtype, or enter an fp32 region.

    The weight cache is left as it is found, as in stock. It decides how the gradients of a weight
    that is used twice are summed, so a run has stock's bits only with stock's setting.
    """
    device_type = "cpu" if dtype == ALL_HALF else device_type
    return torch.autocast(device_type, dtype, enabled=dtype in HALF)


def in_fp32_region(device_type: str) -> bool:
    return torch.get_autocast_dtype(device_type) == torch.float32


def in_mixed_precision(device_type: str) -> bool:
    marked = in_fp32_region(device_type) or torch.get_autocast_dtype("cpu") == ALL_HALF
    return marked or torch.is_autocast_enabled(device_type)


def cast(value: Any, sources: tuple[torch.dtype, ...], target: torch.dtype) -> Any:
    """Cast nested tensors. One passed twice stays one, for checks such as `query is key`."""
    done: list[tuple[Tensor, Tensor]] = []

    def convert(tensor: Tensor) -> Tensor:
        if tensor.dtype not in sources:
            return tensor
        for original, converted in done:
            if original is tensor:
                return converted
        done.append((tensor, tensor.to(target)))
        return done[-1][1]

    return map_tensors(convert, value)


class Wrapper(StandIn):
    """Stands in for one module's `forward`."""

    stays_in_front = True
    is_promotion = True
    """It is not, if it only marks a run in which all is fp32 as it is."""

    def __init__(self, module: nn.Module, device_type: str, dtype: torch.dtype) -> None:
        self.module = module
        self.device_type = device_type
        self.dtype = dtype
        self.previous: Callable[..., Any] | None = vars(module).get(forward_key(module))
        self.live = False

    @property
    def goes_into_copies(self) -> bool:
        return self.live and self.is_promotion

    @property
    def entry(self) -> MethodType:
        """What goes in `forward`. `torch.compile` ties a graph to the identity of a callable
        object, but only to the code of a method. Pickle finds a method again by its name.
        """

        _MAKERS[maker := id(self)] = self

        def entry(self: Wrapper | nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if not isinstance(self, Wrapper):
                self = _rebound(_MAKERS.get(maker), self)
            if self.live and self.applies():
                return self.run(args, kwargs)
            return self.forward(args, kwargs)

        # For `inspect.signature`, which leaves out the first parameter of a method.
        if self.previous is None:
            vars(entry)["__wrapped__"] = type(self.module).forward
        else:
            with suppress(TypeError, ValueError):  # it has no signature
                theirs = signature(self.previous)
                parameters = [
                    Parameter("_", Parameter.POSITIONAL_ONLY),
                    *theirs.parameters.values(),
                ]
                vars(entry)["__signature__"] = theirs.replace(parameters=parameters)
        return MethodType(entry, self)

    def forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.previous is not None:
            return self.previous(*args, **kwargs)
        return type(self.module).forward(self.module, *args, **kwargs)

    def applies(self) -> bool:
        return in_mixed_precision(self.device_type)

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def attach(self) -> Self:
        stand_ins.attach(self.module, forward_key(self.module), self.entry)
        self.live = True
        return self

    def detach(self) -> None:
        """Leave the module, or go inert where another library has wrapped this in turn."""
        self.live = False
        stand_ins.detach(self.module, "forward", self)


def _rebound(maker: Wrapper | None, module: nn.Module) -> Wrapper:
    """Stock Accelerate binds the function of a `forward` to the module again."""
    if maker is None or maker.module is not module:
        raise PrecisionError(
            "A copy of a promoted model has had its forward rebound by another library. "
            "Call guard.close() before you make the copy."
        )
    return maker


def wrapper_behind(forward: Any) -> Wrapper | None:
    owner = forward.__self__ if isinstance(forward, MethodType) else None
    return owner if isinstance(owner, Wrapper) else None


def wrapper_on(module: nn.Module) -> Wrapper | None:
    return wrapper_behind(vars(module).get(forward_key(module)))


class Fp32(Wrapper):
    """Runs a module's own ops in fp32. Its output stays fp32, since it may not fit in half.

    Half weights and buffers stay half. For the length of the call, fp32 copies stand in for them.
    """

    owners: Sequence[nn.Module] = ()
    """Whose tensors it copies. In a pickle of 0.2.0, `half_slots` lists the buffers instead."""

    def __init__(self, module: nn.Module, device_type: str, owners: list[nn.Module]) -> None:
        super().__init__(module, device_type, torch.float32)
        self.owners = owners
        # The model may be cast to half later, so every float is listed, whatever it is now.
        self.half_slots = [
            (owner, "_parameters", key)
            for owner in owners
            for key, tensor in owner._parameters.items()
            if tensor is not None and tensor.is_floating_point() and not quantised.is_packed(tensor)
        ]

    def compute(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run the module, once its inputs and weights are fp32."""
        return self.forward(args, kwargs)

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        args, kwargs = cast((args, kwargs), HALF, torch.float32)
        # A buffer may be registered at any time, as a cache often is.
        buffers = [(owner, "_buffers", key) for owner in self.owners for key in owner._buffers]
        copies = Fp32Copies(self.module)
        try:
            copies.put_in(self.half_slots + buffers)
            with autocast(self.device_type, torch.float32):
                return self.compute(args, kwargs)
        finally:
            copies.take_out(may_edit_weights=self._may_edit_weights())

    def _may_edit_weights(self) -> bool:
        """A codebook or a teacher may be updated through `.data`. torch's own layers have none."""
        if torch.compiler.is_compiling() or not self.module.training:
            return False
        is_torchs = type(self.module).__module__.startswith("torch.nn.")
        return not is_torchs or bool(self.module._modules)


class ForcedFp32(Fp32):
    """Also overrides the module's own casts to half, and an autocast that it opens itself."""

    def compute(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with NoHalfCasts(self.device_type):
            return self.forward(args, kwargs)


class Dequantised(Fp32):
    """Runs a 4-bit or 8-bit layer of bitsandbytes in fp32. Its weights stay quantised."""

    def compute(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if quantised.bits_of(self.module) == 4:
            return quantised.run_4bit(self.module, self.forward, args, kwargs)
        return quantised.run_8bit(self.module, *args, **kwargs)


class BackToHalf(Wrapper):
    """Keeps a module in half when its caller's own ops run in fp32."""

    def attach(self) -> Self:
        # A hook, so that the user's earlier hooks see the output as the module made it.
        self.module._forward_hooks[HOOK_ID] = partial(_upcast_output, self.device_type)
        return super().attach()

    def detach(self) -> None:
        if self.live:
            self.module._forward_hooks.pop(HOOK_ID, None)
        super().detach()

    def applies(self) -> bool:
        return in_fp32_region(self.device_type)

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with autocast(self.device_type, self.dtype):
            return self.forward(args, kwargs)


class HalfOnly(BackToHalf):
    """Gives half inputs to a module that has no fp32 kernel, whatever runs around it."""

    def applies(self) -> bool:
        return in_mixed_precision(self.device_type)

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return super().run(*cast((args, kwargs), (torch.float32,), self.dtype))


def _upcast_output(device_type: str, module: nn.Module, args: Any, output: Any) -> Any:
    return cast(output, HALF, torch.float32) if in_fp32_region(device_type) else None
