"""Where an op comes from: its module and source line, in the forward or the backward."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from traceback import walk_tb
from types import FrameType, TracebackType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.autograd.function import BackwardCFunction

from precision_plugin.base.model import ROOT, ModelTree
from precision_plugin.base.torch_internals import (
    is_library_file,
    next_node_number,
    owner_of,
    running_node,
    users_frame,
)
from precision_plugin.numerics.wrappers import in_mixed_precision


def line_of_forward(module: nn.Module | None) -> str | None:
    """Return where a module's `forward` is defined, if that is in the user's code."""
    forward: Any = inspect.getattr_static(type(module), "forward", None)
    code = getattr(inspect.unwrap(forward), "__code__", None)
    if code is None or is_library_file(code.co_filename):
        return None
    return f"{Path(code.co_filename).name}:{code.co_firstlineno}"


class Site(NamedTuple):
    """A module's name, and a source line."""

    module: str
    location: str | None
    node: str | None = None
    """The name of the autograd node, for an op of the backward."""


class Sites:
    """Follows the module stack, and remembers which site made each autograd node.

    Autograd numbers its nodes in order on each thread, so the nodes made since the last look
    belong to the site that was current meanwhile.
    """

    def __init__(self, tree: ModelTree) -> None:
        self.tree = tree
        self.outside_autocast: set[str] = set()
        """Modules that the user's code calls with autocast off."""
        self._stack: list[str] = []
        self._makers: dict[int, Site] = {}
        self._next_node = next_node_number()

    @contextmanager
    def following(self, on_boundary: Callable[[Any], None]) -> Iterator[None]:
        """Show `on_boundary` what each module takes and returns."""
        enter, leave = partial(self._enter, on_boundary), partial(self._exit, on_boundary)
        with ExitStack() as hooks:
            for module in self.tree.names:
                if not isinstance(module, torch.jit.ScriptModule):
                    hooks.enter_context(module.register_forward_pre_hook(enter, prepend=True))
                    hooks.enter_context(module.register_forward_hook(leave, always_call=True))
            yield

    def current(self) -> Site:
        node = running_node()
        # Grad mode is on in the backward only while a checkpoint recomputes its forward.
        if node is not None and not self._stack:
            site = self.of_node(node)
            site = site._replace(node=None) if torch.is_grad_enabled() else site
        else:
            site = Site(self._stack[-1] if self._stack else ROOT, _user_line(sys._getframe()))
        made = next_node_number()
        self._makers.update(dict.fromkeys(range(self._next_node, made), site))
        self._next_node = made
        return site

    def of_error(self, error: BaseException) -> Site:
        """Like `site_of_error`, but it also knows whose hand-written backward raised."""
        site = site_of_error(self.tree, error.__traceback__)
        for frame, _ in walk_tb(error.__traceback__):
            if isinstance(node := owner_of(frame), BackwardCFunction):
                return self.of_node(node)._replace(location=site.location)
        return site

    def of_node(self, node: Any) -> Site:
        maker = self._makers.get(node._sequence_nr(), Site(ROOT, None))
        return maker._replace(node=node.name().rpartition("::")[2])

    def _enter(self, on_boundary: Callable[[Any], None], module: nn.Module, args: Any) -> None:
        on_boundary(args)
        self.current()
        self._stack.append(self.tree.names[module])
        if not in_mixed_precision(self.tree.device.type):
            self.outside_autocast.add(self.tree.names[module])

    def _exit(
        self, on_boundary: Callable[[Any], None], module: nn.Module, args: Any, output: Any
    ) -> None:
        on_boundary(output)
        self.current()
        if self._stack and self._stack[-1] == self.tree.names[module]:
            self._stack.pop()


def site_of_error(tree: ModelTree, traceback: TracebackType | None) -> Site:
    """Return the innermost module and user line that an exception passed through."""
    module, location = ROOT, None
    while traceback is not None:
        frame = traceback.tb_frame
        owner = owner_of(frame)
        if isinstance(owner, nn.Module):
            module = tree.names.get(owner, module)
        if not is_library_file(frame.f_code.co_filename):
            location = f"{Path(frame.f_code.co_filename).name}:{traceback.tb_lineno}"
        traceback = traceback.tb_next
    return Site(module, location)


def raised_inside_torch(error: BaseException) -> bool:
    """Under a dispatch mode an op raises from torch's frames, and an `assert` from the user's."""
    frames = [frame for frame, _ in walk_tb(error.__traceback__)]
    return bool(frames) and is_library_file(frames[-1].f_code.co_filename)


def _user_line(frame: FrameType | None) -> str | None:
    frame = users_frame(frame)
    return frame and f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"
