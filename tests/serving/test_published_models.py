import copy

import pytest
import torch
import transformers

from precision_plugin import protect
from tests.helpers.hub import pretrained
from tests.helpers.kit import DEVICE

pytestmark = pytest.mark.hub

PROMPT = "Translate to German: The house is wonderful, and the garden is full of flowers."


@torch.inference_mode()
def generate(model, tokenizer):
    prompt = tokenizer(PROMPT, return_tensors="pt").to(DEVICE)
    options = {"do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    made = model.generate(**prompt, max_new_tokens=12, **options)
    return made.sequences.tolist(), torch.cat(made.logits)


def test_flan_t5_in_fp16_writes_what_it_does_in_fp32():
    model, tokenizer = pretrained(transformers.AutoModelForSeq2SeqLM, "google/flan-t5-small")
    text, logits = generate(model.to(DEVICE).eval(), tokenizer)
    guard = protect(model.half())
    our_text, our_logits = generate(model, tokenizer)
    assert our_text == text
    assert (our_logits - logits).norm() / logits.norm() < 0.001
    listed = sum(p.numel() for name, p in model.named_parameters() if ".wo." in name)
    regions = guard._server.precision.regions.plan
    promoted = {
        weight
        for name in guard.promoted
        for weight in model.get_submodule(name).parameters(recurse=regions[name] != "own")
    }
    assert 0 < sum(weight.numel() for weight in promoted) <= listed / 5


@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16])
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_a_healthy_model_is_bit_identical(name, dtype):
    stock, tokenizer = pretrained(transformers.AutoModelForCausalLM, name)
    guard = protect(model := copy.deepcopy(stock.to(DEVICE, dtype).eval()))
    (text, logits), (our_text, our_logits) = generate(stock, tokenizer), generate(model, tokenizer)
    assert (our_text, guard.incidents) == (text, [])
    assert torch.equal(our_logits, logits)
