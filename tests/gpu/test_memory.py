"""What stock trains on a GPU, we train there, and heal."""

import gc
from functools import partial

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from torch import nn

from precision_plugin import Guard, SettingsError, protect
from precision_plugin.auditing import shadows
from precision_plugin.numerics.compensation.state import REMAINDER
from tests.helpers import entry_points
from tests.helpers.compensated import Unhooked
from tests.helpers.kit import (
    LOUD,
    Apply,
    Net,
    actions,
    batches,
    build,
    by_closure,
    by_own_loop,
    sgd,
    train_stock,
)


class Tower(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(128, 128) for _ in range(32)))

    def forward(self, x):
        return self.layers(x).float().square().mean()


def train_in(bytes_each, simulated, train, make_optimizer=torch.optim.AdamW, dtype=torch.bfloat16):
    """Give the framework a model that is still on the CPU, and a GPU of that size."""
    model, data = Tower().to(dtype), list(torch.randn(2, 2, 128, device="cuda"))
    simulated.limit = simulated.live + int(bytes_each * sum(p.numel() for p in model.parameters()))
    if train in (entry_points.closure, entry_points.own_loop, entry_points.one_line):
        model.cuda()
    optimizer = make_optimizer(list(model.parameters()))
    assert "skip" not in actions(train(model, optimizer, data, dtype="bf16"))
    weight = model.layers[0].weight
    return weight.dtype, REMAINDER in optimizer.state[weight]


@pytest.mark.parametrize("train", entry_points.ALL)
def test_masters_that_do_not_fit_give_way_to_compensation(simulated, train, caplog):
    assert train_in(80 / 7, simulated, train) == (torch.bfloat16, True)  # a 7B on an H100
    assert caplog.text.count("would not fit on the GPU") == 1


@pytest.mark.parametrize("train", [entry_points.closure, entry_points.automatic])
def test_masters_are_made_where_there_is_room(simulated, train):
    assert train_in(40, simulated, train) == (torch.float32, False)


@pytest.mark.parametrize("train", [entry_points.closure, entry_points.accelerate])
def test_where_only_stock_fits_the_weights_stay_plain(simulated, train):
    with pytest.warns(UserWarning, match="stay in bf16 .* would not fit either"):
        assert train_in(8.8, simulated, train, partial(torch.optim.AdamW, fused=True)) == (
            torch.bfloat16,
            False,
        )


def test_the_fall_back_does_not_refuse_an_optimizer(simulated):
    with pytest.warns(UserWarning, match="stay in bf16 .* Unhooked has no step hooks"):
        assert train_in(12, simulated, entry_points.closure, Unhooked) == (torch.bfloat16, False)


def test_fp16_weights_whose_masters_cannot_fit_are_refused(simulated):
    with pytest.raises(SettingsError, match="fp16 and fp32 master weights would not fit"):
        train_in(12, simulated, entry_points.closure, dtype=torch.float16)


@pytest.fixture
def no_collector():
    """A full device does not start Python's collector, so no tensor may wait for it."""
    gc.disable()
    yield
    gc.enable()


def silu_for_fp32(x):
    if x.dtype != torch.float32:
        raise RuntimeError("expected scalar type Float but found Half")
    return nn.functional.silu(x)


