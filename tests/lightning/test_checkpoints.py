import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision

from tests.entry_points import Task, loader, make_trainer
from tests.kit import DEVICE, LOUD, adam, assert_same, batches, build
from tests.lightning.test_trainer import fp16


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


def test_damaged_weights_are_rolled_back_before_a_checkpoint_is_written(tmp_path):
    def spoil(trainer, module, *_):
        if trainer.global_step == 3:
            module.model.hot.weight.data.fill_(torch.nan)

    saver = ModelCheckpoint(tmp_path, every_n_train_steps=1)
    callbacks = [LambdaCallback(on_train_batch_end=spoil), saver]
    fit(build(), fp16(), 1, callbacks=callbacks, enable_checkpointing=True)
    saved = torch.load(saver.best_model_path, weights_only=True)
    assert saved["global_step"] == 3
    assert all(tensor.isfinite().all() for tensor in saved["state_dict"].values())
