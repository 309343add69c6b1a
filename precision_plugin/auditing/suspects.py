"""Read from a measurement which modules may be at fault.

Error against fp32 builds up slowly in any deep model, and all that follows a faulty module is wrong
too. So a suspect is a module that hands on far more error than it was given.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from itertools import chain, zip_longest

import torch
from torch import nn

from precision_plugin.auditing.measurement import Cast, Handover, Measurement, ModuleCall
from precision_plugin.base.model import parent_of

_OUTPUT_TOLERANCE = {torch.float16: 0.02, torch.bfloat16: 0.05}
"""A relative error below this is ordinary rounding."""
_GRADIENT_TOLERANCE = 0.3
_CHOICE_TOLERANCE = 0.2
_UPDATE_TOLERANCE = 0.5
_JUMP = 5
"""A suspect hands on at least this many times the error that it was given."""
_GRADIENT_JUMP = 10
"""Healthy attention can multiply a gradient's error by five, as whisper-tiny's does in bf16."""
_ONLY_NOISE = 500
"""A gradient that is off by this factor is truly zero, and its shadow is fp32's own rounding."""
_CANCELLED = 1e-6
_NEARBY = 24


class Harm(Enum):
    """What a silent fault damages."""

    OUTPUT = auto()
    OVERFLOW = auto()
    """An infinity that the module removes again."""
    CHOICE = auto()
    BUFFER = auto()
    INNER_GRADIENT = auto()
    """One that the forward itself asks `autograd.grad` for."""
    GRADIENT = auto()


@dataclass(frozen=True)
class Suspect:
    """A module, and the one figure that a repair must bring down."""

    harm: Harm
    module: str
    error: float
    time: int
    call: ModuleCall | None = None
    """The call whose tensor is wrong, or that overflowed."""
    taker: ModuleCall | None = None
    victim: str | None = None
    """The module whose weights get a wrong gradient, or the buffer that stands still."""

    def tolerance(self, dtype: torch.dtype) -> float:
        return {
            Harm.CHOICE: _CHOICE_TOLERANCE,
            Harm.BUFFER: _UPDATE_TOLERANCE,
            Harm.GRADIENT: _GRADIENT_TOLERANCE,
            Harm.INNER_GRADIENT: _GRADIENT_TOLERANCE,
        }.get(self.harm, _OUTPUT_TOLERANCE[dtype])

    def error_in(self, trial: Measurement) -> float:
        """Return the same figure from a replay. What had no shadow there was exact."""
        if self.harm is Harm.CHOICE:
            return trial.choices[self.module].share if self.module in trial.choices else 0.0
        if self.harm is Harm.BUFFER:
            return trial.lost_updates.get(self.victim or "", 0.0)
        if self.harm is Harm.GRADIENT:
            gradient = trial.weight_gradients.get(self.victim or "")
            return math.inf if not trial.gradients_are_finite else gradient.error if gradient else 0
        if self.harm is Harm.INNER_GRADIENT:
            returned = (each for each in _inner_gradients(trial) if each.taker == self.taker)
            return max((each.error for each in returned), default=0.0)
        if self.harm is Harm.OVERFLOW and any(each.call == self.call for each in trial.overflows):
            return math.inf
        given = [each for each in trial.handovers if each.giver == self.call]
        same = [each for each in given if each.taker == self.taker] or given
        return max((each.error for each in same), default=0.0)


def find_suspects(measurement: Measurement) -> list[Suspect]:
    """Return those of the forward and then those of the backward, each in the order of the pass."""
    if not measurement.result_is_finite or measurement.dtype not in _OUTPUT_TOLERANCE:
        return []
    found = [*_jumps(measurement)]
    for overflow in measurement.overflows:
        if overflow.hidden:
            call = overflow.call
            found.append(Suspect(Harm.OVERFLOW, call.module, math.inf, overflow.time, call))
    for module, choices in measurement.choices.items():
        if choices.share > _CHOICE_TOLERANCE:
            found.append(Suspect(Harm.CHOICE, module, choices.share, choices.time))
    end = len(measurement.timeline)
    for buffer, share in measurement.lost_updates.items():
        if share > _UPDATE_TOLERANCE:
            found.append(Suspect(Harm.BUFFER, parent_of(buffer), share, end, victim=buffer))
    return sorted(found, key=lambda each: (each.harm is Harm.GRADIENT, each.time))


