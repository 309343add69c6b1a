"""Which module call an op belongs to, read from Python's stack.

Module hooks would tell too, but a model can notice them: they are copied with a module, turn off
the fast path of `nn.TransformerEncoderLayer`, and make compiled code compile again.
"""

import functools
import threading
from collections.abc import Iterable
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
import torch.utils.checkpoint
from torch import Tensor, nn

from precision_plugin.auditing.measurement import TOP, ModuleCall
from precision_plugin.base.model import ModelTree
from precision_plugin.base.stand_ins import behind_stand_ins
from precision_plugin.base.torch_internals import (
    AUTOGRAD_ENGINE,
    CALL_SLOT,
    MODULE_CALL,
    is_compiled_function,
    next_node_number,
    running_node,
)

_CHECKPOINT_FILE = torch.utils.checkpoint.__file__
_LIBRARIES = tuple(f"{Path(path).parent}/" for path in (torch.__file__, Path(__file__).parent))
_COMPILED_NODE = "CompiledFunctionBackward"
_ACCUMULATING_NODE = "AccumulateGrad"


class OpPlace(NamedTuple):
    """Where an op was called."""

    call: ModuleCall
    code: CodeType | None = None
    """The innermost function of the user's."""
    line: int = 0
    compiled: bool = False
    leaf: Tensor | None = None
    """The weight whose `.grad` is being accumulated, which includes DDP's and ZeRO's hooks."""

    @property
    def location(self) -> str | None:
        return self.code and f"{Path(self.code.co_filename).name}:{self.line}"


class _Maker(NamedTuple):
    """What was running when an autograd node was made."""

    call: ModuleCall
    graph_task: int


class CallStack:
    """Finds the place of each op, and remembers which call made each autograd node."""

    def __init__(self, tree: ModelTree) -> None:
        # By id, since a module that is not in the tree may be unhashable.
        self._names = {id(module): name for module, name in tree.names.items()}
        self._counts: dict[str, int] = {}
        self._mark = f"audit {id(self)}"
        self._token = object()
        self._makers: dict[int, list[_Maker]] = {}
        """By the node's sequence number. Each thread numbers its nodes from zero."""
        self._next_node: dict[int, int] = {}
        """For each thread, the first sequence number that has no maker yet."""

    def resume(self) -> None:
        """Leave out the autograd nodes that this thread made while it was not watched."""
        self._next_node[threading.get_ident()] = next_node_number()

    def can_ignore_view(self) -> bool:
        """Whether a view needs no place: it is in a backward, makes no node, and fills no `.grad`.

        A third of all ops are such views.
        """
        node = running_node()
        return (
            node is not None
            and type(node).__name__ != _ACCUMULATING_NODE
            and self._next_node.get(threading.get_ident()) == next_node_number()
        )

    def locate(self, frame: FrameType | None) -> OpPlace:
        """`frame` is the op's caller. A thread of autograd's may have none."""
        call, code, line, compiled, recomputing = None, None, 0, False, False
        while frame is not None and (running := frame.f_code) is not AUTOGRAD_ENGINE:
            if running is MODULE_CALL:
                if (call := self._call_in(frame)) is not None:
                    break
            elif not _is_library(running.co_filename):
                if code is None:
                    code, line = running, frame.f_lineno
            elif running.co_name == "compile_wrapper":
                compiled = _compiler_is_on()
            elif running.co_filename == _CHECKPOINT_FILE:
                recomputing = torch.is_grad_enabled()
            frame = frame.f_back
        leaf = None
        if call is None:
            call, node = TOP, running_node()
            if node is not None:
                module, number, _ = self._maker_of(node)
                call, kind = ModuleCall(module, number, not recomputing), type(node).__name__
                compiled = compiled or kind == _COMPILED_NODE
                if kind == _ACCUMULATING_NODE and isinstance(node.variable, nn.Parameter):
                    leaf = node.variable
        self._note_new_nodes(call)
        return OpPlace(call, code, line, compiled, leaf)

    def _call_in(self, frame: FrameType) -> ModuleCall | None:
        """Number a call when it is first seen. The number is kept among the frame's locals."""
        variables = frame.f_locals
        call: ModuleCall | None
        token, call = variables.get(self._mark, (None, None))
        if token is not self._token:
            call = None
            if (name := self._names.get(id(variables["self"]))) is not None:
                call = ModuleCall(name, self._counts.get(name, 0))
                self._counts[name] = call.number + 1
            variables[self._mark] = self._token, call
        return call

    def _note_new_nodes(self, call: ModuleCall) -> None:
        thread, end = threading.get_ident(), next_node_number()
        if (start := self._next_node.get(thread)) == end:
            return
        self._next_node[thread] = end
        maker = _Maker(call, torch._C._current_graph_task_id())
        for number in range(max(end - 1, 0) if start is None else start, end):
            self._makers.setdefault(number, []).append(maker)

    def _maker_of(self, node: Any) -> ModuleCall:
        """Return the call that made a node, though two threads may have used its number.

        A node that was made during a backward can only run in a later one, as with reentrant
        checkpointing. There it is the likelier of the two.
        """
        if (makers := self._makers.get(node._sequence_nr())) is None:
            return TOP
        if len(makers) == 1:
            return makers[0].call
        task = torch._C._current_graph_task_id()
        earlier = [maker for maker in makers if maker.graph_task < task] or makers
        return max(earlier, key=lambda maker: maker.graph_task).call


def is_compiled(modules: Iterable[nn.Module]) -> bool:
    """Whether `torch.compile` has been applied to any of the modules, or to its `forward`."""
    return any(
        "_orig_mod" in module._modules
        or is_compiled_function(behind_stand_ins(vars(module).get(CALL_SLOT)))
        or is_compiled_function(behind_stand_ins(module.forward))
        for module in modules
        if not isinstance(module, torch.jit.ScriptModule)
    )


def made_by_compiled_code(results: list[Tensor]) -> bool:
    """Search the autograd graph, since a fused kernel dispatches no op that could be seen."""
    seen, pending = set(), [tensor.grad_fn for tensor in results]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            if node.name() == _COMPILED_NODE:
                return True
            seen.add(node)
            pending += [parent for parent, _ in node.next_functions]
    return False


def _compiler_is_on() -> bool:
    return bool(torch._dynamo.eval_frame._stance.stance != "force_eager")


@functools.cache
def _is_library(path: str) -> bool:
    return path.startswith(_LIBRARIES)
