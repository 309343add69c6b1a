"""Faults that stay finite are found, and a healthy run cannot tell that it was audited."""

import logging
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from precision_plugin import Guard, is_replaying
from precision_plugin.auditing.quick_products import QuickHalfProducts
from tests.helpers import entry_points, kit
from tests.helpers.kit import (
    DEVICE,
    Apply,
    Predictor,
    actions,
    adam,
    assert_same,
    attachments,
    batches,
    build,
    half_only,
    line_of,
    one_step,
    only,
    rms_norm,
    sgd,
    silent,
    train_stock,
)

FP16 = {"dtype": "fp16", "init_scale": 256}
every_entry_point = pytest.mark.parametrize("train", entry_points.ALL)


def step(model, batch=None, **settings):
    guard = Guard(model, sgd(model), **FP16 | settings)
    assert guard.step(model, batch or batches(1)[0]).applied
    return guard


def warnings_in(caplog):
    ours = [each for each in caplog.records if each.name == "precision_plugin"]
    return [e.getMessage() for e in ours if e.levelno >= logging.WARNING and "step" in e.msg]


@every_entry_point
def test_the_first_step_is_already_right(train):
    model, reference = silent(), silent()
    guard = train(model, sgd(model), batches(2), **FP16)
    assert entry_points.promoted(guard) == ["middle"]
    assert_same(model, train_stock(reference, sgd(reference), batches(2)), tolerance=2e-3)
    incident = only(guard, "promote")
    assert (incident.step, incident.op) == (0, "mul")
    assert "x * x" in line_of(incident, kit.__file__)
    assert f'exclude=["{incident.module}"]' in incident.message


def test_the_loss_may_be_computed_outside_the_model():
    model, (batch,) = build(Predictor, gain=3000, middle=Apply(rms_norm)), batches(1)
    guard, expected = Guard(model, sgd(model), **FP16), model(batch["x"])
    with guard.autocast():
        output = model(batch["x"])
    assert guard.promoted == ["middle"]
    torch.testing.assert_close(output.float(), expected, atol=0.01, rtol=0)


def test_it_can_be_turned_off():
    assert step(silent(), audit=False).incidents == []


def test_with_healing_off_it_names_the_module_and_goes_on(caplog):
    assert step(silent(), heal=False).incidents == []
    (warning,) = warnings_in(caplog)
    assert 'exclude=["middle"]' in warning


def test_one_fault_behind_another():
    layers = [Apply(rms_norm), Apply(lambda x: x.half() * 1000), Apply(rms_norm)]
    assert step(build(gain=3000, middle=nn.Sequential(*layers))).promoted == [
        "middle.0",
        "middle.2",
    ]


def test_an_overflow_in_one_row_of_thousands():
    x = torch.randn(8000, 4, device=DEVICE)
    x[5] *= 2000
    model = build(middle=Apply(rms_norm))
    assert step(model, {"x": x, "y": x[:, :2].tanh()}).promoted == ["middle"]


def test_an_infinity_that_a_clamp_hides():
    model = build(gain=3e5, middle=Apply(lambda x: x.clamp(-6e4, 6e4)))
    assert step(model).promoted == ["hot"]


def test_rounding_that_the_next_module_magnifies_is_blamed_on_its_maker():
    model = build(gain=500, middle=Apply(lambda x: x.float().sin()))
    guard = step(model, dtype="bf16", exclude=["embed"])
    assert guard.promoted == ["hot"]
    assert "middle is inexact in bf16" in only(guard, "promote").message


def test_positions_rounded_together_are_no_near_tie():
    def look_up(x):
        position = torch.arange(4096, 4112, device=x.device).to(x.dtype).long()
        return x[position - position[0] & 15]

    assert step(build(middle=Apply(look_up)), dtype="bf16").promoted == ["middle"]


def test_weights_that_stay_in_half():
    model = silent().bfloat16()
    model.middle = Apply(lambda x: (torch.arange(16, device=x.device) + 999).to(x.dtype).sin() * x)
    with pytest.warns(UserWarning, match="stay in bf16"):
        guard = step(model, dtype="bf16", master_weights=False)
    assert guard.promoted[0] == "middle"
    assert {p.dtype for p in model.parameters()} == {torch.bfloat16}


