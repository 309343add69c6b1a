import peft
import pytest
import torch
import transformers

from tests.helpers.hub import sentence, tiny_llama, word_tokenizer
from tests.helpers.libraries import assert_as_stock, half_dtypes
from tests.helpers.programs import DTYPES

pytestmark = half_dtypes

TARGETS = ["q_proj", "down_proj"]
METHODS = {
    "lora": lambda: peft.LoraConfig(r=2, target_modules=TARGETS, lora_dropout=0.1),
    "dora": lambda: peft.LoraConfig(r=2, target_modules=TARGETS, use_dora=True),
    "ia3": lambda: peft.IA3Config(target_modules=TARGETS, feedforward_modules=["down_proj"]),
    "prompt": lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
}


@pytest.mark.parametrize("base", ["fp32", "half"])
@pytest.mark.parametrize("method", METHODS)
def test_an_adapter_on_a_frozen_base(dtype, method, base):
    """PEFT keeps the adapter in fp32, so no weight needs a master."""

    def run(fit):
        model = tiny_llama().to(DTYPES[dtype] if base == "half" else torch.float32)
        fit.count_calls(model.model.layers[0].mlp)
        tokens = word_tokenizer()([sentence(index) for index in range(16)])["input_ids"]
        trainer = transformers.Trainer(
            peft.get_peft_model(model, METHODS[method]()),
            fit.arguments(),
            train_dataset=[{"input_ids": row, "labels": row} for row in tokens],
        )
        return fit.train(trainer)

    assert_as_stock(run, dtype)
