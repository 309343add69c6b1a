"""Tell gradients that need a lower loss scale from a fault in the backward."""

from collections.abc import Callable

from precision_plugin.base.parallel import local
from precision_plugin.diagnosis.search import probe_in_fp32
from precision_plugin.numerics.loss_scale import LossScale
from precision_plugin.numerics.regions import Regions
from precision_plugin.replay.outcome import Outcome
from precision_plugin.replay.replay import Replay


def find_finite_scale(replay: Replay, regions: Regions, scale: LossScale) -> float | None:
    """Return a lower scale at which a replay has sound gradients, if there is one."""
    for value in scale.values_to_probe():
        outcome = replay.probe(value)
        if outcome.ok:
            return None if value < scale.floor and _has_underflowed(replay, regions) else value
        if outcome.error is not None:
            break
    return None


def highest_finite(
    scales: list[float], attempt: Callable[[float], Outcome]
) -> tuple[float, Outcome] | None:
    """Search descending scales, and end with the gradients of the best one in place.

    One or two halvings are nearly always enough. If not, the floor says whether any scale will
    do, and bisection finds the highest.
    """
    too_high, good = -1, len(scales)
    index, outcome = 0, Outcome()
    while good - too_high > 1:
        outcome = attempt(scales[index])
        too_high, good = (too_high, index) if outcome.ok else (index, good)
        if good < len(scales):
            index = (too_high + good) // 2
        else:
            index = 1 if index == 0 else len(scales) - 1
    if good == len(scales):
        return None
    outcome = outcome if outcome.ok else attempt(scales[good])
    return (scales[good], outcome) if outcome.ok else None


def _has_underflowed(replay: Replay, regions: Regions) -> bool:
    """Whether the latest replay was finite only because it lost a gradient that fp32 has."""
    in_half = _which_are_zero(replay)
    if replay.ranks.all(not any(in_half)) or not probe_in_fp32(replay, regions, 1.0).ok:
        return False
    pairs = zip(in_half, _which_are_zero(replay), strict=False)
    return not replay.ranks.all(all(in_fp32 for is_zero, in_fp32 in pairs if is_zero))


def _which_are_zero(replay: Replay) -> list[bool]:
    grads = (grad for each in replay.measured() if (grad := each.grad) is not None)
    return [
        not (grad.coalesce().values() if grad.is_sparse else local(grad)).any() for grad in grads
    ]