def nearby_modules(measurement: Measurement, suspect: Suspect) -> list[str]:
    """Return the suspect and then the modules that ran before it, the latest first.

    A backward also uses what its forward saved, so the modules before that forward count too.
    """
    earlier = measurement.timeline[: suspect.time + 1][::-1]
    if suspect.harm in (Harm.GRADIENT, Harm.INNER_GRADIENT) and suspect.call is not None:
        forward = suspect.call.forward
        upstream = earlier[earlier.index(forward) :] if forward in earlier else []
        earlier = [each for each in chain(*zip_longest(upstream, earlier)) if each is not None]
    victim = (
        [suspect.victim] if suspect.harm is Harm.GRADIENT and suspect.victim is not None else []
    )
    names = [suspect.module, *victim, *(call.module for call in earlier)]
    return list(dict.fromkeys(names))[:_NEARBY]


def nearby_casts(measurement: Measurement, suspect: Suspect) -> list[Cast]:
    """Return the casts of the `nearby_modules` that ran before the fault showed, nearest first."""
    earlier = [cast for cast, time in reversed(measurement.casts.items()) if time <= suspect.time]
    modules = nearby_modules(measurement, suspect)
    return [cast for name in modules for cast in earlier if cast.module == name]


def only_cancels(measurement: Measurement, suspect: Suspect, module: nn.Module | None) -> bool:
    """Whether a norm hands on a gradient that is truly zero, as under `layer_norm(x).mean()`."""
    given = [each.size for each in measurement.handovers if each.taker == suspect.call]
    made = [each.size for each in measurement.handovers if each.giver == suspect.call]
    normalises = any(word in type(module).__name__ for word in ("Norm", "Softmax"))
    return normalises and bool(given and made) and max(made) < _CANCELLED * max(given)


def _jumps(measurement: Measurement) -> Iterator[Suspect]:
    given: dict[ModuleCall | None, float] = defaultdict(float)
    weights = [
        Handover(each.giver, None, each.error, each.time)
        for each in measurement.weight_gradients.values()
    ]
    for each in sorted([*measurement.handovers, *weights], key=lambda each: each.time):
        giver, taker, error, time, _ = each
        jump = _GRADIENT_JUMP if giver.backward else _JUMP
        if error > jump * max(given[giver], given[giver.forward]):
            if not giver.backward and error > _OUTPUT_TOLERANCE[measurement.dtype]:
                yield Suspect(Harm.OUTPUT, giver.module, error, time, giver, taker)
            elif giver.backward and _is_wrong(error):
                yield from _harmed_by(measurement, each)
        given[taker] = max(given[taker], error)


def _harmed_by(measurement: Measurement, cause: Handover) -> Iterator[Suspect]:
    """A wrong gradient matters only if it arrives wrong: at a weight, or back in the forward."""
    giver, time = cause.giver, cause.time
    for each in _inner_gradients(measurement):
        if each.time >= time and _is_wrong(each.error):
            yield Suspect(Harm.INNER_GRADIENT, giver.module, each.error, time, giver, each.taker)
            return
    if measurement.scale is not None and measurement.gradients_are_finite:
        for name, weights in measurement.weight_gradients.items():
            if weights.time >= time and _is_wrong(weights.error):
                yield Suspect(Harm.GRADIENT, giver.module, weights.error, time, giver, victim=name)
                return


def _inner_gradients(measurement: Measurement) -> Iterator[Handover]:
    for each in measurement.handovers:
        if each.giver.backward and not (each.taker and each.taker.backward):
            yield each


def _is_wrong(gradient_error: float) -> bool:
    return _GRADIENT_TOLERANCE < gradient_error < _ONLY_NOISE
