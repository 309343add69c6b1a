"""The programs in the manual run as they stand, and heal a model that overflows."""

import re

import diffusers
import pytest
import torch
from datasets import Dataset
from torch import nn

from tests.helpers.diffusion import images, tiny_unet, tiny_vae
from tests.helpers.entry_points import reset_accelerate
from tests.helpers.hub import sentence, tiny_llama, word_tokenizer
from tests.helpers.kit import DEVICE, LOUD, ROOT, Predictor, actions, batches, build


def run(page, *indices, **given):
    """Run Python blocks of a page with the `given` variables, and return those that they set."""
    blocks = re.findall(r"(?ms)^```python\n(.*?)^```", (ROOT / "docs" / page).read_text("utf-8"))
    reset_accelerate()
    for index in indices:
        exec(blocks[index], given)
    reset_accelerate()
    return given


def assert_healed(guard):
    assert "promote" in actions(guard)
    assert set(actions(guard)) <= {"promote", "rescale"}


@pytest.fixture
def name():
    tiny_llama(overflows=True).save_pretrained("llama")
    word_tokenizer().save_pretrained("llama")
    return "llama"


@pytest.mark.parametrize("index", [0, 1])
def test_the_first_programs(index):
    assert_healed(run("nan.md", index)["guard"])


def test_trl(name, tmp_path):
    dataset = Dataset.from_list([{"text": sentence(index)} for index in range(8)])
    assert_healed(run("recipes.md", 0, name=name, dataset=dataset)["guard"])
    assert (tmp_path / "out/precision_plan.json").exists()


def test_qlora(name):
    dataset = [{"input_ids": [3, 4, 5, 6], "labels": [3, 4, 5, 6]}] * 4
    assert_healed(run("recipes.md", 1, name=name, dataset=dataset)["guard"])


def test_diffusers():
    parts = {"unet": tiny_unet(), "vae": tiny_vae(True), "scheduler": diffusers.DDPMScheduler()}
    made = run("recipes.md", 2, loader=[images()] * 3, **parts)
    assert_healed(made["vae_guard"])
    assert "skip" not in actions(made["guard"])


def test_a_gan():
    critic = nn.Sequential(nn.Linear(2, 4), build(Predictor, LOUD)).to(DEVICE)
    parts = {"generator": build(Predictor, LOUD), "critic": critic, "latent_size": 4}
    made = run("recipes.md", 3, loader=[batch["y"] for batch in batches(3)], **parts)
    assert_healed(made["guard"])
    assert (made["guard"].promoted, made["critic_guard"].promoted) == (["hot"], ["1.hot"])


def test_serving(name):
    prompt = torch.arange(3, 11)[None]
    expected = tiny_llama(overflows=True).generate(prompt, max_new_tokens=20)
    for blocks in ([0], [0, 1]):
        made = run("serving.md", *blocks, name=name, prompt=prompt)
        assert made["guard"].promoted
        assert torch.equal(made["tokens"], expected)
