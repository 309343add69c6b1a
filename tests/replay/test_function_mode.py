"""A mode that is turned off at an awkward moment harms no call, and still leaves."""

import gc
import sys

import pytest
import torch
import torch.nn.functional as F
from torch.overrides import _get_current_function_mode_stack

from precision_plugin.replay.function_mode import OpenEndedMode


class PassingOn(OpenEndedMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("entering", ["handle_torch_function", "_pop_mode"])
def test_it_may_be_turned_off_and_collected_on_a_functions_way_to_it(entering):
    mode, x, interrupted = PassingOn(), torch.randn(2, 4), []
    expected = F.layer_norm(x, [4])

    def interrupt(frame, event, _):
        if event == "call" and frame.f_code.co_name == entering and not interrupted:
            interrupted.append(mode.turn_off())
            gc.collect(0)

    mode.turn_on()
    sys.setprofile(interrupt)
    try:
        result = F.layer_norm(x, [4])
    finally:
        sys.setprofile(None)
    gc.collect(0)
    assert interrupted
    assert torch.equal(result, expected)
    assert _get_current_function_mode_stack() == []
