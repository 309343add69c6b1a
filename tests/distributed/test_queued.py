"""Collectives that only queue, as NCCL's do. `pytest --queued` runs the other tests so too."""

import random
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

from precision_plugin import Guard, protect
from tests.helpers import engines, jobs
from tests.helpers.jobs import Ending, agreed, ddp

pytestmark = pytest.mark.timeout(90)

OUT_OF_STEP = "different numbers of the model's collectives"
SETTINGS = {"dtype": "fp16", "init_scale": 4096}


def zero(stage, model, optimizer, data, accumulate, settings):
    config = engines.config_of(stage, engines.FP16, accumulate)
    engine = engines.import_deepspeed().initialize(None, model, optimizer(model), config=config)[0]
    guard = protect(engine, **settings)
    engines.feed(engine, data)
    return engines.ending_of(engine, guard)


def wrapped(loop, wrap, model, optimizer, data, accumulate, settings):
    guard = loop(model, wrap, optimizer, data, accumulate, settings | {"clip": None})
    return Ending.of(guard, model)


LOOPS = {
    **{
        f"{loop.__name__} {wrap.__name__}": partial(wrapped, loop, wrap)
        for loop, wrap in jobs.SET_UPS
    },
    **{f"zero {stage}": partial(zero, stage) for stage in (2, 3)},
}
ACTIONS = {
    **{fault: fault for fault in ("rescale", "promote", "skip", "rollback")},
    **dict.fromkeys(["backward", "raises"], "promote"),
}


def _ending_or_error(name, *args):
    try:
        return LOOPS[name](*args)
    except RuntimeError as error:
        if OUT_OF_STEP not in "".join(getattr(error, "__notes__", ())):
            raise
        return str(error)


def _with_a_fault(name, fault, rank, index, accumulate):
    data, is_faulty = jobs.data_of(dist.get_rank())[:8], dist.get_rank() == rank
    if is_faulty:
        data[index] = jobs.data_of(1, fault)[jobs.FAULTY]

    def optimizer(model):
        return jobs.poisoning(jobs.momentum(model), fault, 1 + index // accumulate, rank)

    settings = SETTINGS | jobs.diagnosed_at_once(fault)
    return _ending_or_error(name, jobs.new_model(), optimizer, data, accumulate, settings)


@pytest.mark.parametrize("seed", range(20))
def test_a_fault_on_any_rank_and_step_leaves_the_ranks_equal(queued_pair, seed):
    draw = random.Random(seed)
    name, fault = list(LOOPS)[seed % len(LOOPS)], list(ACTIONS)[seed % len(ACTIONS)]
    rank, index, accumulate = draw.randrange(2), draw.randrange(6), draw.choice([1, 2])
    endings = queued_pair(_with_a_fault, name, fault, rank, index, accumulate)
    if fault == "raises" and name.endswith(("fsdp", "zero 3")):  # before the head is gathered
        assert endings[0] == endings[1]
        assert "without overflow" in endings[0]
    else:
        assert set(agreed(endings).actions) == {ACTIONS[fault]}


class Raises(jobs.Gate):
    """On rank 1, between the collectives of a forward or of a backward."""

    def forward(self, x, batch):
        def fail(_=None):
            if dist.get_rank() == 1:
                raise RuntimeError("a bad batch")

        if batch.get("fails") == "forward":
            fail()
        elif batch.get("fails") == "backward":
            x.register_hook(fail)
        dist.all_reduce(torch.ones(1))
        return x


def _lone_error(name, where, index):
    model, data = jobs.new_model(), jobs.data_of(dist.get_rank())[:3]
    model.gate, data[index]["fails"] = Raises(), where
    return _ending_or_error(name, model, jobs.momentum, data, 1, dict(SETTINGS))


# The first step is audited. Until its forward has ended, the gate's collective is not known of.
@pytest.mark.parametrize(("where", "index"), [("forward", 2), ("backward", 0), ("backward", 2)])
@pytest.mark.parametrize("name", LOOPS)
def test_an_error_that_leaves_a_collective_unpaired_is_raised_by_all(
    queued_pair, name, where, index
):
    assert queued_pair(_lone_error, name, where, index) == ("a bad batch",) * 2


def _meetings_in_a_step():
    model = jobs.new_model()
    guard = Guard(wrapper := ddp(model), jobs.momentum(model), **SETTINGS)
    for batch in jobs.data_of(dist.get_rank())[:7]:  # the last has no snapshot
        before = guard._run.ranks.meetings
        guard.step(wrapper, batch)
    return guard._run.ranks.meetings - before


def test_a_healthy_step_has_one_more_meeting_for_its_read(queued_pair):
    assert queued_pair(_meetings_in_a_step) == (3, 3)


def _losses_under_zero_3(prefetch, exclude):
    torch.manual_seed(0)
    block = nn.Sequential(nn.Linear(32, 32, bias=False), nn.Tanh(), nn.Linear(32, 32))
    model = nn.Sequential(nn.Linear(32, 32, bias=False), block, nn.Linear(32, 1))
    ahead = {"stage3_prefetch_bucket_size": prefetch, "stage3_max_reuse_distance": 0}
    engine = engines.make_engine(engines.config_of(3, engines.BF16, **ahead), model)
    guard, losses = protect(engine, exclude=exclude), []
    for _ in range(4):
        losses.append((engine(torch.randn(8, 32).bfloat16()).float() - 1).square().mean())
        engine.backward(losses[-1])
        engine.step()
    return torch.stack(losses).tolist(), len(guard.incidents)


@pytest.mark.parametrize("exclude", ["1", ""])
@pytest.mark.parametrize("prefetch", [1000, 5000], ids=["one weight", "several"])
def test_a_weight_that_is_fetched_ahead_is_left_until_its_turn(queued_pair, prefetch, exclude):
    ahead, in_turn = (queued_pair(_losses_under_zero_3, n, exclude)[0] for n in (prefetch, 0))
    assert ahead == (in_turn[0], 0)
