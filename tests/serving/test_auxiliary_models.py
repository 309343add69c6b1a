"""Frozen models beside a training run."""

import pytest
import torch
import torch.nn.functional as F

from precision_plugin import protect
from tests.helpers.diffusion import images, tiny_unet, tiny_vae
from tests.helpers.entry_points import make_accelerator, make_hf_trainer
from tests.helpers.kit import LOUD, Predictor, actions, batches, build, run_python, sgd


def train_beside_a_vae(treat):
    accelerator, unet, vae = make_accelerator(), tiny_unet(), tiny_vae(True).half()
    guard = protect(accelerator, dtype="fp16", init_scale=16)
    unet, optimizer = accelerator.prepare(unet, sgd(unet))
    treat(accelerator, vae)
    for _ in range(2):
        latents = vae.encode(images().half()).latent_dist.mean.float()
        accelerator.backward(F.mse_loss(unet(latents, 3).sample, latents))
        optimizer.step()
        optimizer.zero_grad()
    assert {weight.dtype for weight in vae.parameters()} == {torch.half}
    return guard


@pytest.mark.parametrize(
    "treat", [lambda _, vae: protect(vae), lambda accelerator, vae: accelerator.prepare(vae)]
)
def test_a_vae_that_is_protected_or_prepared_is_healed(treat):
    assert "skip" not in actions(train_beside_a_vae(treat))


def test_otherwise_the_skip_shows_the_line_to_add():
    guard = train_beside_a_vae(lambda *_: None)
    assert actions(guard) == ["skip", "skip"]
    assert "already non-finite" in guard.incidents[0].message
    assert "protect(vae)" in guard.incidents[0].message


@pytest.mark.parametrize("gain", [1, LOUD])
def test_a_half_teacher_that_the_trainer_holds(gain):
    student, data, taught = build(Predictor, dropout=0.0), batches(3), []
    trainer = make_hf_trainer(student, sgd(student), data)
    trainer.teacher = build(Predictor, gain=gain, batch_norm=True).half().eval()
    trainer.teacher.requires_grad_(False)
    unprotected = trainer.teacher(data[-1]["x"].half())

    def compute_loss(model, inputs, **_):
        taught.append(trainer.teacher(inputs["batch"]["x"].half()))
        return F.mse_loss(model(inputs["batch"]["x"]), taught[-1].float())

    trainer.compute_loss = compute_loss
    guard = protect(trainer, dtype="bf16")
    trainer.train()
    if gain == 1:
        assert guard.incidents == []
        torch.testing.assert_close(taught[-1], unprotected, atol=0, rtol=0)
    else:
        assert set(actions(guard)) == {"promote"}
        assert "teacher.hot" in guard.promoted


SCRIPT = """
import torch, torch.nn.functional as F
from accelerate import Accelerator
from tests.helpers.diffusion import *

accelerator = Accelerator(mixed_precision="fp16")
unet, vae = tiny_unet(), tiny_vae(overflows=True)
vae.to(accelerator.device, dtype=torch.half)
unet, optimizer = accelerator.prepare(unet, torch.optim.AdamW(unet.parameters()))
losses = []
for _ in range(8):
    latents = vae.encode(images().half()).latent_dist.sample().float()
    accelerator.backward(loss := F.mse_loss(unet(latents, 3).sample, latents))
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())
print("learned:", losses[-1] < losses[0])
"""


def test_an_unmodified_script_with_an_overflowing_vae_trains(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", ".")
    (script := tmp_path / "train.py").write_text(SCRIPT)
    result = run_python("-m", "precision_plugin", script)
    assert "learned: True" in result.stdout, result.stderr
    assert "skipped" not in result.stderr
