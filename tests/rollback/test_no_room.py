"""Where snapshots do not fit, a rollback goes to the framework's last good checkpoint."""

import math
import os
import shutil
from argparse import Namespace
from pathlib import Path

import fsspec
import lightning as L
import pytest
import torch
import transformers
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from peft import LoraConfig, get_peft_model

from precision_plugin import RecoveryError, protect
from precision_plugin.rollback import restorer
from tests.helpers import entry_points, no_room
from tests.helpers.hub import TOKENS, tiny_llama
from tests.helpers.kit import actions, build
from tests.helpers.no_room import FAULTS, Regression, accelerate, hf_trainer, lightning, train

each_loop = pytest.mark.parametrize("loop", [lightning, hf_trainer, accelerate, no_room.fabric])


def at_step(step, action):
    """A Lightning callback. It comes before that step's checkpoint."""
    return LambdaCallback(on_train_batch_end=lambda t, *_: t.global_step == step and action(t))


def keeping_all(**options):
    return ModelCheckpoint("out", "{step}", every_n_train_steps=10, save_top_k=-1, **options)


@each_loop
@pytest.mark.parametrize("fault", FAULTS)
def test_it_goes_back_to_the_last_good_checkpoint(loop, fault, caplog):
    train(loop, FAULTS[fault]).assert_recovered()
    (said,) = [message for message in caplog.messages if "A rollback goes back to" in message]
    assert ("10 steps" if loop in (lightning, hf_trainer) else "all the steps since") in said


def test_a_trainer_whose_reader_takes_no_model_goes_back_too(monkeypatch):
    """That of sentence-transformers is one."""

    def load(trainer, path):
        transformers.Trainer._load_from_checkpoint(trainer, path)

    monkeypatch.setattr(entry_points.InOrder, "_load_from_checkpoint", load, raising=False)
    train(hf_trainer, FAULTS["blow-up"]).assert_recovered()


def test_so_it_does_with_snapshots_turned_off():
    train(lightning, FAULTS["blow-up"], settings={"snapshot_every": None}).assert_recovered()


@each_loop
@pytest.mark.parametrize("fault", FAULTS)
def test_damage_just_before_a_save_does_not_cost_the_good_one(loop, fault):
    train(loop, FAULTS[fault], at=40).assert_recovered()
    assert len(list(Path("out").glob("step=*")) + list(Path("out").glob("**/checkpoint[-_]*"))) == 1


def test_nor_does_a_save_over_the_same_file():
    saver = ModelCheckpoint("out", every_n_train_steps=10, save_top_k=0, save_last=True)
    train(lightning, FAULTS["blow-up"], at=40, saver=saver).assert_recovered()
    train(accelerate, FAULTS["blow-up"], at=40, folder="out/latest").assert_recovered()
    assert sorted(os.listdir("out")) == ["last.ckpt", "latest"]


def test_a_remote_path():
    saver = ModelCheckpoint("memory://run", every_n_train_steps=10, save_top_k=0, save_last=True)
    storage = fsspec.filesystem("memory")
    try:
        train(lightning, FAULTS["blow-up"], at=40, saver=saver).assert_recovered()
        assert storage.find("run") == ["/run/last.ckpt"]
    finally:
        storage.rm("run", recursive=True)


def flip_a_weight(path):
    """The end of the file stays as it was, so only the load can show it."""
    checkpoint = torch.load(path)
    old = checkpoint["state_dict"]["model.first.weight"].numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(old, bytes([old[0] ^ 1]) + old[1:]))


@pytest.mark.parametrize(
    ("harm", "said"),
    [
        (lambda path: os.truncate(path, 500), "has been changed or removed"),
        (lambda path: shutil.copy("out/step=10.ckpt", path), "has been changed or removed"),
        (flip_a_weight, "first.weight in it is not what this run saved"),
        (Path.unlink, ""),
    ],
    ids=["cut short", "replaced", "one bit", "deleted"],
)
def test_a_bad_checkpoint_is_passed_over_for_the_one_before(harm, said, caplog):
    def pad(trainer, module, checkpoint):
        checkpoint["padding"] = torch.zeros(2**15)

    callbacks = [
        at_step(33, lambda _: harm(Path("out/step=30.ckpt"))),
        LambdaCallback(on_save_checkpoint=pad),
    ]
    train(lightning, math.nan, saver=keeping_all(), callbacks=callbacks).assert_recovered(20)
    assert said in caplog.text


