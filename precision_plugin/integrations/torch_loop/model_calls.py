"""Take the calls of a model whose loop has an autocast of its own, or none.

    the call is made                            it is
    under autocast                              checked, and gives the run its dtype
    outside it, with half weights or masters    checked, in the dtype of those weights
    outside it, in a loop that has never had it checked, in fp32
    outside it otherwise                        let through, and its parts are looked at in turn

The last is an evaluation in fp32, or a model that opens autocast in its own `forward`.
"""

import threading
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from precision_plugin.base import parallel
from precision_plugin.base.model import ROOT
from precision_plugin.base.torch_internals import in_backward, values_are_out_of_reach
from precision_plugin.drivers.user_loop.loop import UserLoop
from precision_plugin.drivers.user_loop.watcher import CallWatcher
from precision_plugin.numerics.masters import HALF, has_masters
from precision_plugin.numerics.wrappers import in_fp32_region
from precision_plugin.replay.replaying import is_replaying
from precision_plugin.reporting import idle_messages


class ModelCalls:
    """Keeps a slot in every module until the guard is closed, since there is no block to watch."""

    def __init__(self, loop: UserLoop) -> None:
        self._loop, self._run = loop, loop.run
        self.has_masters = any(map(has_masters, loop.run.tree.tops.values()))
        self._watcher = CallWatcher(loop.run.tree, loop.run.patches, self._make, self._admits)
        self._has_had_backward = self._has_begun = False
        self._training_thread: int | None = None

    def start(self) -> None:
        self._watcher.start(watch_roots=True)
        self._run.patches.on_close(self._watcher.stop)

    def note_backward(self, has_calls: bool) -> None:
        """By now the loop has shown whether it has an autocast."""
        self._has_had_backward = True
        self._run.precision.selection.announce()
        # `module.compile()` overwrites a slot, and a new part has none.
        if not has_calls or self._watcher.is_out_of_date:
            self._watcher.stop()
            self._watcher.start(watch_roots=True)

    def _admits(self) -> bool:
        loop, run, trains = self._loop, self._run, torch.is_grad_enabled()
        if loop.watcher.is_paused or run.precision.depth or in_backward() or is_replaying():
            return False
        if trains:
            self._training_thread = threading.get_ident()
        elif self._training_thread not in (None, threading.get_ident()):
            return False
        if run.precision.has_moved:
            run.rescan_model()
        kind = run.tree.device.type
        if values_are_out_of_reach(kind):
            return False
        if torch.is_autocast_enabled(kind):
            return self._follow(torch.get_autocast_dtype(kind), trains)
        if self.has_masters:
            return True
        if run.precision.has_seen_autocast:  # an earlier call may have turned it off
            return ROOT in run.regions.in_force and in_fp32_region(kind)
        if run.precision.dtype in HALF or self._has_had_backward:
            return True
        if trains and not self._has_begun:
            self._has_begun = True
            loop.forwards.begin_forward()
        return False

    def _follow(self, dtype: torch.dtype, trains: bool) -> bool:
        """The run has one dtype at a time, which can change only between steps."""
        precision = self._run.precision
        if precision.has_seen_autocast:
            if dtype == precision.dtype:
                return True
            if not trains:
                return False
            if self._loop.forwards.has_begun_step:
                self._loop.idleness.say(idle_messages.two_dtypes(precision.dtype, dtype))
                return False
        if dtype not in HALF:
            return False
        if self._run.settings.dtype not in (None, dtype):
            self._loop.idleness.say(idle_messages.other_dtype(self._run.settings.dtype, dtype))
        precision.follow_autocast(dtype)
        return True

    def _make(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        run = self._run
        if run.ranks.size > 1 and not run.tree.wrappers.ddp:
            self._note_wrapper(module)
        output = self._loop.call(module, args, kwargs)
        if ROOT in run.regions.in_force and torch.is_autocast_enabled(kind := run.tree.device.type):
            # The user's block puts both back when it ends.
            torch.set_autocast_enabled(kind, False)
            torch.set_autocast_dtype(kind, torch.float32)
        return output

    def _note_wrapper(self, module: nn.Module) -> None:
        """The model may have been put in DDP after it was protected."""
        if (wrapper := parallel.ddp_around(module)) is not None:
            self._run.bind(replace(self._run.host, wrappers=[wrapper]))
