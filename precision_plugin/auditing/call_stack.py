"""Which module call an op belongs to, read from Python's stack.

Module hooks would tell too, but a model can notice them: they are copied with a module, turn off
the fast path of `nn.TransformerEncoderLayer`, and make compiled code compile again.
"""

import functools
import sys
import threading
from collections import Counter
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
from precision_plugin.base.torch_internals import CALL_SLOT, is_compiled_function

_MODULE_CALL = nn.Module._call_impl.__code__
_AUTOGRAD_ENGINE = torch.autograd.graph._engine_run_backward.__code__
_LIBRARIES = tuple(f"{Path(path).parent}/" for path in (torch.__file__, Path(__file__).parent))
_COMPILED_NODE = "CompiledFunctionBackward"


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


class CallStack:
    """Finds the place of each op, and remembers which call made each autograd node."""

    def __init__(self, tree: ModelTree) -> None:
        # By id, since a module that is not in the tree may be unhashable.
        self._names = {id(module): name for module, name in tree.names.items()}
        self._counts: Counter[str] = Counter()
        self._mark = f"audit {id(self)}"
        self._token = object()
        self._makers: dict[int, dict[int, tuple[ModuleCall, int]]] = {}
        """For each thread, by sequence number: the call and graph task that made a node."""
        self._next_node: dict[int, int] = {}

    def resume(self) -> None:
        """Leave out the autograd nodes that this thread made while it was not watched."""
        self._next_node[threading.get_ident()] = torch._C._autograd._get_sequence_nr()

    def locate(self) -> OpPlace:
        node: Any = torch._C._current_autograd_node()
        call, code, line, compiled, recomputing = None, None, 0, False, False
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and call is None and frame.f_code is not _AUTOGRAD_ENGINE:
            running = frame.f_code
            if running is _MODULE_CALL:
                call = self._call_in(frame)
            elif not _is_library(running.co_filename):
                if code is None:
                    code, line = running, frame.f_lineno
            elif running.co_name == "compile_wrapper":
                compiled = _compiler_is_on()
            elif running.co_filename == torch.utils.checkpoint.__file__:
                recomputing = torch.is_grad_enabled()
            frame = frame.f_back
        leaf = None
        if call is None and node is not None:
            call = self._maker_of(node)._replace(backward=not recomputing)
            compiled = compiled or node.name() == _COMPILED_NODE
            if type(node).__name__ == "AccumulateGrad" and isinstance(node.variable, nn.Parameter):
                leaf = node.variable
        self._claim_new_nodes(call or TOP)
        return OpPlace(call or TOP, code, line, compiled, leaf)

    def _call_in(self, frame: FrameType) -> ModuleCall | None:
        """Number a call when it is first seen. The number is kept among the frame's locals."""
        variables = frame.f_locals
        token, call = variables.get(self._mark, (None, None))
        if token is not self._token:
            name = self._names.get(id(variables["self"]))
            call = None if name is None else ModuleCall(name, self._counts[name])
            self._counts.update([] if name is None else [name])
            variables[self._mark] = self._token, call
        return call if isinstance(call, ModuleCall) else None

    def _claim_new_nodes(self, call: ModuleCall) -> None:
        thread, made = threading.get_ident(), torch._C._autograd._get_sequence_nr()
        numbers = range(self._next_node.get(thread, max(made - 1, 0)), made)
        self._next_node[thread] = made
        if numbers:
            maker = call, torch._C._current_graph_task_id()
            self._makers.setdefault(thread, {}).update(dict.fromkeys(numbers, maker))

    def _maker_of(self, node: Any) -> ModuleCall:
        """Each thread numbers its nodes from zero, so two may have used this number.

        A node that was made during a backward can only run in a later one, as with reentrant
        checkpointing. There it is the likelier of the two.
        """
        number, task = node._sequence_nr(), torch._C._current_graph_task_id()
        found = [nodes[number] for nodes in self._makers.values() if number in nodes]
        earlier = [maker for maker in found if maker[1] < task] or found
        return max(earlier, key=lambda maker: maker[1])[0] if earlier else TOP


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
