import pytest
import trl
from datasets import Dataset
from peft import LoraConfig

from tests.helpers.hub import sentence, tiny_llama, word_tokenizer
from tests.helpers.libraries import assert_as_stock, half_dtypes

pytestmark = half_dtypes

ROWS = [sentence(index) for index in range(16)]


def policy(fit):
    model = tiny_llama()
    fit.count_calls(model.model.layers[0].mlp)
    return model


def data(rows):
    return {"train_dataset": Dataset.from_list(rows), "processing_class": word_tokenizer()}


def test_supervised_fine_tuning(dtype):
    def run(fit):
        arguments = fit.arguments(trl.SFTConfig, neftune_noise_alpha=5)
        rows = [{"text": row} for row in ROWS]
        return fit.train(trl.SFTTrainer(policy(fit), arguments, **data(rows)))

    assert_as_stock(run, dtype)


@pytest.mark.parametrize("reference", ["a copy", "the policy without its adapter"])
def test_dpo(dtype, reference):
    def run(fit):
        rows = [{"prompt": row, "chosen": row[:4], "rejected": sentence(3)} for row in ROWS]
        if reference == "a copy":
            options = {"ref_model": tiny_llama()}
        else:
            options = {"peft_config": LoraConfig(r=2, target_modules=["q_proj", "down_proj"])}
        arguments = fit.arguments(trl.DPOConfig, learning_rate=1e-4)
        return fit.train(trl.DPOTrainer(policy(fit), args=arguments, **data(rows), **options))

    assert_as_stock(run, dtype)


def test_grpo(dtype):
    def reward(completions, **_):
        return [float(sum(map(ord, text)) % 5) for text in completions]

    def run(fit):
        arguments = fit.arguments(trl.GRPOConfig, num_generations=2, max_completion_length=4)
        rows = [{"prompt": row} for row in ROWS]
        return fit.train(trl.GRPOTrainer(policy(fit), reward, arguments, **data(rows)))

    assert_as_stock(run, dtype)