@pytest.mark.parametrize(
    ("loop", "options"), [(lightning, {}), (hf_trainer, {"save_total_limit": 9})]
)
def test_another_runs_checkpoint_is_never_loaded(loop, options):
    train(loop, **options)
    with pytest.raises(RecoveryError, match="Nor is there a checkpoint of this run"):
        train(loop, math.nan, at=5, **options)


def test_nor_is_one_of_weights_alone_or_from_before_accept():
    with pytest.raises(RecoveryError, match="that has the optimizer's state"):
        train(lightning, math.nan, saver=keeping_all(save_weights_only=True))
    accept = at_step(33, lambda trainer: trainer.precision_plugin.guard.accept())
    with pytest.raises(RecoveryError, match="Nor is there a checkpoint"):
        train(lightning, math.nan, callbacks=[accept])


def test_with_nowhere_to_go_a_finite_blow_up_goes_on_as_in_stock(caplog):
    saver = ModelCheckpoint("out", every_n_train_steps=1000)
    assert "rollback" not in train(lightning, FAULTS["blow-up"], saver=saver).actions
    assert "There is no snapshot or good checkpoint to go back to" in caplog.text


@pytest.mark.parametrize(
    ("loop", "options", "resume"),
    [
        (lightning, {"max_steps": 30}, "out/step=30.ckpt"),
        (hf_trainer, {"save_total_limit": 9}, "out/checkpoint-30"),
    ],
)
def test_the_checkpoint_that_a_run_resumed_from_counts(loop, options, resume):
    train(loop, **options)
    ending = train(
        loop, math.nan, at=4, resume=resume, **{"max_steps": 60} if loop is lightning else {}
    )
    assert (ending.actions, "before step 30." in ending.message) == (["rollback"], True)


def test_going_too_far_back_loads_that_state_and_stops(monkeypatch):
    monkeypatch.setattr(restorer, "_MOST_STEPS_LOST", 5)
    model = build(Regression)
    with (
        no_room.free_memory(100),
        pytest.raises(RecoveryError, match=r"step=30.ckpt, but that is 6 steps"),
    ):
        lightning(model, no_room.Watched(math.nan))
    saved = torch.load("out/step=30.ckpt")["state_dict"]
    assert torch.equal(model.first.weight.cpu(), saved["model.first.weight"].cpu())


@pytest.mark.skipif(
    not hasattr(L.pytorch.callbacks, "WeightAveraging"),
    reason="this Lightning has no WeightAveraging",
)
def test_lightnings_average_and_odd_hyperparameters():
    """`WeightAveraging` saves the average in place of the weights."""
    odd = LambdaCallback(on_save_checkpoint=lambda _, __, saved: saved.update(odd=Namespace()))
    average = L.pytorch.callbacks.WeightAveraging()
    train(lightning, FAULTS["blow-up"], callbacks=[average, odd]).assert_recovered()
    assert average._average_model.n_averaged < 56
    assert max(weight.abs().max() for weight in average._average_model.parameters()) < 1


def test_an_object_that_the_file_lacks_goes_back_too_and_the_generators_do_not():
    class Noise(L.Callback):
        def __init__(self):
            self.updates, self.draws = torch.nn.Module(), []
            self.updates.register_buffer("count", torch.zeros((), dtype=torch.long))

        def on_train_start(self, trainer, _):
            trainer.precision_plugin.guard.register(updates=self.updates)

        def on_train_batch_start(self, *_):
            self.draws.append(torch.rand(()).item())

        def on_before_optimizer_step(self, *_):
            self.updates.count += 1

    watched, noise = no_room.Watched(math.nan), Noise()
    with no_room.free_memory(100):
        lightning(model := build(Regression), watched, callbacks=[noise])
    assert noise.updates.count == watched.optimizer.state[model.last.bias]["step"] < 56
    assert len(set(noise.draws)) == no_room.STEPS


def test_the_trainers_adapters():
    model = get_peft_model(tiny_llama(), LoraConfig(target_modules=["q_proj"]))
    weight = next(each for each in model.parameters() if each.requires_grad)

    class Spoil(transformers.TrainerCallback):
        def on_step_end(self, args, state, *_, **__):
            weight.data.mul_(math.nan if state.global_step == 3 else 1)

    arguments = entry_points.training_arguments(max_steps=5, save_strategy="steps", save_steps=2)
    trainer = transformers.Trainer(model, arguments, train_dataset=TOKENS, callbacks=[Spoil()])
    guard = protect(trainer, **no_room.SETTINGS)
    with no_room.free_memory(100):
        trainer.train()
    assert (actions(guard), bool(weight.isfinite().all())) == (["rollback"], True)
    assert "out/checkpoint-2" in guard.incidents[0].message
