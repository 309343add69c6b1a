"""`torch.compile` with `fullgraph=True`, so that a graph break of ours would be an error."""

import itertools
import math
import shutil
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from accelerate.utils import extract_model_from_parallel
from torch import nn
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.checkpoint import checkpoint
from transformers import T5Config, T5ForConditionalGeneration

from precision_plugin import Guard, SafeMixedPrecision, protect
from tests.helpers import entry_points
from tests.helpers.entry_points import Task, loader, make_accelerator, make_trainer, promoted
from tests.helpers.kit import (
    DEVICE,
    LOUD,
    Apply,
    Compiler,
    Net,
    Predictor,
    actions,
    assert_same,
    batches,
    build,
    line_of,
    only,
    sgd,
    train_stock,
)

FP16 = {"dtype": "fp16", "init_scale": 16}

every_entry_point = pytest.mark.parametrize("train", entry_points.ALL)


@pytest.fixture(params=["wrapped", "in place", "one child"])
def compiler(request, train):
    if (request.param, train) == ("one child", entry_points.hf_trainer):
        try:
            extract_model_from_parallel(nn.Sequential(torch.compile(nn.Linear(1, 1))))
        except KeyError:
            pytest.skip("this Accelerate cannot unwrap a model with a compiled child")
    return Compiler(request.param)


@every_entry_point
def test_a_healthy_run_is_compiled_once_and_matches_eager(train, compiler):
    eager, model = build(batch_norm=True), build(batch_norm=True)
    train_stock(eager, sgd(eager), batches(6), torch.float16, init_scale=16)
    train(compiler(model), sgd(model), batches(6), **FP16)
    assert compiler.runs == [6]
    assert_same(compiler.undo(model), eager)


@every_entry_point
def test_an_exclusion_holds_in_the_forward_and_backward_graphs(train, compiler):
    eager, model = build(gain=LOUD), build(gain=LOUD)
    train(eager, sgd(eager), batches(4), exclude="hot", **FP16)
    guard = train(compiler(model), sgd(model), batches(4), exclude="hot", **FP16)
    assert (compiler.runs, guard.incidents) == ([4], [])
    assert_same(compiler.undo(model), eager)
    assert torch._functorch.config.backward_pass_autocast == "same_as_forward"


@every_entry_point
def test_a_promotion_costs_one_recompile(train, compiler):
    fp32, model = build(gain=LOUD), build(gain=LOUD)
    train_stock(fp32, sgd(fp32), batches(5))
    guard = train(compiler(model), sgd(model), batches(5), **FP16)
    assert (promoted(guard), actions(guard)) == (["hot"], ["promote"])
    assert len(compiler.runs) == 2
    assert compiler.runs[1] >= 4
    assert_same(compiler.undo(model), fp32, 1e-2)


@every_entry_point
def test_a_skip_and_a_rescale_cost_none(train, compiler):
    model = build()
    guard = train(compiler(model), sgd(model), batches(5, bad=[2]), dtype="fp16", init_scale=2**24)
    assert set(actions(guard)) == {"rescale", "skip"}
    assert len(compiler.runs) == 1


