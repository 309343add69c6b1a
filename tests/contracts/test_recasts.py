"""Code that casts the model to half while it trains does not cost it its small updates."""

import lightning as L
import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parameters_to_vector

from precision_plugin import Guard, SafeMixedPrecision, protect
from tests.helpers import entry_points
from tests.helpers.kit import Net, actions, assert_same, batches, build, only, train_stock

BF16, FP16 = torch.bfloat16, torch.float16
DTYPES = {"bf16": BF16, "fp16": FP16}


def through_data(model, dtype):
    for weight in model.parameters():
        weight.data = weight.data.to(dtype)


CASTS = {
    "all": lambda model, dtype: model.to(dtype),
    "one layer": lambda model, dtype: model.hot.to(dtype),
    "through data": through_data,
}


class Recasting(Net):
    """Casts itself for each batch that says so."""

    def __init__(self, how, dtype, **options):
        super().__init__(**options)
        self.how, self.half_dtype = how, dtype

    def forward(self, batch):
        if "cast" in batch:
            CASTS[self.how](self, self.half_dtype)
        return super().forward(batch)


def casting(data):
    return [batch | {"cast": 1} for batch in data]


def rounded(dtype, *args, **options):
    """Its weights fit `dtype`, so the first cast loses nothing."""
    return build(*args, **options).to(dtype).float()


def slow_adam(model):
    return torch.optim.Adam(model.parameters(), 1e-5)


def assert_moved_as_in_fp32(model, dtype, data, accumulate=1, **options):
    first, exact = rounded(dtype, **options), rounded(dtype, **options)
    train_stock(exact, slow_adam(exact), data, accumulate=accumulate)
    start, ours, theirs = (parameters_to_vector(m.parameters()) for m in (first, model, exact))
    assert (ours - theirs).norm() < 0.15 * (theirs - start).norm()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("how", "accumulate", "train"),
    [
        *(("all", 2, train) for train in entry_points.ALL),
        ("one layer", 1, entry_points.closure),
        ("through data", 1, entry_points.own_loop),
    ],
)
def test_a_cast_in_each_step(how, dtype, accumulate, train):
    model, data = rounded(DTYPES[dtype], Recasting, how, DTYPES[dtype]), batches(12)
    guard = train(model, slow_adam(model), casting(data), accumulate, dtype=dtype, init_scale=256)
    assert actions(guard) == ["upcast"]
    assert f"cast to {dtype} since training began" in only(guard, "upcast").message
    assert_moved_as_in_fp32(model, DTYPES[dtype], data, accumulate)


@pytest.mark.parametrize("train", entry_points.ALL)
def test_one_cast_when_the_optimizer_has_state_and_the_model_has_statistics(train):
    model, data = build(Recasting, "all", BF16, batch_norm=True), batches(6)
    data[3:4] = casting(data[3:4])
    guard = train(model, slow_adam(model), data, dtype="bf16")
    assert (actions(guard), guard.incidents[0].step) == (["upcast"], 3)
    assert {each.dtype for each in model.state_dict().values()} == {torch.float32, torch.int64}


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_cast_between_the_steps(dtype):
    model, data = rounded(DTYPES[dtype]), batches(12)
    guard = Guard(model, slow_adam(model), dtype=dtype, init_scale=256)
    for batch in data:
        model.to(DTYPES[dtype])
        assert guard.step(model, batch).applied
    assert actions(guard) == ["upcast"]
    assert_moved_as_in_fp32(model, DTYPES[dtype], data)


def test_weights_that_are_loaded_after_a_cast_are_kept():
    model, loaded = build(Recasting, "all", BF16), rounded(BF16, gain=2.0)
    guard = Guard(model, torch.optim.SGD(model.parameters(), 0), dtype="bf16")
    first, second = casting(batches(2))
    guard.step(model, first)
    model.bfloat16().load_state_dict(loaded.state_dict())
    guard.step(model, second)
    assert_same(model, loaded)


def test_a_rollback_in_a_step_that_has_cast_leaves_the_optimizer_in_fp32():
    model, data = build(Recasting, "all", FP16), casting(batches(8))
    guard = Guard(model, optimizer := slow_adam(model), dtype="fp16", init_scale=256)
    for batch in data[:6]:
        guard.step(model, batch)
    model.head.weight.data[0, 0] = torch.nan
    guard.step(model, data[6])
    assert actions(guard) == ["upcast", "rollback"]
    assert {each["exp_avg_sq"].dtype for each in optimizer.state.values()} == {torch.float32}
    assert guard.step(model, data[7]).applied


@pytest.mark.usefixtures("process_group")
@pytest.mark.not_simulated("DDP")
def test_inside_ddp_it_is_only_said(caplog):
    model = build(Recasting, "all", BF16)
    guard = Guard(wrapped := DistributedDataParallel(model), slow_adam(model), dtype="bf16")
    assert all(guard.step(wrapped, batch).applied for batch in casting(batches(3)))
    assert (actions(guard), model.hot.weight.dtype) == ([], BF16)
    assert caplog.text.count("cannot be undone inside DistributedDataParallel") == 1


def test_a_cast_that_the_user_undoes_is_left_as_in_stock():
    stock, model = build(), build()
    optimizer, guard = slow_adam(stock), Guard(model, slow_adam(model), dtype="bf16")
    for batch in batches(4):
        train_stock(stock.half().float(), optimizer, [batch], BF16)
        guard.step(model.half().float(), batch)
    assert actions(guard) == []
    assert_same(model, stock)


def test_a_run_with_no_mixed_precision_goes_on_taking_half_inputs():
    accelerator, model = entry_points.make_accelerator(mixed_precision="no"), rounded(BF16)
    guard = protect(accelerator)
    prepared, optimizer = accelerator.prepare(model, slow_adam(model))
    for index, batch in enumerate(data := batches(12)):
        if index == 1:
            model.bfloat16()
        half = {name: each.to(BF16) for name, each in batch.items()}
        accelerator.backward(prepared(batch if index < 1 else half))
        optimizer.step()
        optimizer.zero_grad()
    assert (actions(guard), guard.dtype) == (["upcast"], BF16)
    assert_moved_as_in_fp32(model, BF16, data)


class Gan(L.LightningModule):
    """The generator's graph waits while the discriminator is updated."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.generator = nn.Sequential(nn.Conv1d(16, 16, 1), nn.BatchNorm1d(16))
        self.discriminator = nn.Conv1d(16, 1, 1)

    def training_step(self, batch):
        self.bfloat16()
        fake = self.generator(batch["x"][None])
        for optimizer, seen in zip(self.optimizers(), (fake.detach(), fake), strict=True):
            optimizer.zero_grad()
            self.manual_backward((self.discriminator(seen).float() - 1).square().mean())
            optimizer.step()

    def configure_optimizers(self):
        return [slow_adam(self.discriminator), slow_adam(self.generator)]


def test_a_generator_is_not_widened_under_its_graph():
    model, first = rounded(BF16, Gan), rounded(BF16, Gan)
    trainer = entry_points.make_trainer(precision=SafeMixedPrecision("bf16"))
    trainer.fit(model, entry_points.loader(batches(1) * 8))
    assert actions(trainer.precision_plugin.guard) == ["upcast"]
    for name in ("generator.0.weight", "discriminator.weight"):
        moved = model.get_parameter(name).cpu() - first.get_parameter(name).cpu()
        assert moved.abs().median().item() == pytest.approx(8 * 1e-5, rel=0.05)
