"""TRL's trainers, compared with the same run unprotected."""

import math

import pytest
import torch
import trl
from datasets import Dataset
from peft import LoraConfig

from precision_plugin import protect
from tests.helpers.entry_points import training_arguments
from tests.helpers.hub import sentence, tiny_llama, word_tokenizer
from tests.helpers.kit import actions, attachments

OPTIONS = {"max_steps": 3, "per_device_train_batch_size": 2, "logging_steps": 1, "bf16": False}


def logged(trainer, key):
    return [row[key] for row in trainer.state.log_history if key in row]


@pytest.mark.parametrize("overflows", [False, True])
def test_metrics_that_compute_loss_keeps_count_each_batch_once(overflows):
    def run(**settings):
        arguments = training_arguments(trl.SFTConfig, logging_strategy="steps", **OPTIONS)
        data = Dataset.from_list([{"text": sentence(index)} for index in range(6)])
        trainer = trl.SFTTrainer(
            tiny_llama(overflows), arguments, train_dataset=data, processing_class=word_tokenizer()
        )
        guard = protect(trainer, **settings) if settings else None
        trainer.train()
        return trainer, guard

    (stock, _), (ours, guard) = run(), run(dtype="fp16", init_scale=256)
    assert ("promote" in actions(guard)) == overflows
    assert logged(ours, "num_tokens") == logged(stock, "num_tokens")
    assert logged(ours, "entropy") == pytest.approx(logged(stock, "entropy"), rel=1e-3)


def test_a_bf16_policy_earns_no_reward_against_its_own_copy():
    rows = [
        {"prompt": sentence(i), "chosen": sentence(i + 1) * 9, "rejected": sentence(i + 5) * 9}
        for i in range(6)
    ]
    options = OPTIONS | {"bf16": True, "learning_rate": 0.0, "logging_strategy": "steps"}
    trainer = trl.DPOTrainer(
        tiny_llama().bfloat16(),
        tiny_llama().bfloat16(),
        args=training_arguments(trl.DPOConfig, **options),
        train_dataset=Dataset.from_list(rows),
        processing_class=word_tokenizer(),
    )
    guard = protect(trainer)
    trainer.train()
    assert (actions(guard), logged(trainer, "rewards/chosen")) == (["upcast"], [0] * 3)


@pytest.mark.parametrize("lora", [False, True])
def test_the_reference_of_dpo_shares_the_policys_promotions(lora):
    rows = [
        {"prompt": sentence(i), "chosen": sentence(i + 1), "rejected": sentence(i + 5)}
        for i in range(6)
    ]
    reference = tiny_llama(overflows=True)
    trainer = trl.DPOTrainer(
        tiny_llama(overflows=True),
        reference,
        args=training_arguments(
            trl.DPOConfig, learning_rate=0.0, logging_strategy="steps", **OPTIONS
        ),
        train_dataset=Dataset.from_list(rows),
        processing_class=word_tokenizer(),
        peft_config=LoraConfig(r=2, target_modules=["down_proj"]) if lora else None,
    )
    as_trl_left_it = attachments(reference)
    guard = protect(trainer, dtype="fp16", init_scale=256)
    trainer.train()
    assert set(actions(guard)) == {"promote"}
    assert logged(trainer, "loss") == pytest.approx([math.log(2)] * 3, abs=1e-4)
    assert {p.dtype for p in reference.parameters()} == {torch.float32}
    guard.close()
    assert attachments(reference) == as_trl_left_it