@every_entry_point
def test_nor_do_audits_skips_and_rollbacks_once_a_module_is_promoted(train):
    class Residual(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = nn.Linear(16, 16)

        def forward(self, x):
            return (x + self.inner(x)) * 1e6

    class Poisoning(torch.optim.SGD):
        def step(self):
            super().step()
            if next(steps) == 6:
                model.head.weight.data[0, 0] = math.nan

    model, compiler, steps = build(middle=Residual()), Compiler(), itertools.count()
    optimizer = Poisoning(model.parameters(), 0.01)
    guard = train(compiler(model), optimizer, batches(103, bad=[3]), **FP16)
    assert (promoted(guard), actions(guard)) == (["middle"], ["promote", "skip", "rollback"])
    assert len(compiler.runs) == 2


@every_entry_point
def test_a_backward_fault_is_traced_to_its_line(train):
    def faint(x):
        return x + ((x * 1e-5) ** 2).sqrt().to(x.dtype)

    model = build(middle=Apply(faint))
    guard = train(Compiler()(model), sgd(model), batches(10), audit=False, **FP16)
    assert promoted(guard) == ["middle"]
    assert "sqrt" in line_of(only(guard, "promote"), __file__)


@pytest.mark.parametrize("exclude", [(), nn.Linear])
def test_a_compiled_loss_function(exclude):
    model, compiler = build(gain=LOUD), Compiler()
    loss_fn = compiler(lambda batch: 2 * model(batch))
    guard = Guard(model, sgd(model), exclude=exclude, **FP16)
    assert all(guard.step(loss_fn, batch).applied for batch in batches(4))
    assert (guard.promoted, len(compiler.runs)) == (([], 1) if exclude else (["hot"], 2))


def start_late(way, model, **settings):
    """Return the guard, and a loop that trains on a function of the batch."""
    if way == "accelerate":
        guard = protect(accelerator := make_accelerator(), **settings)
        model, optimizer = accelerator.prepare(model, sgd(model))
        context, backward, step = nullcontext, accelerator.backward, optimizer.step
    else:
        guard = Guard(model, optimizer := sgd(model), **settings)
        context, backward, step = guard.autocast, guard.backward, guard.step

    def train(loss_fn, data):
        for batch in data:
            with context():
                loss = loss_fn(batch)
            backward(loss)
            step()
            optimizer.zero_grad()

    return guard, train


@pytest.mark.parametrize("way", ["guard", "accelerate"])
@pytest.mark.parametrize("how", ["wrapped", "in place"])
def test_a_model_that_is_compiled_after_it_was_handed_over(way, how):
    eager, model, compiler = build(gain=LOUD), build(gain=LOUD), Compiler(how)
    start_late(way, eager, **FP16)[1](eager, batches(4))
    guard, train = start_late(way, model, **FP16)
    train(compiler(model), batches(4))
    assert (guard.promoted, actions(guard), compiler.runs) == (["hot"], ["promote"], [1, 3])
    assert_same(model, eager)


@pytest.mark.parametrize("way", ["guard", "accelerate"])
@pytest.mark.parametrize("exclude", [(), "hot"])
def test_a_function_compiled_around_the_model_keeps_exclusions_and_says_what_it_hides(way, exclude):
    model, compiler = build(gain=LOUD), Compiler()
    guard, train = start_late(way, model, exclude=exclude, min_scale=FP16["init_scale"], **FP16)
    train(compiler(lambda batch: 2 * model(batch)), batches(3))
    assert (compiler.runs, actions(guard)) == ([3], [] if exclude else ["skip"] * 3)
    assert all("compile the model in its place" in each.message for each in guard.incidents)


@pytest.mark.parametrize("breaks", [False, True])
def test_a_frozen_half_norm_keeps_its_weights_and_updates_its_statistics(breaks):
    class Norm(nn.BatchNorm1d):
        def forward(self, x):
            if breaks:
                torch._dynamo.graph_break()
            return super().forward(x)

    def train(compiler):
        model = build(middle=Norm(16))
        weight = model.middle.half().requires_grad_(False).weight
        guard = Guard(model, sgd(model), exclude="middle", **FP16)
        assert all(guard.step(compiler(model), batch).applied for batch in batches(3))
        assert model.middle.weight is weight
        return model

    compiler = partial(torch.compile, backend=Compiler().backend, fullgraph=not breaks)
    assert_same(train(compiler), train(lambda model: model), 1e-3)


@pytest.mark.parametrize("exclude", ["wo", "T5Block", "T5Stack"])
def test_a_transformers_model_with_frozen_half_weights(exclude):
    def losses(compiler):
        torch.manual_seed(0)
        sizes = {"d_model": 8, "d_ff": 8, "d_kv": 4, "num_heads": 2, "num_layers": 1}
        config = T5Config(vocab_size=16, dropout_rate=0.0, decoder_start_token_id=0, **sizes)
        model = T5ForConditionalGeneration(config).to(DEVICE).half().requires_grad_(False)
        model.shared.requires_grad_(True)
        guard, compiled = Guard(model, sgd(model), exclude=exclude, **FP16), compiler(model)
        ids = torch.arange(8, device=DEVICE).view(2, 4)
        loss_fn = partial(compiled, input_ids=ids, labels=ids, use_cache=False)
        return [guard.step(loss_fn).loss for _ in range(3)]

    assert losses(compiler := Compiler()) == pytest.approx(losses(lambda model: model), rel=1e-3)
    assert compiler.runs == [3]


class Stack(nn.Module):
    def __init__(self, blocks, loud, checkpointing=False):
        super().__init__()
        self.blocks = nn.ModuleList(Predictor(LOUD if i in loud else 1) for i in range(blocks))
        self.first = nn.Linear(4, 4)
        self.checkpointing = checkpointing

    def forward(self, batch):
        x, total = self.first(batch["x"]), 0
        for block in self.blocks:
            total += checkpoint(block, x, use_reentrant=False) if self.checkpointing else block(x)
        return F.mse_loss(total, batch["y"])


@pytest.mark.parametrize("exclude", ["hot", Predictor])
def test_like_blocks_share_a_graph(exclude):
    model, compiler = build(Stack, 12, loud=range(12)), Compiler("in place")
    for block in model.blocks:
        compiler(block)
    guard = entry_points.closure(model, sgd(model), batches(2), exclude=exclude, **FP16)
    assert (guard.incidents, compiler.runs) == ([], [24])


@pytest.mark.parametrize("train", [entry_points.closure, entry_points.own_loop])
@pytest.mark.parametrize("whole", [True, False])
def test_activation_checkpointing_over_frozen_half_weights(train, whole):
    eager, model = (build(Stack, 2, loud=[0], checkpointing=True) for _ in range(2))
    for block in (*eager.blocks, *model.blocks):
        block.hot.half().requires_grad_(False)
    compiler = Compiler("in place")
    for part in [model] if whole else model.blocks:
        compiler(part)
    train(eager, sgd(eager), batches(3), **FP16)
    guard = train(model, sgd(model), batches(3), **FP16)
    assert (guard.promoted, actions(guard), len(compiler.runs)) == (
        ["blocks.0.hot"],
        ["promote"],
        2,
    )
    assert_same(model, eager, 1e-4)


@pytest.mark.parametrize("train", [entry_points.closure, entry_points.own_loop])
@pytest.mark.parametrize("op", ["cond", "flex_attention"])
def test_a_model_with_a_higher_order_op_is_audited_and_healed(train, op, caplog):
    """`flex_attention` has no backward on a CPU, so it is given the inputs."""
    torch.compiler.reset()
    attend = torch.compile(flex_attention, backend="aot_eager")

    class Model(Net):
        def predict(self, x):
            if op == "cond":
                return super().predict(torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)))
            wide = x.repeat(1, 4)[None, None]
            return super().predict(attend(wide, wide, wide)[0, 0, :, :4])

    model = build(Model, gain=LOUD)
    guard = train(model, sgd(model), batches(3), **FP16)
    assert (guard.promoted, actions(guard)) == (["hot"], ["promote"])
    assert "audit" not in caplog.text


