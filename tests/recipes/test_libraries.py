"""Trainers that others wrote, with and without protection."""

import pytest
import torch
import transformers
import trl
from datasets import Dataset
from sentence_transformers import (
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
)
from sentence_transformers.sentence_transformer import losses

from precision_plugin import Guard, protect
from tests.helpers.entry_points import training_arguments
from tests.helpers.hub import sentence, tiny_llama, word_tokenizer
from tests.helpers.kit import DEVICE, actions, assert_same, batches, build, sgd, train_stock

OPTIONS = {"per_device_train_batch_size": 2, "logging_strategy": "steps", "logging_steps": 1}
OPTIONS |= {"max_steps": 4, "learning_rate": 1e-5, "max_grad_norm": 1}


def sft(overflows, rows, **options):
    data = Dataset.from_list([{"text": row} for row in rows])
    arguments = training_arguments(trl.SFTConfig, **OPTIONS | options)
    return trl.SFTTrainer(
        tiny_llama(overflows), arguments, train_dataset=data, processing_class=word_tokenizer()
    )


def dpo(overflows, rows, **options):
    data = [{"prompt": row, "chosen": row[:4], "rejected": sentence(3)} for row in rows]
    return trl.DPOTrainer(
        tiny_llama(overflows),
        tiny_llama(overflows),
        args=training_arguments(trl.DPOConfig, **OPTIONS | options),
        train_dataset=Dataset.from_list(data),
        processing_class=word_tokenizer(),
    )


def grpo(overflows, rows, **options):
    def reward(completions, **_):
        return [float(sum(map(ord, text)) % 5) for text in completions]

    sampling = {"num_generations": 2, "max_completion_length": 4}
    return trl.GRPOTrainer(
        tiny_llama(overflows),
        reward,
        training_arguments(trl.GRPOConfig, **OPTIONS | sampling | options),
        train_dataset=Dataset.from_list([{"prompt": row} for row in rows]),
        processing_class=word_tokenizer(),
    )


def cached_contrastive(overflows, rows, **options):
    tiny_llama(overflows).model.save_pretrained("encoder")
    word_tokenizer().save_pretrained("encoder")
    model = SentenceTransformer("encoder", device=DEVICE)
    return SentenceTransformerTrainer(
        model,
        training_arguments(SentenceTransformerTrainingArguments, **OPTIONS | options),
        train_dataset=Dataset.from_list([{"a": row, "b": row[4:]} for row in rows]),
        loss=losses.CachedMultipleNegativesRankingLoss(model, mini_batch_size=1),
    )


def run(make, overflows, rows, protected, **options):
    trainer = make(overflows, rows, **options)
    trainer.remove_callback(transformers.PrinterCallback)
    dtype = "bf16" if options["bf16"] else "fp16"
    guard = protect(trainer, dtype=dtype, init_scale=16, log_metrics=False) if protected else None
    trainer.train()
    timings = ("time", "second", "flos")
    logs = [
        {key: value for key, value in row.items() if not any(word in key for word in timings)}
        for row in trainer.state.log_history
    ]
    return guard, trainer.model, logs


every_trainer = pytest.mark.parametrize("make", [sft, dpo, grpo, cached_contrastive])
ROWS = [sentence(index) for index in range(8)]


@every_trainer
@pytest.mark.parametrize("harder", [False, True])
def test_a_healthy_run_has_the_same_weights_and_logs(make, harder):
    rows = [" a a a a a a"] * 40 + ROWS if harder else ROWS
    options = {"bf16": True} | ({"max_steps": 30, "learning_rate": 1e-3} if harder else {})
    _, stock, expected = run(make, False, rows, False, **options)
    guard, model, logs = run(make, False, rows, True, **options)
    assert guard.incidents == []
    assert_same(model, stock)
    torch.testing.assert_close(logs, expected, atol=1e-6, rtol=1e-6, equal_nan=True)


@every_trainer
def test_a_healed_run_has_the_logs_of_fp32(make):
    _, stock, expected = run(make, True, ROWS, False, bf16=False)
    guard, model, logs = run(make, True, ROWS, True, bf16=False)
    assert set(actions(guard)) == {"promote"}
    assert_same(model, stock, tolerance=1e-3)
    torch.testing.assert_close(logs, expected, atol=0.02, rtol=0.05, equal_nan=True)


@pytest.mark.parametrize("fault", [None, "overflow", "bad batch"])
def test_a_loop_that_prefetches_between_the_forward_and_the_backward(fault):
    data = batches(40)

    def fetch(drawn):
        drawn.append(int(torch.randint(len(data), ())))
        gain = {"overflow": 1e4, "bad batch": torch.nan}.get(fault, 1) if len(drawn) == 4 else 1
        return data[drawn[-1]] | {"x": data[drawn[-1]]["x"] * gain}

    stock, expected = build(gain=30), []
    fetched = [fetch(expected) for _ in range(9)][:8]
    train_stock(stock, sgd(stock), [each for each in fetched if each["x"].isfinite().all()])
    model, drawn = build(gain=30), []
    guard, batch = Guard(model, sgd(model), dtype="fp16", init_scale=256), fetch(drawn)
    for _ in range(8):
        with guard.autocast():
            loss = model(batch)
        batch = fetch(drawn)
        guard.backward(loss)
        guard.step()
    assert drawn == expected
    assert_same(model, stock, tolerance=5e-3)
