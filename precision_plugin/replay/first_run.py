"""Keep what the real run left, so that it can still stand after a diagnosis."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Self

from torch import Tensor

from precision_plugin.base.torch_internals import version_counters_kept
from precision_plugin.numerics.finite import is_plain
from precision_plugin.replay.inputs import Inputs
from precision_plugin.replay.replay import Replay
from precision_plugin.replay.save_point import Isolation


class FirstRun:
    """The model, the generators and the batch as the real run left them, and its gradients."""

    def __init__(
        self, isolation: Isolation, batches: Iterable[Inputs] = (), weights: Iterable[Tensor] = ()
    ) -> None:
        """The gradients of `weights` are held, not copied: a replay's backward makes new ones."""
        self._point = isolation.capture_everything()
        self._tree, self._batches = isolation.tree, list(batches)
        self._undo_inputs = [inputs.capture() for inputs in self._batches]
        self._gradients = [(weight, weight.grad) for weight in weights]

    @classmethod
    def of(cls, replay: Replay, weights: Iterable[Tensor] = ()) -> Self:
        return cls(replay.isolation, [batch.inputs for batch in replay.batches], weights)

    @contextmanager
    def standing(self) -> Iterator[None]:
        """Restore it after the block, so well that its graph can still have a backward.

        Autograd would refuse a saved tensor that a replay has edited, though it has its value back.
        """
        inputs = (tensor for batch in self._batches for _, tensor in batch.fields)
        tensors = [*self._tree.buffers().values(), *self._point.tensors(), *inputs]
        with version_counters_kept([each for each in tensors if is_plain(each)]):
            try:
                yield
            finally:
                self.restore()

    def restore(self) -> None:
        for undo in (*self._undo_inputs, self._point.restore):
            undo()
        for weight, grad in self._gradients:
            weight.grad = grad
