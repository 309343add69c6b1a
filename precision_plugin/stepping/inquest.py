"""A bad gradient under a finite loss that cannot be computed again.

The first time, nothing tells a scale overflow from a backward fault, so the scale backs off as in
stock AMP. For the next few steps the gradient of each model output is kept, which makes the calls
replayable. If the fault returns it is then diagnosed, and a scale that was innocent is put back.
"""

from collections.abc import Iterable
from itertools import compress

from torch import Tensor

from precision_plugin.diagnosis.replay import InputsChanged, Outcome
from precision_plugin.diagnosis.rewind import Undo, together
from precision_plugin.numerics.finite import is_finite
from precision_plugin.numerics.loss_scale import LossScale
from precision_plugin.parallel import local
from precision_plugin.reporting import messages
from precision_plugin.stepping.links import StandIn
from precision_plugin.stepping.supervisor import Supervisor
from precision_plugin.stepping.triage import triage
from precision_plugin.stepping.verdict import Drop

_STEPS_OPEN = 8


class Inquest:
    def __init__(self, run: Supervisor) -> None:
        self.run = run
        self._closes_at = 0
        self._scale_at_start: LossScale | None = None
        """The scale before the present run of dropped steps."""
        self._scale_is_innocent = False

    @property
    def is_open(self) -> bool:
        return self.run.step < self._closes_at

    def note_applied(self) -> None:
        self._scale_at_start, self._scale_is_innocent = None, False

    def judge(self, failed: Outcome, stand_in: StandIn | None, rewind: Undo) -> Drop:
        """The step is lost in any case. Say why, and repair what can be repaired for the next."""
        was_open, self._closes_at = self.is_open, self.run.step + 1 + _STEPS_OPEN
        try:
            verdict = None if stand_in is None else self._diagnose(stand_in, rewind)
        except InputsChanged:
            verdict = None
        if verdict is not None:
            return verdict
        if failed.error is not None and was_open:
            raise failed.error
        lower = self.run.scale.lower_values()
        if lower and failed.error is None and not self._scale_is_innocent:
            before, self.run.scale = self.run.scale, self.run.scale.at(lower[0])
            self._scale_at_start = self._scale_at_start or before
            text = messages.rescaled(before.value, lower[0], ", and the step was dropped")
            return Drop("rescale", text)
        self._acquit_scale()
        return Drop("skip", messages.BACKWARD_FAULT)

    def _diagnose(self, stand_in: StandIn, rewind: Undo) -> Drop | None:
        """Return None if everything is finite at the lowest scale."""
        run = self.run
        # A call's output gradients are unsound if the fault lies further on: in a later call, or
        # else in the user's code.
        finite = run.ranks.everywhere(
            [_all_finite(g.values()) for g in stand_in.output_grads.values()]
        )
        sound = list(compress(stand_in.output_grads, finite))
        replay = run.replay(
            [stand_in.micro_batch(call) for call in sound],
            together(rewind, stand_in.leaves.clear),
            lambda: [*run.state.measured(), *stand_in.leaves],
        )
        at_floor = replay.attempt(run.scale.floor)
        if not at_floor.ok:
            self._acquit_scale()
            verdict = triage(run, replay, at_floor, sequel=lambda _: "")
            if isinstance(verdict, Drop):
                return verdict
            self.note_applied()
            return Drop("skip", messages.PROMOTED_TOO_LATE)
        if not (all(finite) and run.ranks.all(_all_finite(stand_in.weight_grads))):
            self._acquit_scale()
            return Drop("skip", messages.IN_USER_CODE.format("gradient"))
        self._scale_is_innocent = False
        return None

    def _acquit_scale(self) -> None:
        self.run.scale = self._scale_at_start or self.run.scale
        self._scale_is_innocent = True


def _all_finite(tensors: Iterable[Tensor]) -> bool:
    return all(is_finite(local(tensor)) for tensor in tensors)
