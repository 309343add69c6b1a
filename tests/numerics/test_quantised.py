"""QLoRA: bitsandbytes' layers can be promoted, and their weights stay quantised."""

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training

from precision_plugin import Guard
from tests.helpers.hub import tiny_llama
from tests.helpers.kit import DEVICE, actions, sgd

QUANTISED = {
    4: {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": torch.half},
    8: {"load_in_8bit": True},
}


@pytest.mark.parametrize("exclude", [[], ["down_proj"], ["mlp"]])
@pytest.mark.parametrize("bits", QUANTISED)
def test_an_overflow_in_a_quantised_layer(bits, exclude):
    ids, original = torch.arange(3, 11, device=DEVICE)[None], tiny_llama(overflows=True)
    original.save_pretrained("saved")
    config = transformers.BitsAndBytesConfig(**QUANTISED[bits])
    base = transformers.AutoModelForCausalLM.from_pretrained(
        "saved", quantization_config=config, device_map=DEVICE
    )
    base = prepare_model_for_kbit_training(base, use_gradient_checkpointing=False)
    layer = base.model.layers[0].mlp.down_proj
    model = get_peft_model(base, LoraConfig(r=2, target_modules=["q_proj"]))
    guard = Guard(model, sgd(model), dtype="fp16", init_scale=16, exclude=exclude)
    result = guard.step(lambda ids: model(input_ids=ids, labels=ids).loss, ids)
    assert result.loss == pytest.approx(original.to(DEVICE)(ids, labels=ids).loss.item(), rel=0.02)
    assert (result.applied, set(actions(guard))) == (True, set() if exclude else {"promote"})
    assert not layer.weight.is_floating_point()
    assert bits == 8 or layer.compute_dtype == torch.half
