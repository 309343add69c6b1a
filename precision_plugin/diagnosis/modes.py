"""The base of every dispatch mode that watches or steers a replay."""

from typing import Any

from torch._ops import HigherOrderOperator
from torch.utils._python_dispatch import TorchDispatchMode


class OpMode(TorchDispatchMode):
    """A dispatch mode with one method for aten ops, and one for higher-order ops."""

    supports_higher_order_operators = True

    def on_op(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def on_opaque_op(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """An op such as `flex_attention` or `cond` has no schema, and its insides are not seen."""
        return func(*args, **kwargs)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        handle = self.on_opaque_op if isinstance(func, HigherOrderOperator) else self.on_op
        return handle(func, args, kwargs or {})
