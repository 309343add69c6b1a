"""Keep fp32 weights from code that casts the model to half while it trains.

[Note: recasts]
The cast is left to act, since the code after it may need half weights. It replaces a weight's
storage and does not write to it, so from the first one on we hold the fp32 storage, which costs
nothing until the next. Before each update the weights get it back, and so the optimizer and its
state only ever meet fp32.

A weight's dtype must not change while a graph that uses it awaits its backward, as a GAN's
generator does during the discriminator's update. So of several optimizers, each has its weights
widened only when it steps.

The gradients of a step that casts are half. In a loop that the user owns, fp16 ones are unscaled in
fp16, where small ones vanish. A cast that is undone before the next update is left as in stock.
"""

from collections.abc import Callable, Sequence
from operator import attrgetter

import torch
from torch import Tensor
from torch.optim import Optimizer

from precision_plugin.base.model import ModelTree, parent_of
from precision_plugin.base.patches import Patches
from precision_plugin.numerics import masters
from precision_plugin.reporting import observed_messages
from precision_plugin.reporting.incidents import IncidentLog, logger
from precision_plugin.settings import DTYPE_NAMES, Settings

_dtype_of = attrgetter("dtype")


class Recasts:
    """Watches the weights that were fp32 when the run got their optimizers."""

    def __init__(
        self, tree: ModelTree, settings: Settings, log: IncidentLog, step: Callable[[], int]
    ) -> None:
        self._tree, self._settings, self._log, self._step = tree, settings, log, step
        self._optimizers: Sequence[Optimizer] = ()
        self._stepping: Optimizer | None = None
        """Of several, the one whose `step` is under way."""
        self._masters: dict[Tensor, Tensor | None] = {}
        """Each weight that is watched, with its fp32 values if it has been cast before."""
        self._buffer_names: set[str] = set()
        """Of those that were fp32 too. A cast replaces a buffer."""
        self._hooks = Patches()
        self._has_seen_one = False
        self.needs_rescan = False
        """Whether the model has got its first masters, and so may now need autocast."""

    def watch(self, optimizers: Sequence[Optimizer]) -> None:
        self.close()
        self._optimizers = list(optimizers)
        if self._settings.master_weights:
            weights, buffers = masters.weights_of(optimizers), self._tree.buffers().items()
            self._masters = {each: None for each in weights if each.dtype == torch.float32}
            self._buffer_names = {name for name, each in buffers if each.dtype == torch.float32}

    def before_update(self) -> None:
        """Call once the gradients are there, which for a closure is inside the optimizer's step."""
        if set(map(_dtype_of, self._masters)).isdisjoint(masters.HALF):
            return
        if self._settings.observe:
            count = sum(map(Tensor.numel, masters.half_trainable(self._masters)))
            self._log.record(self._step(), "upcast", observed_messages.would_upcast(count))
            self.close()
        elif not self._has_seen_one and (cast := masters.half_trainable(self._masters)):
            self._begin(cast)
            # A step that is under way has missed our hook, so only its gradients tell which it is.
            for optimizer in self._optimizers:
                if any(weight.grad is not None for weight in masters.weights_of([optimizer])):
                    self._undo(optimizer)
        elif len(self._optimizers) == 1:
            self._undo(self._optimizers[0])
        elif self._stepping is not None:
            self._undo(self._stepping)

    def before_step(self) -> None:
        """Undo a cast between steps, so that a snapshot and the gradients are in fp32 too."""
        if self._has_seen_one and len(self._optimizers) == 1:
            self._undo(self._optimizers[0])

    def close(self) -> None:
        self._hooks.close()
        self._masters, self._stepping, self._has_seen_one = {}, None, False

    def _begin(self, cast: list[Tensor]) -> None:
        found = (
            f"{sum(map(Tensor.numel, cast)):,} trainable weights have been cast to "
            f"{DTYPE_NAMES[cast[0].dtype]} since training began, where an optimizer's small "
            "updates are lost."
        )
        if (wrapper := masters.wrapper_around(self._tree, cast)) is not None:
            logger.warning(
                "%s\n  That cannot be undone inside %s, which may no longer average their "
                "gradients. Remove the cast.",
                *(found, wrapper),
            )
            return self.close()
        self._log.record(
            self._step(),
            "upcast",
            f"{found}\n  They are now made fp32 again for each update. Mixed precision needs no "
            "such cast: look for .half() or .to(dtype) on the model, and remove it.",
        )
        masters.remember_dtypes(self._tree, [*cast, *self._cast_buffers().values()])
        for optimizer in filter(_takes_hooks, self._optimizers):
            self._hook(optimizer)
        self._has_seen_one = self.needs_rescan = True
        return None

    def _hook(self, optimizer: Optimizer) -> None:
        def enter(*_: object) -> None:
            self._stepping = optimizer
            self._undo(optimizer)

        def leave(*_: object) -> None:
            self._stepping = None

        # The state that it loads, in a rollback too, is given the dtype of the weights.
        hooks = [optimizer.register_load_state_dict_pre_hook(lambda *_: self._undo(optimizer))]
        if len(self._optimizers) > 1:
            hooks.append(optimizer.register_step_pre_hook(enter))
            hooks.append(optimizer.register_step_post_hook(leave))
        for hook in hooks:
            self._hooks.on_close(hook.remove)

    def _undo(self, optimizer: Optimizer) -> None:
        half = masters.half_trainable(masters.weights_of([optimizer]))
        if not (cast := [weight for weight in half if weight in self._masters]):
            return
        for weight in cast:
            if (master := self._masters[weight]) is not None and master.shape == weight.shape:
                master, now = master.to(weight.device), weight.data
                # A value that was loaded or edited since the cast is the newer one.
                masters.set_data(weight, torch.where(master.to(now.dtype) == now, master, now))
        masters.widen(cast, self._optimizers)
        self._masters |= {weight: weight.data for weight in cast}
        for name, buffer in self._cast_buffers().items():
            if not masters.half_trainable(self._tree.modules[parent_of(name)].parameters()):
                masters.widen([buffer], ())

    def _cast_buffers(self) -> dict[str, Tensor]:
        of_trained, buffers = set(masters.half_buffers(self._tree)), self._tree.buffers().items()
        return {name: b for name, b in buffers if name in self._buffer_names and b in of_trained}


def _takes_hooks(optimizer: Optimizer) -> bool:
    """A wrapper may not have called `Optimizer.__init__`."""
    return hasattr(optimizer, "_optimizer_load_state_dict_pre_hooks")
