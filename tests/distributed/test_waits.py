"""What a healthy step adds in each entry point. docs/benchmarks.md has the same table."""

import sys

import pytest
import torch.distributed as dist
from torch.overrides import TorchFunctionMode

from precision_plugin import protect
from precision_plugin.base.ranks import Ranks
from tests.helpers import engines, framework_jobs, jobs
from tests.helpers.entry_points import reset_accelerate
from tests.helpers.kit import batches
from tests.helpers.queued import READS, is_a_read_of_ours


class Counts(TorchFunctionMode):
    """Counts the package's reads of the device, and the collectives of its own group."""

    def __init__(self):
        super().__init__()
        self.reads, self.marks = 0, []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if getattr(func, "__name__", "") in READS:
            self.reads += is_a_read_of_ours(sys._getframe(1))
        return func(*args, **kwargs or {})

    def mark(self, *_):
        self.marks.append((self.reads, Ranks.world()._group._get_sequence_number_for_group()))

    def marking(self, optimizer):
        optimizer.register_step_post_hook(self.mark)
        return optimizer


def zero(model, stage, counts, data, accumulate, settings):
    engine = engines.make_engine(engines.config_of(stage, engines.FP16, accumulate), model)
    protect(engine, check=settings["check"], init_scale=settings["init_scale"])
    for start in range(0, len(data), accumulate):
        engines.feed(engine, data[start : start + accumulate])
        counts.mark()


def _healthy_step(loop, wrap, check, accumulate):
    model, data = jobs.new_model(), batches(14 * accumulate)[dist.get_rank() :: 2]
    settings = {"dtype": "fp16", "init_scale": 64, "clip": None, "check": check}
    with Counts() as counts:
        optimizer = counts if loop is zero else lambda model: counts.marking(jobs.momentum(model))
        loop(model, wrap, optimizer, data, accumulate, settings)
    reset_accelerate()
    before, after = counts.marks[5:7]  # a step with no snapshot
    return after[0] - before[0], after[1] - before[1]


# Reads and collectives with "call" at accumulation 1, then at 8, and then the same with "step".
@pytest.mark.parametrize(
    ("loop", "wrap", "expected"),
    [
        (jobs.closure, jobs.ddp, [(1, 2), (1, 2), (1, 2), (1, 2)]),
        (jobs.automatic, jobs.ddp, [(1, 2), (8, 9), (1, 2), (1, 2)]),
        (jobs.own_loop, jobs.ddp, [(2, 2), (9, 2), (1, 1), (1, 1)]),
        (framework_jobs.fabric, jobs.ddp, [(2, 2), (9, 2), (1, 1), (1, 1)]),
        (framework_jobs.accelerate, jobs.ddp, [(2, 2), (9, 2), (1, 1), (1, 2)]),
        (framework_jobs.hf_trainer, jobs.ddp, [(2, 3), (9, 3), (1, 2), (1, 2)]),
        (jobs.closure, jobs.fsdp, [(1, 2), (1, 16), (1, 2), (1, 2)]),
        (jobs.own_loop, jobs.fsdp, [(2, 3), (16, 17), (1, 1), (1, 1)]),
        (zero, 2, [(2, 2), (16, 9), (1, 2), (1, 2)]),
        (zero, 3, [(2, 3), (16, 17), (1, 2), (1, 2)]),
    ],
)
def test_the_reads_and_collectives_of_a_healthy_step(pair, loop, wrap, expected):
    ways = [(check, accumulate) for check in ("call", "step") for accumulate in (1, 8)]
    assert [pair(_healthy_step, loop, wrap, *way)[0] for way in ways] == expected
