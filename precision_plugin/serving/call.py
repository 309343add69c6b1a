"""One outermost call of a served module, with what it takes to make it again."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from precision_plugin.base import error_kinds, nested
from precision_plugin.base.ranks import ALONE, site_of
from precision_plugin.numerics.finite import peak
from precision_plugin.replay.call_inputs import CallInputs
from precision_plugin.replay.replay import MicroBatch, Outcome, Replay
from precision_plugin.replay.save_point import Isolation
from precision_plugin.replay.undo import Undo, chain_undo
from precision_plugin.serving.call_kinds import CallKind


@dataclass(eq=False, slots=True)
class ServedCall:
    """`output` is that of the latest run."""

    module: nn.Module
    forward: Callable[[], Any]
    """Makes the call under the plan that is in force."""
    inputs: CallInputs
    kind: CallKind
    masks: bool
    """Whether -inf in the output is taken for a mask."""
    restore_state: Undo = field(default_factory=chain_undo)
    restore_rng: Undo = field(default_factory=chain_undo)
    output: Any = None

    def run(self) -> list[Tensor]:
        """Return the tensors of the output."""
        self.output = None
        self.output = self.forward()
        return list(tensors_of(self.output))

    def first_run(
        self,
        run: Callable[[], list[Tensor]],
        replayable: Callable[[Exception], bool] = error_kinds.may_be_precision,
    ) -> Outcome:
        """This is the one wait for the device of a healthy call."""
        try:
            tensors = run()
        except Exception as error:
            if not replayable(error):
                raise
            return Outcome(error=error, site=site_of(error))
        return self.measure(tensors)

    def measure(self, tensors: list[Tensor]) -> Outcome:
        return Outcome(peak(tensors, self.masks).item(), 0.0)

    def hands_on_a_mask(self, failed: Outcome) -> bool:
        """Whether its only fault is -inf, and it was given some, as others of its kind were."""
        if failed.error is not None or not (self.kind.hands_on_masks and self.inputs.hold_infinity):
            return False
        return math.isfinite(peak(tensors_of(self.output), masking=True).item())

    def replay(self, isolation: Isolation, for_audit: bool = False) -> Replay:
        """An audit is given the whole output. A search judges by its largest magnitude."""
        forward: Any = self.run if for_audit else lambda: peak(self.run(), self.masks)
        batch = MicroBatch(forward, self.inputs, self.restore_rng, restore_state=self.restore_state)
        return Replay(isolation, ALONE, [batch], chain_undo(), list)


def tensors_of(output: Any) -> Iterator[Tensor]:
    """Also look one level into an object such as a distribution. A KV cache lies deeper."""
    if isinstance(output, Tensor):
        yield output
    elif members := nested.items(output):
        for _, member in members:
            yield from tensors_of(member)
    elif not callable(output):
        yield from (v for v in getattr(output, "__dict__", {}).values() if isinstance(v, Tensor))
