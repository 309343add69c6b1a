import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision

from tests.helpers.entry_points import ManualTask, Task, fp16, loader, make_trainer
from tests.helpers.kit import DEVICE, LOUD, adam, assert_same, batches, build


def stock(init_scale):
    """What "16-mixed" makes on a GPU. On a CPU that string would give bf16."""
    return MixedPrecision("16-mixed", DEVICE, torch.amp.GradScaler(DEVICE, init_scale))


def fit(model, plugin, epochs, resume=None, **options):
    trainer = make_trainer(plugins=[plugin], max_epochs=epochs, **options)
    trainer.fit(Task(model, adam(model)), loader(batches(3)), ckpt_path=resume)
    trainer.save_checkpoint("last.ckpt")
    return model


def test_a_resumed_run_keeps_its_promotions_and_matches_one_that_never_stopped():
    whole = fit(build(gain=LOUD).half(), first := fp16(growth_interval=4), 2)
    fit(build(gain=LOUD).half(), fp16(growth_interval=4), 1)
    resumed = fit(build(gain=LOUD).half(), second := fp16(growth_interval=4), 2, "last.ckpt")
    assert_same(resumed, whole)
    assert (second.guard.promoted, second.guard.loss_scale) == (["model.hot"], 512)
    assert "promote" not in [incident.action for incident in second.guard.incidents]
    assert second.guard.state_dict() == first.guard.state_dict()


def test_checkpoints_move_both_ways_between_this_and_stock():
    whole = fit(build(), stock(64), 3)
    fit(build(), stock(64), 1)
    fit(build(), ours := fp16(init_scale=2), 2, "last.ckpt")
    assert ours.guard.loss_scale == 64
    model = fit(build(), theirs := stock(2), 3, "last.ckpt")
    assert (theirs.scaler.get_scale(), theirs.scaler.state_dict()["_growth_tracker"]) == (64, 9)
    assert_same(model, whole)


def test_a_bf16_checkpoint_resumes_in_fp16_with_a_fresh_scale():
    fit(build(), fp16(dtype="bf16"), 1)
    fit(build(), plugin := fp16(), 2, "last.ckpt")
    assert (plugin.guard.dtype, plugin.guard.loss_scale) == (torch.half, 256)


def fit_with_damage(cls, factor, saver):
    """The weights are spoilt after the last update, just before the last checkpoint."""

    def spoil(trainer, module, *_):
        if trainer.global_step == 12:
            module.model.head.weight.data *= factor

    class Validated(cls):
        def validation_step(self, batch):
            self.log("loss", self.model(batch), batch_size=1)

    model = build()
    make_trainer(
        precision=fp16(),
        max_epochs=2,
        callbacks=[LambdaCallback(on_train_batch_end=spoil), saver],
        enable_checkpointing=True,
    ).fit(Validated(model, adam(model)), loader(batches(6)), loader(batches(1)))


def is_sound(path):
    return torch.load(path, weights_only=True)["state_dict"]["model.head.weight"].abs().max() < 1


@pytest.mark.parametrize("when", [{"every_n_train_steps": 6}, {"save_on_train_epoch_end": False}])
@pytest.mark.parametrize(
    ("cls", "factor"), [(Task, torch.nan), (Task, 1e4), (ManualTask, torch.nan)]
)
def test_damaged_weights_are_rolled_back_before_a_checkpoint_is_written(
    cls, factor, when, tmp_path
):
    fit_with_damage(cls, factor, ModelCheckpoint(tmp_path, save_last=True, **when))
    saved = {path.name: is_sound(path) for path in tmp_path.glob("*.ckpt")}
    assert saved == {"epoch=1-step=12.ckpt": True, "last.ckpt": True}


def test_an_older_file_is_kept_while_there_is_doubt(tmp_path, caplog):
    fit_with_damage(ManualTask, 1e4, ModelCheckpoint(tmp_path, every_n_train_steps=6))
    assert is_sound(tmp_path / "epoch=0-step=6.ckpt")
    assert "epoch=0-step=6.ckpt is kept" in caplog.text


def test_a_fit_can_go_on_from_the_guards_own_checkpoint():
    settings = {"checkpoint_dir": "good", "checkpoint_every": 4}
    whole = fit(build(gain=LOUD), fp16(**settings), 3)
    plugin, model = fp16(**settings), build(gain=LOUD)
    resume = LambdaCallback(on_train_start=lambda *_: plugin.guard.resume())
    trainer = make_trainer(precision=plugin, callbacks=resume)
    trainer.fit(Task(model, adam(model)), loader((batches(3) * 3)[8:]))
    assert_same(model, whole)
