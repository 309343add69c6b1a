"""What must be known of `torch.compile`, with the private names of torch's that we rely on."""

from collections.abc import Callable
from typing import Any

import torch._functorch.config
from torch import nn

from precision_plugin.base.model import unwrap
from precision_plugin.base.patches import Patches

CALL_SLOT = "_compiled_call_impl"
"""`Module.__call__` defers to this attribute when it is set, so a replay includes the module's
hooks. torch also leaves it out of pickles and deep copies."""


def call_impl(module: nn.Module) -> Callable[..., Any]:
    """Return what calls a module with its hooks, whatever is in its `CALL_SLOT`."""
    return module._call_impl


def swap_backward_autocast(assumed: Any) -> Any:
    """Set what a graph compiled from now on assumes of its backward. Returns the old value.

    torch assumes the forward's autocast, which would put a promoted module's backward in half.
    """
    config = torch._functorch.config
    before, config.backward_pass_autocast = config.backward_pass_autocast, assumed
    return before


class Interceptor:
    """Sits in a module's `CALL_SLOT`. Inside a graph it can do nothing but step aside."""

    __slots__ = ()

    is_for_training = True

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy gets None, also of an RNN or a `LightningModule`, which would keep the slot."""
        return type(None), ()

    def outside(self, wrapper: nn.Module) -> Callable[..., Any] | None:
        """Return what takes the call of a compiled wrapper around the module, if anything."""
        raise NotImplementedError


def intercept_late_wrappers(patches: Patches) -> None:
    """A model may be compiled after we were given it, as Fabric always does.

    This patches torch's `OptimizedModule` class, so pass it to `Patches.share`.
    """
    from torch._dynamo import OptimizedModule

    def slot(wrapper: nn.Module) -> Callable[..., Any] | None:
        inner = vars(unwrap(wrapper)).get(CALL_SLOT)
        return inner.outside(wrapper) if isinstance(inner, Interceptor) else None

    patches.set(OptimizedModule, CALL_SLOT, _Default(slot))


class _Default:
    """A property that gives way to an attribute of the instance."""

    def __init__(self, compute: Callable[[Any], Any]) -> None:
        self._compute = compute

    def __get__(self, instance: Any, owner: type) -> Any:
        return None if instance is None else self._compute(instance)
