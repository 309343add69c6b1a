"""The contracts of tests/contracts/test_seams.py, under DeepSpeed."""

import math
from pathlib import Path

import lightning as L
import pytest
import torch
import torch.distributed as dist

from precision_plugin import SafeMixedPrecision, protect
from tests.helpers.engines import (
    FP16,
    config_of,
    ending_of,
    feed,
    leaving_no_state,
    make_engine,
    momentum,
    poison,
    strategy_on_cpu,
    weights_of,
)
from tests.helpers.entry_points import Task, loader, make_trainer
from tests.helpers.jobs import agreed, data_of, error_of, new_model
from tests.helpers.kit import actions, blowing_up

each_stage = pytest.mark.parametrize("stage", range(4))


def _blow_up(config):
    engine = make_engine(config)
    guard = protect(engine)
    blowing_up(engine.optimizer.optimizer, after=14)
    feed(engine, data_of(dist.get_rank()) * 2)
    return ending_of(engine, guard)


@pytest.mark.parametrize("stage", range(3))
def test_a_finite_blow_up_in_fp16_is_one_rollback(pair, stage):
    ending = agreed(pair(_blow_up, config_of(stage, FP16)))
    assert (ending.actions, ending.promoted) == (["rollback"], [])


def _save_damaged(config):
    engine, reader = make_engine(config), make_engine(config)
    protect(engine)
    feed(engine, data_of(dist.get_rank()))
    poison(engine)
    engine.save_checkpoint("saved")
    reader.load_checkpoint("saved")
    return all(weight.isfinite().all() for weight in weights_of(reader).values())


@each_stage
def test_damaged_weights_are_never_saved(pair, stage):
    assert pair(_save_damaged, config_of(stage, FP16)) == (True, True)


def _close(config, refused):
    engine, stock = make_engine(config), make_engine(config)
    if refused:
        assert "matches no module" in error_of(lambda: protect(engine, exclude="absent"))
    else:
        protect(engine).close()
    for each in (engine, stock):
        feed(each, data_of(dist.get_rank(), weight=1e4)[:3] + data_of(dist.get_rank()))
    assert engine.optimizer.loss_scale == stock.optimizer.loss_scale < 4096
    torch.testing.assert_close(weights_of(engine), weights_of(stock), atol=0, rtol=0)
    guard = protect(engine, init_scale=256)
    feed(engine, data_of(dist.get_rank(), "skip"))
    return actions(guard)


@pytest.mark.parametrize("refused", [False, True])
@pytest.mark.parametrize("stage", [1, 2, 3])  # stock is wrong at stage 0
def test_a_closed_engine_is_stock_and_can_be_protected_again(pair, stage, refused):
    assert pair(_close, config_of(stage, FP16), refused) == (["skip"], ["skip"])


@leaving_no_state()
def _through_lightning(config, spoiled):
    def spoil(trainer, module, *_):
        if spoiled and trainer.global_step == 3:
            module.model.hot.weight.data.fill_(math.nan)

    callbacks = L.pytorch.callbacks
    averaging = callbacks.WeightAveraging(
        avg_fn=lambda mean, new, count: mean + (new - mean) / (count + 1)
    )
    saving = callbacks.ModelCheckpoint(f"saved-{spoiled}", every_n_train_steps=1, save_top_k=-1)
    trainer = make_trainer(
        devices=2,
        strategy=strategy_on_cpu(config),
        precision=SafeMixedPrecision("fp16", init_scale=128),
        callbacks=[callbacks.LambdaCallback(on_train_batch_end=spoil), averaging, saving],
        use_distributed_sampler=False,
        enable_checkpointing=True,
    )
    data = [batch | {"x": batch["x"].half()} for batch in data_of(dist.get_rank())[:5]]
    model = new_model()
    trainer.fit(Task(model, momentum(model)), loader(data if spoiled else data[:2] + data[3:]))
    return actions(trainer.precision_plugin.guard), averaging._average_model.state_dict()


def test_lightning_gates_its_checkpoints_and_rolls_back_its_average(pair):
    if not hasattr(L.pytorch.callbacks, "WeightAveraging"):
        pytest.skip("this Lightning has no WeightAveraging")
    config = config_of(2, {"fp16": {"enabled": True}})
    del config["gradient_accumulation_steps"]
    (done, average), (_, unbroken) = (pair(_through_lightning, config, s)[0] for s in (True, False))
    assert done == ["rollback"]
    torch.testing.assert_close(average, unbroken, atol=0, rtol=0)
    files = list(Path("saved-True").rglob("*model_states.pt"))
    assert len(files) == 5
    for saved in (torch.load(path, weights_only=False) for path in files):
        weights = [*saved["module"].values(), *saved["current_model_state"].values()]
        assert all(weight.isfinite().all() for weight in weights)
