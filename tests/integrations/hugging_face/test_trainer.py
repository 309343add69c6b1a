"""`transformers.Trainer`, after `protect`."""

import math
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from precision_plugin import protect
from precision_plugin.integrations import transformers as adapter
from tests.helpers.entry_points import InOrder, make_hf_trainer, training_arguments
from tests.helpers.hub import TOKENS, tiny_llama
from tests.helpers.kit import (
    DEVICE,
    LOUD,
    actions,
    adam,
    assert_same,
    attachments,
    batches,
    build,
    train_stock,
)

FP16 = {"dtype": "fp16", "init_scale": 256}


def start(model, data, settings=None, **options):
    trainer = make_hf_trainer(model, adam(model), data, **options)
    return trainer, protect(trainer, **FP16 | (settings or {}))


def logged(trainer, key):
    return [entry[key] for entry in trainer.state.log_history if "loss" in entry]


@pytest.mark.parametrize("name", adapter.PRIVATE_NAMES)
def test_the_trainer_still_has_the_private_name(name):
    assert hasattr(transformers.Trainer, name)


def test_a_skipped_step_shows_in_the_log():
    logs = {}
    for every in (1, 2):
        logs[every], _ = start(
            build(), batches(4, [1]), logging_strategy="steps", logging_steps=every
        )
        logs[every].train()
    losses = logged(logs[1], "loss")
    assert [math.isnan(each) for each in losses] == [False, True, False, False]
    assert math.isnan(logged(logs[1], "grad_norm")[1])
    assert logged(logs[1], "precision/skips") == [0, 1, 1, 1]
    assert logged(logs[2], "loss") == pytest.approx([losses[0], (losses[2] + losses[3]) / 2], 1e-3)


class Spoil(transformers.TrainerCallback):
    def __init__(self, factor):
        self.factor = factor

    def on_step_end(self, args, state, control, model, **_):
        if state.global_step == 12:
            model.head.weight.data *= self.factor


@pytest.mark.parametrize(
    ("factor", "divergence", "good"),
    [(math.nan, "warn", 12), (1e6, "warn", 6), (1e6, "rollback", 12)],
)
def test_save_total_limit_never_trades_a_good_checkpoint_for_a_bad_one(factor, divergence, good):
    saving = {"save_strategy": "steps", "save_steps": 6, "save_total_limit": 1}
    settings = {"divergence": divergence}
    start(build(), batches(12), settings, callbacks=[Spoil(factor)], **saving)[0].train()
    found = {path.parent.name: load_file(path) for path in Path("out").glob("*/model.safetensors")}
    assert [n for n, saved in found.items() if saved["head.weight"].abs().max() < 1] == [
        f"checkpoint-{good}"
    ]


def test_a_resumed_run_keeps_its_promotions_and_matches_one_that_never_stopped():
    saving = {"save_strategy": "steps", "save_steps": 4}
    first, _ = start(whole := build(gain=LOUD).half(), batches(6), **saving)
    first.train()
    second, guard = start(model := build(gain=LOUD).half(), batches(6))
    second.train(resume_from_checkpoint="out/checkpoint-4")
    assert (guard.promoted, actions(guard)) == (["hot"], ["upcast"])
    assert_same(model, whole)


def test_a_trainer_trains_twice():
    trainer, guard = start(build(gain=LOUD), batches(2))
    trainer.train(), trainer.train()
    assert (actions(guard), guard.state_dict()["step"]) == (["promote"], 4)


def test_a_model_made_by_model_init():
    arguments = training_arguments()
    trainer = InOrder(args=arguments, train_dataset=batches(2), model_init=lambda: build(gain=LOUD))
    guard = protect(trainer, **FP16)
    trainer.train()
    assert guard.promoted == ["hot"]


def test_a_training_step_of_a_subclass_runs_once_and_sees_true_gradients():
    norms = []

    class Own(InOrder):
        def training_step(self, model, *args):
            loss = super().training_step(model, *args)
            norms.append(float(model.head.weight.grad.norm()))
            return loss

    trainer = Own(build(gain=LOUD), training_arguments(), train_dataset=batches(1))
    protect(trainer, **FP16)
    trainer.train()
    (stock := build(gain=LOUD))(batches(1)[0]).backward()
    assert norms == [pytest.approx(float(stock.head.weight.grad.norm()), rel=1e-2)]


