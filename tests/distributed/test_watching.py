"""On two ranks, an observed run is stock's, and a listener on one rank can end the run on both."""

import pytest

from tests.helpers import engines, framework_jobs, jobs, watching_jobs
from tests.helpers.jobs import FAULTY, ddp, fsdp
from tests.helpers.programs import differences

LOOPS = [
    *((loop, ddp) for loop in (jobs.closure, jobs.one_line, jobs.automatic, jobs.manual)),
    *((loop, ddp) for loop in (framework_jobs.accelerate, framework_jobs.hf_trainer)),
    *((loop, fsdp) for loop in (jobs.closure, jobs.one_line, jobs.automatic)),
]
ENGINES = {
    "stage 0": engines.config_of(0, engines.BF16),
    "stage 1": engines.config_of(1, engines.FP16, accumulate=2),
    "stage 2": engines.config_of(2, engines.FP16),
    "stage 2 in bf16": engines.config_of(2, engines.BF16),
    "stage 3": engines.config_of(3, engines.FP16),
    "autocast": engines.config_of(2, engines.autocast("float16")),
}


@pytest.mark.parametrize(("loop", "wrap"), LOOPS)
@pytest.mark.parametrize(
    ("fault", "dtype", "accumulate", "first"),
    [
        ("promote", "fp16", 1, "promote"),
        ("lasting", "fp16", 2, "promote"),
        ("lasting", "fp16", 3, "promote"),
        ("backward", "fp16", 1, "promote"),
        ("skip", "bf16", 1, "skip"),
    ],
)
def test_an_observed_run_is_stocks(pair, loop, wrap, fault, dtype, accumulate, first):
    stock = pair(watching_jobs.stock, wrap, fault, dtype, accumulate, {})
    endings = pair(jobs.train, loop, wrap, fault, accumulate, dtype=dtype, observe=True)
    for ours, theirs in zip(endings, stock, strict=True):
        assert differences(ours.weights, theirs) == []
        assert (ours.promoted, ours.actions[0]) == ([], first)
        assert "failure" not in ours.actions


@pytest.mark.parametrize("wrap", [ddp, fsdp])
@pytest.mark.parametrize("fault", ["promote", "backward", "rollback"])
def test_so_is_one_whose_loss_is_outside_the_model(pair, wrap, fault):
    outside = {"outside": True}
    stock = pair(watching_jobs.stock, wrap, fault, "fp16", 1, outside)
    endings = pair(jobs.train, jobs.own_loop, wrap, fault, batch=outside, observe=True)
    for ours, theirs in zip(endings, stock, strict=True):
        assert differences(ours.weights, theirs) == []
    assert endings[0].actions == endings[1].actions != []


@pytest.mark.parametrize("name", ENGINES)
@pytest.mark.parametrize("fault", ["promote", "backward", "skip"])
def test_an_observed_engine_is_stocks(pair, name, fault):
    stock, ours = (pair(watching_jobs.engine, ENGINES[name], fault, each) for each in (False, True))
    for (theirs, _), (weights, said) in zip(stock, ours, strict=True):
        assert differences(weights, theirs) == []
        if fault == "skip":
            assert said[0][0] == "skip"
        elif "fp16" in ENGINES[name] or (name, fault) == ("autocast", "promote"):
            assert said[0] == ("promote", {"promote": "hot", "backward": "gate"}[fault])


@pytest.mark.parametrize(("loop", "wrap"), [*jobs.SET_UPS[:5], (framework_jobs.accelerate, ddp)])
@pytest.mark.parametrize(("rank", "fault"), [(0, "promote"), (1, "skip")])
def test_a_listener_on_one_rank_ends_the_run_on_both(pair, loop, wrap, rank, fault):
    ends = pair(watching_jobs.stopped_by, rank, fault, jobs.train, loop, wrap, fault)
    assert [args for args, _ in ends] == [(FAULTY,), (FAULTY,)]
    assert f"raised on rank {rank}" in ends[1 - rank][1][0]


def test_so_does_one_under_deepspeed(pair):
    job = engines.train, ENGINES["stage 2"], "skip"
    assert [args for args, _ in pair(watching_jobs.stopped_by, 0, "skip", *job)] == [(FAULTY,)] * 2
