"""The audit on published models, unmodified, with the forward and the backward."""

import itertools

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model

from precision_plugin import Guard, protect
from precision_plugin.auditing.quick_products import QuickHalfProducts
from tests.auditing.driver import BF16, FP16
from tests.helpers.kit import sgd

TEXTS = [
    "The committee met on Tuesday to discuss the budget for next year, and after a long debate it "
    "agreed to spend more on schools, roads and the public library.",
    "In the morning she walked down to the river, where the fishermen were already hauling in "
    "their nets, and she asked them what the weather would do that day.",
]
SHORT = {"max_length": 24, "truncation": True, "return_tensors": "pt"}


def load(kind, name, **options):
    try:
        return getattr(transformers, kind).from_pretrained(name, **options)
    except OSError as error:
        pytest.skip(f"{name} could not be downloaded: {error}")


def text_model(name, kind="AutoModelForCausalLM"):
    ids = load("AutoTokenizer", name)(TEXTS, **SHORT).input_ids
    return load(kind, name, dtype=torch.float32).train(), {"input_ids": ids, "labels": ids}


def image_model(name):
    batch = {"pixel_values": torch.randn(2, 3, 112, 112), "labels": torch.tensor([0, 1])}
    return load("AutoModelForImageClassification", name).train(), batch


def whisper(name):
    labels = load("AutoTokenizer", name)(TEXTS[:1], **SHORT).input_ids
    batch = {"input_features": 0.3 * torch.randn(1, 80, 3000), "labels": labels}
    return load("WhisperForConditionalGeneration", name).train(), batch


def mixture_of_experts(_):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "attention_dropout": 0.1}
    config = transformers.MixtralConfig(vocab_size=99, initializer_range=0.2, **sizes, **heads)
    ids = torch.randint(99, (2, 24))
    return transformers.MixtralForCausalLM(config).train(), {"input_ids": ids, "labels": ids}


def audited(model, batch, dtype):
    """Return the guard and the loss of a first step, short of its update."""
    guard = Guard(model, sgd(model), dtype=dtype, init_scale=256, snapshot_every=None)
    with QuickHalfProducts():  # torch's own are slow on a CPU
        with guard.autocast():
            loss = model(**batch).loss
        guard.backward(loss)
    return guard, loss.item()


def audited_through_its_loss(model, batch, dtype):
    """The same by the one line, with the loss outside the model."""
    guard = protect(model, sgd(model), snapshot_every=None)
    inputs, labels = dict(batch), batch["labels"]
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = labels
    del inputs["labels"]
    with QuickHalfProducts():
        with torch.autocast("cpu", dtype):
            logits = model(**inputs).logits
            loss = torch.nn.functional.cross_entropy(
                logits.flatten(0, -2), labels.roll(-1, -1).flatten()
            )
        torch.amp.GradScaler("cpu", 256, enabled=dtype == FP16).scale(loss).backward()
    assert guard._loop.forwards.loss_code.can_be_audited
    return guard


def gradient(model):
    flat = torch.cat([weight.grad.flatten() for weight in model.parameters()]).double()
    model.zero_grad()
    return flat


@pytest.mark.hub
@pytest.mark.parametrize("dtype", [FP16, BF16])
def test_pythia_learns_what_it_would_in_fp32(dtype):
    model, batch = text_model("EleutherAI/pythia-70m")
    (expected := model(**batch).loss).backward()
    exact = gradient(model)
    guard, loss = audited(model, batch, dtype)
    assert loss == pytest.approx(expected.item(), rel=0.02)
    assert torch.cosine_similarity(gradient(model), exact, 0) >= 0.99
    assert not any("mlp" in name for name in guard.promoted)


@pytest.mark.hub
def test_the_infinity_that_flan_t5_clamps():
    name = "google/flan-t5-small"
    t5 = load("AutoModelForSeq2SeqLM", name, dtype=torch.float32).half()
    model = get_peft_model(t5, LoraConfig(r=4, target_modules=["q", "v"])).eval()
    batch = dict(load("AutoTokenizer", name)(TEXTS, text_target=TEXTS[::-1], **SHORT))
    guard, loss = audited(model, batch, FP16)
    assert "hides" in guard.incidents[-1].message
    assert all("encoder" in name and ".layer.1" in name for name in guard.promoted)
    assert loss == pytest.approx(model.float()(**batch).loss.item(), rel=2e-3)


HEALTHY = {
    "distilbert/distilgpt2": text_model,
    "HuggingFaceTB/SmolLM2-135M-Instruct": text_model,
    "google-bert/bert-base-uncased": lambda name: text_model(name, "AutoModelForMaskedLM"),
    "microsoft/resnet-50": image_model,
    "facebook/dinov2-small": image_model,
    "openai/whisper-tiny": whisper,
    "Mixtral": mixture_of_experts,
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.hub] * ("/" in name)) for name in HEALTHY]
)
def test_nothing_is_promoted_in_a_healthy_model(name, caplog):
    model, batch = HEALTHY[name](name)
    for dtype, is_inside in itertools.product((FP16, BF16), (True, False)):
        guard = (
            audited(model, batch, dtype)[0]
            if is_inside
            else audited_through_its_loss(model, batch, dtype)
        )
        assert guard.incidents == []
        guard.close()
        model.zero_grad()
    assert "audit failed" not in caplog.text
