"""What each release stored opens whole.

The first release's checkpoint and log, and the plan, are tested beside their readers.
"""

import json
import shutil

import pytest
import torch
from torch import nn

from precision_plugin import Guard, SafePrecisionCallback, protect
from precision_plugin.cli import main
from tests.helpers.entry_points import make_accelerator
from tests.helpers.kit import ROOT, attachments, sgd

STORED = ROOT / "tests/stored"
X = torch.linspace(-2, 2, 32).view(8, 4)


SECOND = STORED / "release-0.2.0"


def load(name, weights_only=False, folder="models-1"):
    return torch.load(STORED / folder / name, weights_only=weights_only)


def loss_of(model):
    return lambda x: model(x).float().square().mean()


each_release = pytest.mark.parametrize("folder", ["models-1", SECOND.name])


def unpromoted(stored):
    """The same weights in a new model. Layer 2 overflows fp16."""
    inner = nn.Sequential(nn.Linear(8, 8), nn.Tanh())
    model = nn.Sequential(nn.Linear(4, 8), inner, nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 2))
    model.load_state_dict(stored.state_dict())
    return model


@each_release
def test_a_pickled_model_is_still_promoted(folder):
    model = load("guard.pt", folder=folder)
    expected = unpromoted(model)(X)
    with torch.autocast("cpu", torch.half):
        assert not unpromoted(model)(X).isfinite().all()
        torch.testing.assert_close(model(X).float(), expected, atol=5e-3, rtol=0)


@each_release
def test_one_from_accelerate_still_enters_mixed_precision_by_itself(folder):
    model, seen = load("accelerate.pt", folder=folder), []
    model[0].register_forward_hook(lambda _, __, out: seen.append(out.dtype))
    torch.testing.assert_close(model(X), unpromoted(model)(X), atol=5e-3, rtol=0)
    assert seen == [torch.half]


@pytest.mark.parametrize("name", ["guard.pt", "accelerate.pt"])
@each_release
def test_a_pickled_model_trains_under_a_new_guard(name, folder):
    model = load(name, folder=folder)
    guard = Guard(model, sgd(model), dtype="fp16", init_scale=16)
    assert guard.step(loss_of(model), X).applied
    assert guard.promoted == ["2"]
    guard.close()
    assert attachments(model) == []


def test_the_guards_state():
    model, state = unpromoted(load("guard.pt")), load("state.pt", weights_only=True)
    guard = Guard(model, sgd(model), dtype="fp16")
    guard.load_state_dict(state)
    assert (guard.promoted, guard.loss_scale) == (["2", "1"], 16)
    assert guard.state_dict()["regions"] == state["regions"]


@each_release
def test_accelerates_scaler(folder):
    model, accelerator = unpromoted(load("guard.pt")), make_accelerator()
    guard = protect(accelerator, dtype="fp16")
    accelerator.prepare(model, sgd(model))
    accelerator.scaler.load_state_dict(load("scaler.pt", True, folder))
    assert (guard.promoted, guard.loss_scale) == (["2"], 16)


@each_release
def test_a_pickled_plugin(folder):
    assert load("plugin.pt", folder=folder).precision == "16-mixed"


def test_a_pickled_callback():
    assert isinstance(load("callback.pt", folder=SECOND), SafePrecisionCallback)


@pytest.mark.parametrize("folder", ["batch-1", SECOND / "log/batches"], ids=["0.1.0", "0.2.0"])
def test_a_saved_batch(folder):
    saved = load("step-0-rank-0.pt", True, folder)
    assert torch.equal(saved["micro_batches"][0]["batch"], X)


@pytest.mark.parametrize("then", ["as it is", "served again", "compiled"])
def test_a_pickled_served_model_is_still_promoted(then):
    model = load("served.pt", folder=SECOND)
    if then == "served again":
        protect(model, heal=True, audit=False)
    elif then == "compiled":
        model.compile(backend="eager")
    assert not unpromoted(model).half()(X.half()).isfinite().all()
    torch.testing.assert_close(model(X.half()).float(), unpromoted(model)(X), atol=5e-3, rtol=0)


def test_the_second_releases_state_and_checkpoint():
    shutil.copytree(SECOND / "checkpoints", "checkpoints")
    model, state = unpromoted(load("guard.pt")), load("state.pt", True, SECOND)
    optimizer = torch.optim.SGD(model.parameters(), 1e-4, momentum=0.9)
    guard = Guard(model, optimizer, dtype="fp16", checkpoint_dir="checkpoints")
    assert (guard.resume(), guard.promoted, guard.loss_scale) == (4, ["2"], 16)
    guard.step(loss_of(model), X)
    fifth = load("guard.pt", folder=SECOND).state_dict()
    torch.testing.assert_close(model.state_dict(), fifth, atol=1e-7, rtol=1e-6)
    guard.load_state_dict(state)
    assert {**guard.state_dict(), "hardware": None} == {**state, "hardware": None}


def test_compensated_optimizer_state():
    saved, model = load("compensated.pt", True, SECOND), nn.Linear(4, 2).bfloat16()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    guard = Guard(model, optimizer, dtype="bf16", master_weights="compensated")
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    torch.testing.assert_close(optimizer.state_dict()["state"], saved["optimizer"]["state"])
    for _ in range(30):
        guard.step(loss_of(model), X)
    torch.testing.assert_close(model.state_dict(), saved["after_30_more_steps"])


def test_the_second_releases_log_makes_a_report(tmp_path):
    main(["report", str(shutil.copytree(SECOND / "log", tmp_path / "log"))])
    (page,) = tmp_path.rglob("*.html")
    assert "module 2 overflowed fp16" in page.read_text()


@pytest.mark.parametrize("name", ["probe-1.json", "release-0.2.0/probe.json"])
def test_what_the_probe_printed(name, capsys):
    main(["probe", "--json", "--facts", str(STORED / name)])
    now, then = json.loads(capsys.readouterr().out), json.loads((STORED / name).read_text())
    assert (now["dtype"], now["devices"]) == (then["dtype"], then["devices"])
