"""The engine on published models, unmodified, with the forward and the backward."""

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model

from precision_plugin.auditing.real_ops import QuickHalfProducts
from precision_plugin.auditing.trials import ReplayPass
from precision_plugin.reporting import audit_messages
from tests.auditing.driver import BF16, FP16, Audited, Lambda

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


def audited(model, batch, dtype, **options):
    """A `ReplayPass` stands in for the real one, whose half products are slow on a CPU."""
    task = Lambda(lambda batch: model(**batch).loss)
    task.model = model
    return Audited(task, batch, dtype, kind=ReplayPass, **options)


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
    result = audited(model, batch, dtype)
    model.zero_grad()
    result.regions.apply(result.verdict.plan)
    with QuickHalfProducts():
        with result.regions.autocast():
            loss = model(**batch).loss
        (loss * 256).backward()
    assert loss.item() == pytest.approx(expected.item(), rel=0.02)
    assert torch.cosine_similarity(gradient(model), exact, 0) >= 0.99
    assert not any("mlp" in name for name in result.promoted)


@pytest.mark.hub
def test_the_infinity_that_flan_t5_clamps():
    name = "google/flan-t5-small"
    t5 = load("AutoModelForSeq2SeqLM", name, dtype=torch.float32).half()
    model = get_peft_model(t5, LoraConfig(r=4, target_modules=["q", "v"])).eval()
    batch = dict(load("AutoTokenizer", name)(TEXTS, text_target=TEXTS[::-1], **SHORT))
    result = audited(model, batch, FP16)
    assert "hides" in audit_messages.not_healed(result.findings[-1])
    assert all("encoder" in name and ".layer.1" in name for name in result.promoted)
    with result.regions.trying(result.verdict.plan), result.regions.autocast(), QuickHalfProducts():
        loss = model(**batch).loss.item()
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
def test_a_healthy_model_has_no_suspect(name):
    model, batch = HEALTHY[name](name)
    for dtype in (FP16, BF16):
        result = audited(model, batch, dtype)
        assert (result.calls, result.measurement.skipped_ops) == (1, {})
        assert result.measurement.weight_gradients