def test_a_large_half_model_is_never_widened_all_at_once():
    layers = nn.Sequential(*(nn.Embedding(2**20, 16, dtype=torch.half) for _ in range(3)))
    widened = []

    def forward(x):
        widened.append(sum(layer.weight.dtype == torch.float32 for layer in layers))
        return x + sum(layer(torch.arange(16, device=x.device)) for layer in layers)

    middle = Apply(forward)
    middle.layers = layers.requires_grad_(False)
    assert step(build(middle=middle)).promoted == []
    assert widened == [0]


def test_a_later_audit_finds_a_fault_that_was_not_there_at_first():
    model, (batch,) = build(middle=Apply(rms_norm)), batches(1)
    guard = Guard(model, sgd(model, 0), **FP16)
    for index in range(101):
        guard.step(model, batch | {"x": batch["x"] * (5000 if index > 50 else 1)})
    assert (guard.promoted, only(guard, "promote").step) == (["middle"], 100)


def test_a_rollback_does_not_bring_the_fault_back():
    model, data = silent(), batches(3)
    guard = Guard(model, sgd(model), **FP16)
    guard.step(model, data[0])
    model.head.weight.data[0, 0] = torch.nan
    guard.step(model, data[1])
    guard.step(model, data[2])
    assert "rollback" in actions(guard)
    assert guard.promoted == ["middle"]


def route(x):
    scores = x.float().abs() + 100
    top = scores.to(x.dtype).topk(2).indices
    return x * torch.zeros_like(x).scatter(1, top, 1)


def dtype_dependent_dropout(x):
    if x.dtype == torch.float32:
        torch.rand(3, device=x.device)  # shifts the stream, as CUDA's kernel does
    return x * torch.empty_like(x).bernoulli_(0.5)


def attend(x):
    torch.rand(x.element_size(), device=x.device)
    return F.scaled_dot_product_attention(x[None], x[None], x[None], dropout_p=0.5)[0]


CHANCE = {
    "top-k": route,
    "argmax": lambda x: x * F.one_hot((x + 100).argmax(-1), 16),
    "max": lambda x: x * F.one_hot((x + 100).max(-1).indices, 16),
    "sort": lambda x: x.gather(1, (x + 100).argsort(-1)),
    "threshold": lambda x: (x + 1) * (x + 8 > 8),
    "sampling": lambda x: x * F.one_hot((x + 100).softmax(-1).multinomial(1)[:, 0], 16),
    "noise": lambda x: x + torch.randn_like(x),
    "dropout": dtype_dependent_dropout,
    "attention dropout": attend,
    "a mask of the dtype's minimum": nn.Sequential(
        Apply(lambda x: x.masked_fill(torch.eye(16).to(x).bool(), torch.finfo(x.dtype).min)),
        nn.Softmax(-1),
    ),
}


@pytest.mark.parametrize("kind", CHANCE)
def test_chance_and_near_ties_are_no_fault(kind, caplog):
    middle = CHANCE[kind] if isinstance(CHANCE[kind], nn.Module) else Apply(CHANCE[kind])
    assert step(build(middle=middle), dtype="bf16").incidents == []
    assert warnings_in(caplog) == []


def test_a_fault_is_found_under_dropout():
    assert step(silent(dropout=0.5)).promoted == ["middle"]


class Restless(nn.Module):
    """Changes all that a forward can."""

    def __init__(self):
        super().__init__()
        self.shift, self.scale = nn.Parameter(torch.zeros(16)), nn.Parameter(torch.ones(16))
        self.generator = torch.Generator(DEVICE).manual_seed(0)
        self.calls, self.history, self.total = 0, [], torch.zeros((), device=DEVICE)

    def forward(self, x):
        if not hasattr(self, "first_dtype"):
            self.first_dtype = x.dtype
            self.shift.data.sub_(x.mean(0))
            self.scale.data = self.scale.data / x.detach().float().std(0)
        self.calls += 1
        self.history.append(random.random())
        self.total += 1
        noise = torch.rand(16, generator=self.generator, device=x.device)
        return (x + self.shift) * self.scale + noise * (self.total + sum(self.history))