def lora_llama(checkpointing):
    sizes = {"hidden_size": 64, "intermediate_size": 172, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=500, num_hidden_layers=8, **sizes)
    model = transformers.LlamaForCausalLM(config).half()
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    return get_peft_model(model, LoraConfig(r=4, target_modules=["q_proj"])).cuda().train()


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("step", [by_closure, by_own_loop])
@pytest.mark.parametrize("fault", ["overflow", "bad batch", "error"])
@pytest.mark.usefixtures("no_collector")
def test_a_replay_fits_with_15_percent_to_spare(simulated, fault, step, checkpointing):
    model = lora_llama(checkpointing)
    guard = Guard(model, sgd(model, 1e-5), dtype="fp16", init_scale=16, audit=False)
    batch = {"labels": torch.randint(500, (4, 48)), "inputs_embeds": torch.randn(4, 48, 64).half()}
    batch = {name: tensor.cuda() for name, tensor in batch.items()}
    for _ in range(3):
        gc.collect()
        simulated.peak = 0
        step(guard, lambda batch: model(**batch).loss, batch)
    mlp = model.base_model.model.model.layers[6].mlp
    if fault == "error":
        mlp.act_fn.forward = silu_for_fp32
    elif fault == "overflow":
        mlp.up_proj.weight.data *= 3e3
        mlp.down_proj.weight.data *= 3e3
    else:
        batch["inputs_embeds"][0, 0] = torch.nan
    simulated.limit = int(1.15 * simulated.peak)
    result = step(guard, lambda batch: model(**batch).loss, batch)
    assert result.applied == bool(guard.promoted) == (fault != "bad batch")
    assert " memory" not in guard.incidents[-1].message
    guard.close()


def test_a_model_in_fp32_does_not_copy_all_its_frozen_weights_at_once(simulated):
    model = Tower().half().cuda().requires_grad_(False)
    protect(model, exclude=["layers"], audit=False, heal=False)
    simulated.limit = simulated.live + sum(p.nbytes for p in model.parameters()) // 4
    assert model.layers(torch.ones(2, 128, device="cuda").half()).dtype == torch.float32


@pytest.mark.parametrize("step", [by_closure, by_own_loop])
def test_an_audit_on_a_roomy_card_does_not_wait_for_each_layer(simulated, step, monkeypatch):
    monkeypatch.setattr(shadows, "_HOST_BUDGET", 2**19)  # half of the forward's shadows
    model, x = build(Tower), torch.randn(64, 128, device="cuda")
    guard = Guard(model, sgd(model), dtype="bf16", snapshot_every=None)
    simulated.waits = 0
    assert step(guard, model, x).applied
    assert simulated.waits < len(model.layers) / 2


@pytest.mark.usefixtures("no_collector")
def test_an_audit_on_a_full_card_gives_way_only_a_few_times(simulated, monkeypatch):
    """Each time, a GPU frees torch's whole cache."""
    model, x = build(Tower), torch.randn(2048, 128, device="cuda")
    simulated.peak, emptied = 0, []
    train_stock(model, sgd(model), [x], torch.bfloat16)
    simulated.limit = int(simulated.peak / 0.9)
    monkeypatch.setattr(shadows, "_HOST_BUDGET", simulated.limit // 40)  # as on an H100
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: emptied.append(simulated.live))
    guard = Guard(model, sgd(model), dtype="bf16")
    assert all(by_own_loop(guard, model, x).applied for _ in range(3))
    assert actions(guard) == []
    assert 2 <= len(emptied) <= 6


def by_autograd(x):
    return x + 1e-9 * torch.autograd.grad(x.sin().sum(), x, create_graph=True)[0]


def by_func(x):
    return x + 1e-9 * torch.func.grad(lambda x: x.sin().sum())(x)


@pytest.mark.parametrize("step", [by_closure, by_own_loop])
@pytest.mark.parametrize("differentiate", [by_autograd, by_func])
def test_a_forward_that_holds_a_backward_is_given_its_graph(simulated, differentiate, step):
    model = build(gain=LOUD, middle=Apply(differentiate))
    guard = Guard(model, sgd(model), dtype="fp16", init_scale=16, audit=False)
    assert step(guard, model, batches(1)[0]).applied
    assert guard.promoted == ["hot"]


def test_an_output_that_masks_comes_back_with_its_graph(simulated):
    class Masking(Net):
        def forward(self, batch):
            return self.predict(batch["x"]).float() + torch.tensor([0, -torch.inf]).cuda()

    model = build(Masking)
    guard = Guard(model, sgd(model), dtype="bf16", audit=False)
    result = by_own_loop(guard, lambda batch: model(batch)[:, 0].square().mean(), batches(1)[0])
    assert (result.applied, actions(guard)) == (True, [])
    assert result.grad_norm > 0
