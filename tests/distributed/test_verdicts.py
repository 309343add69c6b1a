"""A fault on one rank gives one verdict on both."""

import itertools
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy

from tests.helpers.jobs import (
    SET_UPS,
    Ending,
    agreed,
    assert_like_fp32,
    automatic,
    closure,
    data_of,
    ddp,
    fsdp,
    manual,
    new_model,
    own_loop,
    train,
)

FAULTS = {
    None: ([], []),
    "rescale": (["rescale"], []),
    "promote": (["promote"], ["hot"]),
    "raises": (["promote"], ["gate"]),
    "backward": (["promote"], ["gate"]),
    "skip": (["skip"], []),
    "rollback": (["rollback"], []),
}


@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.parametrize(
    ("loop", "wrap", "fault"),
    # Under FSDP the rank that did not raise is left waiting. test_ranks.py has that.
    [
        (*each, fault)
        for each in SET_UPS
        for fault in FAULTS
        if (each[1], fault) != (fsdp, "raises")
    ],
)
def test_both_ranks_end_alike_and_as_fp32_does(pair, loop, wrap, fault, accumulate):
    ending = agreed(pair(train, loop, wrap, fault, accumulate))
    assert (ending.actions, ending.promoted) == FAULTS[fault]
    if fault not in (None, "rescale"):
        assert "on rank 1" in ending.messages[0]
        assert [log.count(ending.messages[0]) for log in pair.logs] == [1, 0]
    if fault != "rollback" and (fault, loop, accumulate) != ("skip", manual, 3):
        assert_like_fp32(ending, fault, accumulate)


@pytest.mark.parametrize("wrap", [ddp, fsdp])
@pytest.mark.parametrize("loop", [closure, own_loop, automatic])
def test_a_blow_up_that_one_rank_causes_is_rolled_back(pair, loop, wrap):
    ending = agreed(pair(train, loop, wrap, "diverge", dtype="bf16"))
    assert (ending.actions, ending.promoted) == (["rollback"], [])


def _with_a_burst(loop, wrap, factor, steps, ranks):
    def make_optimizer(model):
        optimizer, updates = torch.optim.Adam(model.parameters(), 0.01), itertools.count(1)

        def follow(*_):
            is_high = 24 <= next(updates) < 24 + steps and dist.get_rank() in ranks
            optimizer.param_groups[0]["lr"] = 0.01 * factor if is_high else 0.01

        optimizer.register_step_post_hook(follow)
        return optimizer

    model, data = new_model(), data_of(dist.get_rank()) * 4
    guard = loop(model, wrap, make_optimizer, data, 1, {"dtype": "bf16", "clip": None})
    return Ending.of(guard, model)


@pytest.mark.parametrize(
    ("loop", "wrap", "factor", "steps", "ranks"),
    [
        (closure, ddp, 300, 8, (0, 1)),
        (automatic, fsdp, 300, 8, (1,)),
        (own_loop, fsdp, 60, 1, (1,)),
    ],
)
def test_a_burst_is_one_rollback_even_if_one_rank_has_it(pair, loop, wrap, factor, steps, ranks):
    ending = agreed(pair(_with_a_burst, loop, wrap, factor, steps, ranks))
    assert ending.actions == ["rollback"]
    assert "before step 24." in ending.messages[0]


@pytest.mark.parametrize("wrap", [ddp, fsdp])
def test_clipping_uses_the_norm_of_the_whole_gradient(pair, wrap):
    assert_like_fp32(agreed(pair(train, closure, wrap, clip=0.3)), clip=0.3)


@pytest.mark.parametrize("fault", ["promote", "raises", "backward", "skip", "rollback"])
@pytest.mark.parametrize("loop", [closure, own_loop])
@pytest.mark.parametrize(
    "option", ["gradient_as_bucket_view", "find_unused_parameters", "static_graph"]
)
def test_ddp_options_with_buffers_and_dropout(pair, option, loop, fault):
    wrap, model = partial(ddp, **{option: True}), {"batch_norm": True, "dropout": 0.1}
    ending = agreed(pair(train, loop, wrap, fault, model=model))
    assert (ending.actions, ending.promoted) == FAULTS[fault]


@pytest.mark.parametrize("wrap", [ddp, partial(ddp, static_graph=True), fsdp])
@pytest.mark.parametrize("loop", [closure, own_loop])
def test_half_precision_raises_on_every_rank_from_the_first_step(pair, loop, wrap):
    if wrap is fsdp and torch.__version__ < "2.13":
        pytest.skip("this torch cannot reset FSDP after an exception")
    ending = agreed(pair(train, loop, wrap, batch={"raises": True}))
    assert ending.promoted == ["gate"]
    assert_like_fp32(ending)


@pytest.mark.parametrize("wrap", [ddp, fsdp])
@pytest.mark.parametrize(
    ("fault", "action"),
    [("promote", "promote"), ("rescale", "rescale"), ("skip", "skip"), ("rollback", "rollback")],
)
def test_with_the_loss_computed_outside_the_model(pair, wrap, fault, action):
    ending = agreed(pair(train, own_loop, wrap, fault, 3, batch={"outside": True}))
    assert ending.actions == [action]


@pytest.mark.parametrize("wrap", [ddp, fsdp])
def test_a_lasting_backward_fault_is_found_with_the_loss_outside(pair, wrap):
    ending = agreed(
        pair(train, own_loop, wrap, batch={"outside": True, "steep": True}, init_scale=64)
    )
    assert (ending.promoted, ending.scale) == (["gate"], 64)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="it cannot reset FSDP after an exception")
def test_fsdp_that_gathers_half_weights(pair):
    wrap = partial(fsdp, mp_policy=MixedPrecisionPolicy(torch.half, cast_forward_inputs=False))
    ending = agreed(pair(train, closure, wrap, "promote"))
    assert ending.promoted == ["hot", "norm"]  # on a CPU, half weights take no fp32 input
    assert_like_fp32(ending, "promote")
