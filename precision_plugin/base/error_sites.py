"""Tell whether two runs raised the same exception."""

import traceback
from typing import NamedTuple, Self

_NOT_THE_USERS = ("torch", "precision_plugin")
_COMPILED = ("torch._dynamo.eval_frame", "torch._functorch._aot_autograd")


class ErrorSite(NamedTuple):
    """The type of an exception, and the innermost line outside torch that it passed through."""

    kind: str
    line: tuple[str, int] | None
    """None for an op of the backward."""
    compiled: bool
    """A compiled graph raises other types, from other lines, than its source does eagerly."""

    @classmethod
    def of(cls, error: BaseException) -> Self:
        line, compiled, caller = None, False, ""
        for frame, number in traceback.walk_tb(error.__traceback__):
            module = frame.f_globals.get("__name__") or ""
            # torch keeps the compiler out of a dispatch mode, through the compiler's own frames.
            compiled |= module.startswith(_COMPILED) and caller != "torch._compile"
            caller = module
            if module == "torch.autograd.graph":  # what lies above depends on who called backward
                line = None
            elif module.partition(".")[0] not in _NOT_THE_USERS:
                line = frame.f_code.co_filename, number
        return cls(type(error).__name__, line, compiled)

    def is_repeated_by(self, replayed: "ErrorSite") -> bool:
        return self.compiled or (self.kind, self.line) == (replayed.kind, replayed.line)
