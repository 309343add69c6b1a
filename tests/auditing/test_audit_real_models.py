"""The audit on published models, unmodified."""

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model

from precision_plugin import Guard
from precision_plugin.auditing.quick_products import QuickHalfProducts
from tests.helpers.hub import pretrained
from tests.helpers.kit import sgd

TEXTS = [
    "The committee met on Tuesday to discuss the budget for next year, and after a long debate it "
    "agreed to spend more on schools, roads and the public library.",
    "In the morning she walked down to the river, where the fishermen were already hauling in "
    "their nets, and she asked them what the weather would do that day.",
]
SHORT = {"max_length": 24, "truncation": True, "return_tensors": "pt"}


def language_model(name):
    model, tokenizer = pretrained(transformers.AutoModelForCausalLM, name)
    ids = tokenizer(TEXTS, **SHORT).input_ids
    return model, {"input_ids": ids, "labels": ids}


def resnet():
    try:
        model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    except OSError as error:
        pytest.skip(f"microsoft/resnet-50 could not be downloaded: {error}")
    return model.train(), {
        "pixel_values": torch.randn(2, 3, 96, 96),
        "labels": torch.tensor([1, 2]),
    }


def mixture_of_experts():
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "attention_dropout": 0.1}
    config = transformers.MixtralConfig(vocab_size=99, initializer_range=0.2, **sizes, **heads)
    ids = torch.randint(99, (2, 24))
    return transformers.MixtralForCausalLM(config).train(), {"input_ids": ids, "labels": ids}


def forward(model, batch, dtype):
    """Return the guard, and the loss of one audited call."""
    guard = Guard(model, sgd(model), dtype=dtype, init_scale=256, snapshot_every=None)
    with QuickHalfProducts(), guard.autocast():
        return guard, model(**batch).loss


def gradient(model):
    flat = torch.cat([p.grad.flatten() for p in model.parameters()]).double()
    model.zero_grad()
    return flat


@pytest.mark.hub
@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_pythia_learns_what_it_would_in_fp32(dtype):
    model, batch = language_model("EleutherAI/pythia-70m")
    (expected := model(**batch).loss).backward()
    exact = gradient(model)
    guard, loss = forward(model, batch, dtype)
    with QuickHalfProducts():
        guard.backward(loss)
    assert loss.item() == pytest.approx(expected.item(), rel=0.02)
    assert torch.cosine_similarity(gradient(model), exact, 0) >= 0.99
    assert not any("mlp" in name for name in guard.promoted)


@pytest.mark.hub
def test_the_infinity_that_flan_t5_clamps():
    t5, tokenizer = pretrained(transformers.AutoModelForSeq2SeqLM, "google/flan-t5-small")
    model = get_peft_model(t5.half(), LoraConfig(r=4, target_modules=["q", "v"])).eval()
    batch = dict(tokenizer(TEXTS, text_target=TEXTS[::-1], **SHORT))
    guard, loss = forward(model, batch, "fp16")
    assert "hides" in guard.incidents[-1].message
    assert all("encoder" in name and ".layer.1" in name for name in guard.promoted)
    assert loss.item() == pytest.approx(model.float()(**batch).loss.item(), rel=2e-3)


@pytest.mark.parametrize(
    "load",
    [
        pytest.param(lambda: language_model("distilbert/distilgpt2"), marks=pytest.mark.hub),
        pytest.param(
            lambda: language_model("HuggingFaceTB/SmolLM2-135M-Instruct"), marks=pytest.mark.hub
        ),
        pytest.param(resnet, marks=pytest.mark.hub),
        mixture_of_experts,
    ],
    ids=["distilgpt2", "SmolLM2", "resnet-50", "mixture of experts"],
)
def test_nothing_is_promoted_in_a_healthy_model(load, caplog):
    model, batch = load()
    for dtype in ("fp16", "bf16"):
        assert forward(model, batch, dtype)[0].promoted == []
    assert "could not run" not in caplog.text