@every_entry_point
def test_a_healthy_run_is_bit_identical(train):
    def run(audit):
        random.seed(0)
        model, data = build(dropout=0.3, batch_norm=True, middle=Restless()), batches(4)
        model.embed.register_forward_pre_hook(lambda _, args: args[0].mul_(2))
        guard = train(model, adam(model), data, accumulate=2, audit=audit, **FP16)
        assert guard.incidents == []
        return model, data, torch.rand(1), random.random()

    (model, *state), (reference, *expected) = run(True), run(False)
    assert_same(model, reference)
    torch.testing.assert_close(state, expected, atol=0, rtol=0)
    assert (model.middle.calls, model.middle.history) == (4, reference.middle.history)
    assert attachments(model) == attachments(reference)


def test_a_lazy_module_draws_the_same_weights():
    def run(audit):
        model = build(dropout=0.3, middle=nn.LazyLinear(16))
        entry_points.closure(model, sgd(model), batches(3), audit=audit, **FP16)
        return model

    assert_same(run(True), run(False))


def test_a_healthy_audit_calls_the_loss_function_once():
    model, seen = build(dropout=0.5), []

    def loss_fn(batch):
        seen.append(model(batch))
        return seen[-1], len(seen)

    guard = Guard(model, sgd(model), **FP16)
    results = [guard.step(loss_fn, batch) for batch in batches(3)]
    assert [result.outputs for result in results] == [[1], [2], [3]]
    assert [result.loss for result in results] == [loss.item() for loss in seen]


def too_large_in_fp32(x):
    if x.dtype == torch.float32:
        raise torch.OutOfMemoryError("CUDA out of memory.")
    return x


def needs_gradients(x):
    return x + torch.autograd.grad(x.square().sum(), x, create_graph=True)[0]


@every_entry_point
@pytest.mark.parametrize("function", [half_only, too_large_in_fp32, needs_gradients])
def test_it_needs_no_fp32_run_of_a_healthy_model(train, function, caplog):
    def run(audit):
        model = build(middle=Apply(function))
        assert train(model, sgd(model), batches(3), audit=audit, **FP16).incidents == []
        return model

    assert_same(run(True), run(False))
    assert warnings_in(caplog) == []


def test_a_suspect_that_cannot_be_tested_is_reported_once(caplog):
    def once_only(x):
        if is_replaying():
            raise KeyError("spent")
        return rms_norm(x)

    model = build(gain=3000, middle=Apply(once_only))
    guard = entry_points.closure(model, sgd(model, 0), batches(1) * 102, **FP16)
    assert caplog.text.count("KeyError: 'spent'") == 1
    assert actions(guard) == ["failure"]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_quick_products_round_as_the_half_kernel_does(dtype):
    a, b = torch.randn(2, 64, 64).to(dtype)
    a[0], b[:, 0] = 300, 300
    with QuickHalfProducts():
        quick = a @ b
    torch.testing.assert_close(quick, a @ b, atol=1e-3, rtol=torch.finfo(dtype).eps)
    assert quick[0, 0].isinf() == (dtype == torch.float16)


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize("seed", range(4))
def test_a_gradient_that_is_truly_zero_is_no_fault(dtype, seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8)).to(DEVICE)
    guard, _ = one_step(model, loss_fn=lambda batch: model(batch["x"]).float().mean(), dtype=dtype)
    assert guard.incidents == []


class Follower(nn.Module):
    """Keeps a bf16 moving average of its weight, which it begins equal to."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(16))
        self.register_buffer("average", torch.ones(16, dtype=torch.bfloat16))

    def forward(self, x):
        self.average.lerp_(self.gain.detach().to(self.average.dtype), 0.01)
        return x * self.gain


@pytest.mark.parametrize("train", [entry_points.closure, entry_points.own_loop])
def test_an_average_that_has_nothing_to_follow_at_first_is_audited_again(train):
    model = build(middle=Follower())
    guard = train(model, adam(model), batches(6), dtype="bf16")
    assert (actions(guard), model.middle.average.dtype) == (["upcast"], torch.float32)
    assert (model.middle.average != 1).any()
