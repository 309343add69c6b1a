"""Where a non-finite value was born."""

import dataclasses
from enum import IntEnum

import torch


class Kind(IntEnum):
    """How it was born. When several origins reach the loss, the lowest is tried first."""

    INPUT = 0
    """A NaN in the batch, or an infinity that is not a mask."""
    RAISED = 1
    OVERFLOW = 2
    """A half op whose result is finite in fp32."""
    INVALID = 3
    """log(0), 0/0 and the like. The cause may be an underflow further up."""
    UNSEEN = 4
    """Made by a kernel that bypasses the dispatcher, or brought from outside the step."""
    MIXED = 5
    """A NaN made from infinities, as in the softmax of a fully masked row."""
    MASK = 6
    """An infinity that was written, or given, on purpose."""
    RECEIVED = 7
    """It came from another rank, which knows more. If none does, a sum over them overflowed."""
    INEXACT = 8
    """It is finite, but far from its value in fp32. Only the audit finds these."""


@dataclasses.dataclass(frozen=True)
class Origin:
    """The module, op and source line at which a fault began."""

    kind: Kind
    module: str | None = None
    op: str | None = None
    location: str | None = None
    dtype: torch.dtype | None = None
    in_backward: bool = False
    field: str | None = None
    """The batch field, weight or buffer that held the value before the step."""
    magnitude: float | None = None
    """For an overflow, the largest result in fp32."""
    message: str | None = None
    """For an exception, what it said."""
    rows: tuple[int, ...] = dataclasses.field(default=(), compare=False)
    """The first few rows of a batch field that are not finite."""
    refused_by_torch: bool = dataclasses.field(default=False, compare=False)
    """Whether the value then made one of torch's own argument checks raise."""
    rank: int | None = dataclasses.field(default=None, compare=False)
    """Where it was seen, in a run of several processes."""


def ranked_over_ranks(reached: list[Origin], sent: list[Origin]) -> list[Origin]:
    """Return the origins of what `reached` the ranks' results, the likeliest cause first.

    A rank loses sight of a fault that a collective leaves only in another's piece, so the cause
    may be among those that were `sent`. If it is not there either, a collective's sum overflowed.
    """
    if _comes_from_elsewhere(reached):
        reached = [*reached, *sent]
    found = [each for each in reached if each.kind is not Kind.RECEIVED]
    if _comes_from_elsewhere(reached):
        sums = [each for each in reached if each.kind is Kind.RECEIVED and each.module is not None]
        found += [dataclasses.replace(each, kind=Kind.OVERFLOW) for each in sums]
    return sorted(found, key=lambda origin: origin.kind)


def _comes_from_elsewhere(origins: list[Origin]) -> bool:
    kinds = {each.kind for each in origins}
    return Kind.RECEIVED in kinds and min(kinds) >= Kind.MIXED
