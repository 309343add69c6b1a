"""Keep what the real run left, so that it can still stand after a diagnosis."""

from collections.abc import Iterable

from torch import Tensor

from precision_plugin.replay.replay import Replay


class FirstRun:
    """The model, the generators and the batch as the real run left them, and its gradients."""

    def __init__(self, replay: Replay, weights: Iterable[Tensor]) -> None:
        """The gradients of `weights` are held, not copied: a replay's backward makes new ones."""
        self._point = replay.isolation.capture_everything()
        self._undo_inputs = [batch.inputs.capture_containers() for batch in replay.batches]
        self._gradients = [(weight, weight.grad) for weight in weights]

    def restore(self) -> None:
        for undo in (*self._undo_inputs, self._point.restore):
            undo()
        for weight, grad in self._gradients:
            weight.grad = grad
