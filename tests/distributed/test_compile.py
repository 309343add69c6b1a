"""A compiled model on two ranks, with the fault on one."""

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from precision_plugin import Guard, protect
from tests.helpers.engines import FP16, assert_like_fp32, config_of, ending_of, feed, make_engine
from tests.helpers.jobs import agreed, data_of, new_model
from tests.helpers.kit import Compiler, sgd


def _loud_on_rank_1():
    """The gain is a tensor, so that the fault itself needs no other graph."""
    data = data_of(dist.get_rank(), "promote")
    return [batch | {"gain": torch.tensor(float(batch.get("gain", 1)))} for batch in data]


def _deepspeed(stage, way, exclude):
    """`engine.compile` takes in DeepSpeed's own hooks, which `fullgraph` would refuse."""
    compiler = Compiler()
    model = compiler(new_model()) if way == "wrapped" else new_model()
    engine = make_engine(config_of(stage, FP16, 3), model)
    if way == "before protect":
        engine.compile(compiler.backend)
    guard = protect(engine, exclude=exclude)
    if way == "after protect":
        engine.compile(compiler.backend)
    feed(engine, _loud_on_rank_1())
    ending = ending_of(engine, guard)
    ending.weights = {k.removeprefix("_orig_mod."): v for k, v in ending.weights.items()}
    feed(engine, _loud_on_rank_1()[:3])  # rank 0 has only now heard of the promotion
    return ending, compiler.runs


@pytest.mark.parametrize(
    ("stage", "way", "exclude"),
    [
        (0, "wrapped", ()),
        (2, "wrapped", ["hot", "norm"]),
        (1, "before protect", ()),
        (2, "after protect", ()),
    ],
)
def test_a_deepspeed_engine(pair, stage, way, exclude):
    endings, runs = zip(*pair(_deepspeed, stage, way, exclude), strict=True)
    assert agreed(endings).promoted == ([] if exclude else ["hot", "norm"])
    assert all(runs)
    assert way != "wrapped" or list(map(len, runs)) == [1 if exclude else 2] * 2
    assert_like_fp32(endings[0], "promote")


def _ddp(inside):
    model, compiler = new_model(), Compiler()
    if inside:
        wrapped = DistributedDataParallel(compiler(model))
    else:
        wrapped = torch.compile(DistributedDataParallel(model), backend=compiler.backend)
    guard = Guard(wrapped, sgd(model), dtype="fp16", init_scale=256)
    applied = [guard.step(wrapped, batch).applied for batch in _loud_on_rank_1()]
    return all(applied), guard.promoted, len(compiler.runs), model.head.weight.tolist()


@pytest.mark.parametrize("inside", [True, False])
def test_ddp(pair, inside):
    first, second = pair(_ddp, inside)
    assert first == second
    assert first[:3] == (True, ["hot"], 2)