def test_an_overflow_inside_such_an_op_is_laid_to_its_module():
    def steep(x):
        return torch.cond(x.sum() > 0, lambda x: (x * 1e6,), lambda x: (x * -1e6,), (x,))[0]

    torch.compiler.reset()
    model = build(middle=Apply(steep))
    guard = entry_points.closure(model, sgd(model), batches(2), **FP16)
    assert (only(guard, "promote").module, only(guard, "promote").op) == ("middle", "cond")


def test_a_compiled_optimizer_is_backed_off_with_no_recompile():
    def train(compiler, rate):
        model = build()
        groups = [{"params": [weight]} for weight in model.head.parameters()]
        optimizer = torch.optim.Adam(groups, rate)
        optimizer.step = compiler(optimizer.step)
        guard = Guard(model.requires_grad_(False).head.requires_grad_(), optimizer, **FP16)
        for step, batch in enumerate(batches(16)):
            if step in (5, 6):
                model.head.weight.data[0, 0] = math.nan
            guard.step(model, batch)
        assert actions(guard) == ["rollback"] * 2
        return model

    compiler, rate = Compiler(), torch.tensor(0.01)
    model = train(partial(torch.compile, backend=compiler.backend), rate)
    assert_same(model, train(lambda step: step, 0.01), 1e-4)
    assert len(compiler.runs) <= 2
    assert rate == torch.tensor(0.01)


def test_a_compiled_lightning_module():
    model, compiler = build(gain=LOUD), Compiler()
    trainer = make_trainer(precision=SafeMixedPrecision(**FP16))
    trainer.fit(compiler(Task(model, sgd(model))), loader(batches(4)))
    assert (promoted(trainer.precision_plugin.guard), len(compiler.runs)) == (["hot"], 2)


@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler")
@pytest.mark.not_simulated("Triton")
def test_the_default_back_end():
    """Inductor keeps fp32 between the ops that it fuses, so the fault is in a product."""
    torch.compiler.reset()
    fp32, model = build(gain=LOUD), build(gain=LOUD)
    train_stock(fp32, sgd(fp32), batches(3))
    compiled = torch.compile(model, fullgraph=True)
    guard = entry_points.closure(compiled, sgd(model), batches(3), **FP16)
    assert guard.promoted == ["hot"]
    assert_same(model, fp32, 1e-2)
