"""The real thing behind each stand-in. The rest of the suite also runs on a GPU if there is one."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from precision_plugin import Guard, SettingsError, protect
from precision_plugin.hardware.probe import examine_machine
from tests.helpers.kit import (
    LOUD,
    Apply,
    Net,
    Predictor,
    adam,
    batches,
    build,
    one_step,
    only,
    run_python,
    sgd,
)
from tests.helpers.torch_loops import recipe


def test_a_repair_keeps_the_dropout_mask_of_the_attempt():
    masks = []

    def dropout(x):
        masks.append(F.dropout(torch.ones_like(x), 0.5) != 0)
        return x * masks[-1]

    batch = {key: value.repeat(4096, 1) for key, value in batches(1)[0].items()}
    guard, result = one_step(build(gain=LOUD, middle=Apply(dropout)), batch, audit=False)
    assert (result.applied, guard.promoted) == (True, ["hot"])
    assert all(torch.equal(mask, masks[0]) for mask in masks)


@pytest.mark.not_simulated("device asserts")
def test_a_real_device_assert_saves_the_snapshot(tmp_path):
    script = f"""
import torch, torch.nn.functional as F
from precision_plugin import Guard
from tests.helpers.kit import *

def loss_fn(batch):
    p = model(batch["x"]).float().sigmoid()
    with torch.autocast("cuda", enabled=False):
        return F.binary_cross_entropy(p, batch["y"].sigmoid())

model = build(Predictor)
guard = Guard(model, adam(model), dtype="bf16", checkpoint_dir={str(tmp_path)!r})
for batch in batches(6, bad=[5]):
    guard.step(loss_fn, batch)
"""
    result = run_python("-c", script)
    assert result.returncode != 0
    assert "The last good state is in" in result.stderr
    saved = torch.load(tmp_path / "000001-step-2/rank-0/state.pt", weights_only=True)
    assert all(tensor.isfinite().all() for tensor in saved["model"].values())


class Flash(nn.Module):
    def forward(self, x):
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            return F.scaled_dot_product_attention(*[x[None, None]] * 3)[0, 0]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_promotion_goes_round_flash_attention():
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("flash attention needs compute capability 8.0")

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.flash = Flash()

        def forward(self, x):
            return self.flash(x) * 1e6

    guard, result = one_step(build(middle=Block()))
    assert (result.applied, guard.promoted) == (True, ["middle"])


@pytest.mark.parametrize("make_optimizer", [sgd, partial(adam, fused=True)])
def test_a_model_that_spans_devices(make_optimizer):
    class Split(Net):
        def predict(self, x):
            hidden = self.embed(F.dropout(x.cpu(), 0.2)).cuda()
            return self.head(self.norm(self.hot(hidden)))

    model = build(Split, gain=LOUD)
    model.embed.cpu()
    guard = Guard(model, make_optimizer(model), max_grad_norm=0.1, dtype="fp16")
    assert [guard.step(model, b).applied for b in batches(3, bad=[1])] == [True, False, True]
    assert only(guard, "promote").module == "hot"


@pytest.mark.parametrize(("own_loop", "reads"), [(False, 1), (True, 2)])
def test_a_healthy_step_waits_for_the_gpu_once_and_once_for_a_model_call(own_loop, reads):
    model, data = build(dropout=0.1, batch_norm=True), batches(8)
    guard = Guard(model, adam(model, fused=True), max_grad_norm=1, dtype="fp16", init_scale=256)

    def step(*micro_batches):
        if not own_loop:
            return guard.step(model, *micro_batches)
        with guard.autocast():
            loss = model(micro_batches[0])
        guard.backward(loss)
        return guard.step()

    for batch in data[:6]:
        step(batch)
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with pytest.warns(UserWarning, match="called a synchronizing") as caught:
            step(*data[6:])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    ours = [(each.filename, each.lineno) for each in caught if "/torch/" not in each.filename]
    assert len(ours) == reads, ours


def test_a_snapshot_that_overlaps_a_step_holds_the_state_from_before_it():
    """The forward edits the norm's buffers, and the embedding's weight."""
    table = nn.Embedding(48, 4096, max_norm=1)
    model = nn.Sequential(table, nn.Linear(4096, 8192), nn.BatchNorm1d(8192)).cuda()
    optimizer, x = adam(model, fused=True), torch.arange(48, device="cuda")
    guard = Guard(model, optimizer, dtype="bf16", snapshot_every=1)
    for _ in range(6):
        before = copy.deepcopy([model.state_dict(), optimizer.state_dict()["state"]])
        guard.step(lambda: model(x).square().mean())
    held = guard._run.rollback.snapshots.good.copy.value
    assert all(tensor.is_pinned() for tensor in held["model"].values())
    after = [held["model"], held["optimizers"][0]["state"]]
    torch.testing.assert_close(after, before, atol=0, rtol=0, check_device=False)


def test_fp16_weights_whose_masters_would_not_fit_are_refused():
    count = torch.cuda.mem_get_info()[0] // 12
    model = nn.ParameterList([torch.empty(count, dtype=torch.half, device="cuda")])
    with pytest.raises(SettingsError, match="would not fit"):
        Guard(model, adam(model), dtype="fp16")


@pytest.mark.not_simulated("life in a subprocess")
def test_the_probe_leaves_cuda_usable_in_a_fork(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    script = """
import os, torch
from precision_plugin import probe
print(probe() == probe(), torch.cuda.is_initialized(), flush=True)
if os.fork() == 0:
    print(torch.ones(1, device="cuda").item(), flush=True)
    os._exit(0)
os.wait()
"""
    result = run_python("-c", script)
    assert result.stdout == "True False\n1.0\n", result.stderr


@pytest.mark.not_simulated("cuDNN")
def test_the_facts_are_those_that_torch_reports():
    facts = examine_machine()[0]
    assert facts.device_name == torch.cuda.get_device_name(0)
    assert facts.cudnn == torch.backends.cudnn.version()
    assert facts.cublas.partition(".")[0] == torch.version.cuda.partition(".")[0]
    assert [trial.outcome for trial in facts.self_test] == ["passed", "passed"]


def test_a_model_may_go_to_the_gpu_after_the_one_line():
    model = build(Predictor, LOUD).cpu()
    guard = protect(model, optimizer := sgd(model))
    seen = recipe(model.cuda(), optimizer, batches(4))
    assert (guard.promoted, guard.dtype) == (["hot"], torch.float16)
    assert torch.tensor(seen)[:, 0].isfinite().all()
