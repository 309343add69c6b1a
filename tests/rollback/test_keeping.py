"""One rule keeps files: the newest good checkpoint never makes way for one that is not good."""

import math
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint

from precision_plugin import Guard
from tests.helpers import no_room
from tests.helpers.kit import actions, adam, build, sgd
from tests.helpers.no_room import Regression, Watched, accelerate, hf_trainer, lightning

WARN = {"settings": {"divergence": "warn"}}


def checkpoints(folder="out"):
    found = (
        path
        for path in Path(folder).rglob("*")
        if path.name[-1].isdigit() or path.suffix == ".ckpt"
    )
    return sorted(path.name for path in found)


@pytest.mark.parametrize("free", [100, 2**30], ids=["no room", "room"])
@pytest.mark.parametrize(
    ("loop", "names"),
    [
        (lightning, [f"step={step}.ckpt" for step in range(10, 70, 10)]),
        (hf_trainer, [f"checkpoint-{step}" for step in range(10, 70, 10)]),
        (accelerate, [f"checkpoint_{number}" for number in range(6)]),
    ],
)
def test_a_healthy_run_has_stocks_files_at_every_step(loop, names, free):
    model, seen = build(Regression), []
    model.register_forward_pre_hook(lambda *_: seen.append(checkpoints()))
    with no_room.free_memory(free):
        guard = loop(model, Watched())
    assert seen[10:] == [[name] for name in names[:-1] for _ in range(10)]
    assert (checkpoints(), "hold" in guard.state_dict()) == (names[-1:], False)


@pytest.mark.parametrize("make_optimizer", [adam, sgd])
def test_a_hard_batch_before_each_save_keeps_no_more(make_optimizer, monkeypatch):
    batches = no_room.data()
    for batch in batches[9::10]:
        batch["y"] *= 3
    monkeypatch.setattr(no_room, "data", lambda: batches)
    accelerate(build(Regression), make_optimizer)
    assert checkpoints() == ["checkpoint_5"]


class Preempt(transformers.TrainerCallback):
    def on_save(self, args, state, control, **_):
        control.should_training_stop = state.global_step == 50


@pytest.mark.parametrize("moved", [False, True])
def test_the_good_one_outlives_a_restart_and_can_still_be_gone_back_to(moved, monkeypatch):
    hf_trainer(build(Regression), Watched(12), callbacks=[Preempt()], **WARN)
    assert checkpoints() == ["checkpoint-30", "checkpoint-50"]
    if moved:
        shutil.move("out", "elsewhere/out")
        monkeypatch.chdir("elsewhere")
    hf_trainer(build(Regression), Watched(), resume=True, **WARN)
    assert checkpoints() == ["checkpoint-30", "checkpoint-60"]
    ending = no_room.train(
        hf_trainer, math.nan, at=2, resume=True, num_train_epochs=2, callbacks=[Preempt()]
    )
    assert "out/checkpoint-30" in ending.message
    assert (ending.loss < 0.05, checkpoints()) == (True, ["checkpoint-120"])


def test_so_does_one_of_lightnings_that_was_set_aside():
    def saver():
        return ModelCheckpoint("out", every_n_train_steps=10, save_top_k=0, save_last=True)

    lightning(build(Regression), Watched(12), saver=saver(), max_steps=50, **WARN)
    assert checkpoints() == ["good-30-last.ckpt", "last.ckpt"]
    ending = no_room.train(lightning, math.nan, at=2, saver=saver(), resume="out/last.ckpt")
    assert "good-30-last.ckpt" in ending.message


def test_a_hold_ends_when_the_loss_is_back():
    def warn(trainer, *_):
        if trainer.global_step == 25:
            trainer.precision_plugin.guard._run.rollback._warn(25, 25, "a warm restart.")
        seen[trainer.global_step] = checkpoints()

    seen, settings = {}, {"checkpoint_dir": "good", "checkpoint_every": 10, "keep_checkpoints": 1}
    lightning(
        build(Regression),
        Watched(),
        callbacks=[LambdaCallback(on_train_batch_end=warn)],
        settings=settings,
    )
    assert seen[31] == ["step=20.ckpt", "step=30.ckpt"]
    assert (checkpoints(), checkpoints("good")) == (["step=60.ckpt"], ["000006-step-60", "rank-0"])


def test_a_checkpoint_of_ours_is_a_restore_point_too():
    """Here no snapshot is left, since the run has only just resumed."""

    def start():
        model, watched = build(Regression), Watched()
        return model, Guard(model, watched(model), checkpoint_dir="good", checkpoint_every=10)

    model, guard = start()
    for batch in no_room.data(20):
        guard.step(model, batch)
    guard.close()
    resumed, guard = start()
    guard.resume()
    resumed.first.weight.data[0] = math.nan
    assert guard.rollback() == 20
    assert (actions(guard), "000002-step-20" in guard.incidents[0].message) == (["rollback"], True)
    assert torch.equal(resumed.first.weight, model.first.weight)
