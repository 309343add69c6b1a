"""What Accelerate and the Trainer write to the disk."""

import copy
import os
import pickle
import time
from pathlib import Path

import pytest
import torch
import transformers
from accelerate.utils import ProjectConfiguration
from safetensors.torch import load_file

from precision_plugin import protect
from tests.helpers.entry_points import make_accelerator, make_hf_trainer, training_arguments
from tests.helpers.hub import TOKENS, tiny_llama
from tests.helpers.kit import DEVICE, LOUD, Predictor, assert_same, batches, build, sgd


def saved(folder):
    return load_file(Path(folder, "model.safetensors"))


def dtypes(tensors):
    return {tensor.dtype for tensor in tensors.values()}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("tied", [False, True])
def test_save_model_has_the_loaded_dtype_and_a_checkpoint_has_the_masters(dtype, tied):
    model = tiny_llama().to(dtype)
    model.config.tie_word_embeddings = tied
    model.tie_weights()
    arguments = training_arguments(max_steps=2, save_strategy="steps", save_steps=2)
    trainer = transformers.Trainer(model, arguments, train_dataset=TOKENS)
    trainer.save_model("stock")
    protect(trainer, dtype="bf16")
    trainer.train()
    trainer.save_model("final")
    masters, final = saved("out/checkpoint-2"), saved("final")
    assert (dtypes(masters), dtypes(final)) == ({torch.float32}, {dtype})
    assert final.keys() == saved("stock").keys()
    assert all(torch.equal(final[key], masters[key].to(dtype)) for key in final)
    assert all(torch.equal(model.state_dict()[key].cpu(), masters[key]) for key in masters)
    assert transformers.AutoModelForCausalLM.from_pretrained("final").dtype == dtype


def test_so_it_is_with_accelerate():
    protect(accelerator := make_accelerator(mixed_precision="bf16"))
    model, _ = accelerator.prepare(model := build().bfloat16(), sgd(model))
    accelerator.save_model(model, "final")
    accelerator.save_state("state")
    assert (dtypes(saved("final")), dtypes(saved("state"))) == ({torch.bfloat16}, {torch.float32})


def test_weights_that_have_outgrown_fp16_are_saved_in_fp32(caplog):
    protect(accelerator := make_accelerator(), dtype="bf16")
    model = accelerator.prepare(build().half())
    model.hot.weight.data[0, 0] = 1e5
    accelerator.save_model(model, "final")
    assert saved("final")["hot.weight"][0, 0] == 1e5
    assert "saved in fp32" in caplog.text


def through_accelerate(model):
    guard = protect(accelerator := make_accelerator(), dtype="fp16", init_scale=256)
    model, optimizer = accelerator.prepare(model, sgd(model))
    accelerator.backward(model(batches(1)[0]["x"]).square().mean())
    optimizer.step()
    return guard


def through_the_trainer(model):
    trainer = make_hf_trainer(model, sgd(model), batches(1))
    trainer.compute_loss = lambda model, inputs, **_: model(inputs["batch"]["x"]).square().mean()
    guard = protect(trainer, dtype="fp16", init_scale=256)
    trainer.train()
    return guard


class Generating(Predictor):
    def generate(self, x):
        return self(x)


@pytest.mark.parametrize("train", [through_accelerate, through_the_trainer])
def test_a_pickle_needs_this_package_only_if_something_is_promoted(train):
    x, plain = batches(1)[0]["x"], build(Generating)
    train(model := build(Generating))
    plain.load_state_dict(model.state_dict())
    for each in (model, copy.deepcopy(model)):
        assert torch.equal(each(x), model(x))
        stored = pickle.dumps(each)
        assert b"precision_plugin" not in stored
        assert_same(loaded := pickle.loads(stored), model)
        assert torch.equal(loaded.generate(x), plain(x))
    loud = build(Generating, gain=LOUD)
    assert train(loud).promoted == ["hot"]
    for each in (loud, copy.deepcopy(loud)):
        assert torch.equal(pickle.loads(pickle.dumps(each))(x), loud(x))


def test_a_transformers_model_pickles_without_this_package():
    model = tiny_llama().to(DEVICE)
    trainer = transformers.Trainer(model, training_arguments(), train_dataset=TOKENS)
    protect(trainer, dtype="bf16")
    trainer.train()
    assert b"precision_plugin" not in pickle.dumps(model)


def leave_from_yesterday(*folders):
    for index, folder in enumerate(folders):
        Path(folder).mkdir(parents=True)
        os.utime(folder, (time.time() - 86400 + 60 * index,) * 2)


def names_in(folder):
    return {path.name for path in Path(folder).glob("checkpoint*")}


@pytest.mark.parametrize("left", [(1, 4500, 5000), (1, 4, 4500, 5000)])
@pytest.mark.parametrize("limit", [1, 2])
def test_while_one_is_held_the_trainer_keeps_the_checkpoint_just_written(left, limit):
    leave_from_yesterday(*(f"out/checkpoint-{step}" for step in left))
    saving = {"save_strategy": "steps", "save_steps": 2, "save_total_limit": limit}
    trainer = make_hf_trainer(model := build(), sgd(model), batches(6), **saving)
    keeper = protect(trainer, dtype="bf16")._run.rollback.keeper

    class Warn(transformers.TrainerCallback):
        def on_step_end(self, args, state, *_, **__):
            if state.global_step == 3:
                keeper.begin_hold(3, {})

    trainer.add_callback(Warn())
    trainer.train()
    assert names_in("out") == {f"checkpoint-{step}" for step in (2, 6, 4)[: limit + 1]}


def test_and_so_does_accelerate():
    leave_from_yesterday("run/checkpoints/checkpoint_8", "run/checkpoints/checkpoint_9")
    project = ProjectConfiguration("run", automatic_checkpoint_naming=True, total_limit=1)
    guard = protect(accelerator := make_accelerator(project_config=project), dtype="bf16")
    accelerator.prepare(model := build(), sgd(model))
    guard._run.rollback.keeper.begin_hold(0, {})
    accelerator.save_state()
    assert names_in("run/checkpoints") == {"checkpoint_0"}
