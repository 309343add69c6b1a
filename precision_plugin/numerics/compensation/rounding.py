"""From fp32 to bf16 and back, without losing small changes.

A bf16 number is the top 16 bits of an fp32 number, so all of this is integer arithmetic::

    bits      = fp32_bits + (dither >> 8)       # a weight keeps 24 bits
    weight    = (bits + 0x8000) >> 16           # the nearest bf16
    remainder = int8(bits >> 8)                 # negative if the weight was rounded up

    moment    = (fp32_bits + dither) >> 16      # optimizer state keeps 16

Adding a dither that is uniform over the dropped bits is stochastic rounding: right on average.
Rounded to the nearest, Adam's second moment could never decay by its 0.1% a step.
"""

import math

import torch
from torch import Tensor

_GOLDEN_RATIO = 0x9E3779B9
"""Its fractional part, in 32 bits."""


def dither_at(step: int) -> int:
    """Return 16 bits that depend only on the step, so ranks and resumed runs round alike.

    Multiples of the golden ratio cover their range more evenly than random numbers do, so the
    errors of a slow decay cancel where random ones would add up.
    """
    return (step * _GOLDEN_RATIO >> 16) & 0xFFFF


def widen_weight(weight: Tensor, remainder: Tensor) -> Tensor:
    """Return the fp32 value of a bf16 weight and its remainder."""
    wide = weight.float()
    # A weight that was set to zero since the last step, as by pruning, would borrow into a NaN.
    wide.view(torch.int32).add_((remainder * weight.bool()).int(), alpha=256)
    return wide


def round_weight(wide: Tensor, weight: Tensor, remainder: Tensor, dither: int | Tensor) -> None:
    """Write `wide` into a bf16 weight and its remainder. `wide` is used up."""
    bits = _bits(wide).add_(dither >> 8).bitwise_right_shift_(8)
    remainder.copy_(bits)
    weight.view(torch.int16).copy_(bits.add_(0x80).bitwise_right_shift_(8))


def round_state(wide: Tensor, narrow: Tensor, dither: int | Tensor) -> None:
    """Write `wide` into a bf16 tensor. `wide` is used up."""
    narrow.view(torch.int16).copy_(_bits(wide).add_(dither).bitwise_right_shift_(16))


def _bits(wide: Tensor) -> Tensor:
    # CUDA's NaN is 0x7FFFFFFF, and adding to that would carry into a zero. Ours is 0x7FC00000.
    return wide.nan_to_num_(math.nan, math.inf, -math.inf).view(torch.int32)