@pytest.mark.parametrize("how", ["modules_to_save", "add_adapter"])
def test_lora_on_an_fp16_base(how):
    config = transformers.GPT2Config(
        vocab_size=16, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    model = transformers.GPT2LMHeadModel(config).half()
    lora = {"target_modules": ["c_attn"], "fan_in_fan_out": True, "task_type": "CAUSAL_LM"}
    if how == "add_adapter":
        model.add_adapter(peft.LoraConfig(**lora))
    else:
        model = peft.get_peft_model(model, peft.LoraConfig(modules_to_save=["ln_f"], **lora))
    data = [{"input_ids": torch.arange(8), "labels": torch.arange(8)}] * 32
    arguments = training_arguments(learning_rate=0.05, per_device_train_batch_size=2)
    trainer = transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data[:1])
    guard = protect(trainer, **FP16)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < before - 0.02
    assert actions(guard) == ["upcast"]
    kinds = {(p.requires_grad, p.dtype) for p in model.parameters()}
    assert kinds == {(True, torch.float32), (False, torch.half)}


def test_under_data_parallel_it_trains_as_stock_and_skips_what_is_not_finite(caplog):
    def run(data, protected):
        trainer = make_hf_trainer(model := build(), adam(model), data)
        trainer.args._n_gpu = 2
        guard = protect(trainer) if protected else None
        trainer.train()
        return model, guard

    (model, guard), (stock, _) = run(batches(4, [3]), True), run(batches(3), False)
    assert_same(model, stock)
    assert actions(guard) == ["skip"]
    assert caplog.text.count("accelerate launch train.py") == 1


def test_an_optimizer_that_steps_in_the_backward_is_left_to_stock(caplog):
    trainer = make_hf_trainer(model := build(), adam(model), batches(2))
    trainer.args.optim = transformers.training_args.OptimizerNames.GALORE_ADAMW_LAYERWISE
    guard = protect(trainer, **FP16, exclude="hot")
    assert attachments(model) == []
    trainer.train()
    assert_same(model, train_stock(stock := build(), adam(stock), batches(2)))
    assert "not protected" in caplog.text
    assert guard.incidents == []
    guard.close()


def test_a_trainer_that_has_already_run_is_taken_over():
    trainer = make_hf_trainer(model := build(gain=LOUD), adam(model), batches(2), bf16=True)
    trainer.train()
    guard = protect(trainer, **FP16)
    trainer.train()
    assert (actions(guard), guard.state_dict()["step"]) == (["promote"], 2)


@pytest.mark.parametrize("overflows", [False, True])
def test_torch_compile(overflows):
    def run(precision, **settings):
        torch.compiler.reset()
        options = {"torch_compile": True, "torch_compile_backend": "eager"}
        arguments = training_arguments(bf16=precision == "bf16", max_steps=2, **options)
        trainer = transformers.Trainer(tiny_llama(overflows), arguments, train_dataset=TOKENS)
        guard = protect(trainer, **settings) if settings else None
        return trainer.train().training_loss, trainer.model, guard

    if overflows:
        (loss, _, guard), (expected, *_) = run("no", dtype="fp16", init_scale=4), run("no")
        assert set(actions(guard)) == {"promote"}
        assert loss == pytest.approx(expected, rel=1e-3)
    else:
        (_, model, guard), (_, stock, _) = run("bf16", dtype="bf16"), run("bf16")
        assert guard.incidents == []
        assert_same(model, stock)


@pytest.mark.hub
def test_flan_t5_fine_tunes_in_fp16_and_generates_afterwards():
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained("google/flan-t5-small")
        model = transformers.AutoModelForSeq2SeqLM.from_pretrained("google/flan-t5-small")
    except OSError as error:
        pytest.skip(f"the model hub cannot be reached: {error}")
    question = "Translate to German: Good morning."
    data = [dict(tokenizer(question, text_target="Guten Morgen."))] * 2
    arguments = training_arguments(
        transformers.Seq2SeqTrainingArguments,
        fp16=True,
        learning_rate=1e-3,
        per_device_train_batch_size=1,
        predict_with_generate=True,
        generation_max_length=8,
    )
    collate = transformers.DataCollatorForSeq2Seq(tokenizer)
    trainer = transformers.Seq2SeqTrainer(
        model, arguments, collate, data, processing_class=tokenizer
    )
    guard = protect(trainer, init_scale=256)
    before = trainer.predict(data[:1]).metrics["test_loss"]
    trainer.train()
    assert trainer.predict(data[:1]).metrics["test_loss"] < before / 2
    assert (guard.dtype, "skip" in actions(guard)) == (torch.half, False)
    assert any(name.endswith("DenseReluDense.wo") for name in guard.promoted)
    prompt = tokenizer(question, return_tensors="pt").to(DEVICE)
    in_half = model.generate(**prompt, max_length=8)
    guard.close()
    assert torch.equal(in_half, model.generate(**prompt, max_length=8))
    assert "Morgen" in tokenizer.decode(in_half[0])
