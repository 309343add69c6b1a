"""What release 0.1 stored opens whole. Checkpoints and logs are tested beside their readers."""

import pytest
import torch
from torch import nn

from precision_plugin import Guard, protect
from tests.helpers.entry_points import make_accelerator
from tests.helpers.kit import ROOT, attachments, sgd

STORED = ROOT / "tests/stored"
X = torch.linspace(-2, 2, 32).view(8, 4)


def load(name, weights_only=False):
    return torch.load(STORED / "models-1" / name, weights_only=weights_only)


def unpromoted(stored):
    """The same weights in a new model. Layer 2 overflows fp16."""
    inner = nn.Sequential(nn.Linear(8, 8), nn.Tanh())
    model = nn.Sequential(nn.Linear(4, 8), inner, nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 2))
    model.load_state_dict(stored.state_dict())
    return model


def test_a_pickled_model_is_still_promoted():
    model = load("guard.pt")
    expected = unpromoted(model)(X)
    with torch.autocast("cpu", torch.half):
        assert not unpromoted(model)(X).isfinite().all()
        torch.testing.assert_close(model(X).float(), expected, atol=5e-3, rtol=0)


def test_one_from_accelerate_still_enters_mixed_precision_by_itself():
    model, seen = load("accelerate.pt"), []
    model[0].register_forward_hook(lambda _, __, out: seen.append(out.dtype))
    torch.testing.assert_close(model(X), unpromoted(model)(X), atol=5e-3, rtol=0)
    assert seen == [torch.half]


@pytest.mark.parametrize("name", ["guard.pt", "accelerate.pt"])
def test_a_pickled_model_trains_under_a_new_guard(name):
    model = load(name)
    guard = Guard(model, sgd(model), dtype="fp16", init_scale=16)
    assert guard.step(lambda x: model(x).float().square().mean(), X).applied
    assert guard.promoted == ["2"]
    guard.close()
    assert attachments(model) == []


def test_the_guards_state():
    model, state = unpromoted(load("guard.pt")), load("state.pt", weights_only=True)
    guard = Guard(model, sgd(model), dtype="fp16")
    guard.load_state_dict(state)
    assert (guard.promoted, guard.loss_scale) == (["2", "1"], 16)
    assert guard.state_dict()["regions"] == state["regions"]


def test_accelerates_scaler():
    model, accelerator = unpromoted(load("guard.pt")), make_accelerator()
    guard = protect(accelerator, dtype="fp16")
    accelerator.prepare(model, sgd(model))
    accelerator.scaler.load_state_dict(load("scaler.pt", weights_only=True))
    assert (guard.promoted, guard.loss_scale) == (["2"], 16)


def test_a_pickled_plugin():
    assert load("plugin.pt").precision == "16-mixed"


def test_a_saved_batch():
    saved = torch.load(STORED / "batch-1/step-0-rank-0.pt", weights_only=True)
    assert torch.equal(saved["micro_batches"][0]["batch"], X)
