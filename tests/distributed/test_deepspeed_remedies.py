"""Every remedy, a resume and an evaluation, in each of DeepSpeed's modes and frameworks."""

import lightning as L
import pytest
import torch
import torch.distributed as dist

from precision_plugin import SafeMixedPrecision, protect
from tests.helpers import eventful, jobs
from tests.helpers.engines import (
    BF16,
    OFFLOAD,
    assert_like_fp32,
    autocast,
    config_of,
    ending_of,
    feed,
    import_deepspeed,
    leaving_no_state,
    make_engine,
    strategy_on_cpu,
    use_deepspeed,
)
from tests.helpers.entry_points import (
    InOrder,
    Task,
    loader,
    make_trainer,
    training_arguments,
)
from tests.helpers.eventful import SAVED
from tests.helpers.jobs import agreed

pytestmark = pytest.mark.timeout(150)

FP16 = {
    "fp16": {"enabled": True, "hysteresis": 1},
    "safe_precision": {"dtype": "fp16", "init_scale": eventful.INIT_SCALE},
}


def _optimizer(model, kind="Adam"):
    make = getattr(torch.optim, kind, None) or getattr(import_deepspeed().ops.adam, kind)
    return eventful.poisoning(make(model.parameters(), 1e-3))


def _data():
    return eventful.data_of(dist.get_rank())


def _engine(config, resume, kind="Adam"):
    model = eventful.new_model()
    engine = import_deepspeed().initialize(None, model, _optimizer(model, kind), config=config)[0]
    guard = protect(engine)
    if resume:
        engine.load_checkpoint("saved")
    else:
        feed(engine, _data()[:SAVED])
        engine.save_checkpoint("saved")
    feed(engine, _data()[SAVED:])
    return ending_of(engine, guard)


def _check(pair, job, config, *args):
    unbroken, resumed = (agreed(pair(job, config, resume, *args)) for resume in (False, True))
    eventful.assert_all_was_mended(unbroken, is_scaled="bf16" not in config)
    eventful.assert_resumed(resumed, unbroken)


MODES = {
    **{f"bf16 {stage}": config_of(stage, BF16) for stage in range(4)},
    **{f"autocast fp16 {stage}": config_of(stage, autocast("float16")) for stage in range(4)},
    **{f"fp16 offload {stage}": config_of(stage, FP16, **OFFLOAD) for stage in (1, 2, 3)},
}


@pytest.mark.parametrize("name", MODES)
def test_in_each_mode(pair, name):
    _check(pair, _engine, MODES[name])


@pytest.mark.compiles
@pytest.mark.timeout(900)
@pytest.mark.parametrize("mode", [FP16, BF16], ids=["fp16", "bf16"])
@pytest.mark.parametrize(
    ("kind", "stage"),
    [*(("FusedAdam", each) for each in range(4)), *(("DeepSpeedCPUAdam", n) for n in (1, 2, 3))],
)
def test_with_deepspeeds_own_optimizers(pair, kind, stage, mode):
    offload = OFFLOAD if kind == "DeepSpeedCPUAdam" else {}
    _check(pair, _engine, config_of(stage, mode, **offload), kind)


def _lightning_trainer(config, settings=None, **options):
    config = {key: value for key, value in config.items() if key != "gradient_accumulation_steps"}
    return make_trainer(
        devices=2,
        strategy=strategy_on_cpu(config),
        precision=SafeMixedPrecision(**settings or {}),
        use_distributed_sampler=False,
        **options,
    )


@leaving_no_state()
def _lightning(config, resume):
    class TwoEpochs(Task):
        def train_dataloader(self):
            return loader(_data()[SAVED:] if self.current_epoch else _data()[:SAVED])

    trainer = _lightning_trainer(
        config,
        max_epochs=2,
        reload_dataloaders_every_n_epochs=1,
        enable_checkpointing=True,
        callbacks=L.pytorch.callbacks.ModelCheckpoint("saved", "{epoch}", save_top_k=-1),
    )
    model = eventful.new_model()
    trainer.fit(
        TwoEpochs(model, _optimizer(model)), ckpt_path="saved/epoch=0.ckpt" if resume else None
    )
    return ending_of(trainer.strategy.model, trainer.precision_plugin.guard)


def _accelerator(config):
    from accelerate import Accelerator

    return Accelerator(deepspeed_plugin=use_deepspeed(config))


@leaving_no_state()
def _accelerate(config, resume):
    accelerator, model = _accelerator(config), eventful.new_model()
    guard = protect(accelerator)
    engine, _ = accelerator.prepare(model, _optimizer(model))
    for index, batch in list(enumerate(_data()))[SAVED if resume else 0 :]:
        if index == SAVED:
            (accelerator.load_state if resume else accelerator.save_state)("saved")
        accelerator.backward(engine(batch))
    return ending_of(engine, guard)


def _hf_trainer(config, model, data, cls=InOrder, **options):
    use_deepspeed(config)
    sizes = {"per_device_train_batch_size": 1, "per_device_eval_batch_size": 1}
    arguments = training_arguments(fp16=True, deepspeed=config, **sizes, **options)
    return cls(model, arguments, train_dataset=data)


@leaving_no_state()
def _transformers(config, resume):
    class Poisoned(InOrder):
        def create_optimizer(self, *_):
            self.optimizer = self.optimizer or _optimizer(self.model)
            return self.optimizer

    saving = {"save_strategy": "steps", "save_steps": SAVED, "lr_scheduler_type": "constant"}
    trainer = _hf_trainer(config, eventful.new_model(), _data(), Poisoned, **saving)
    guard = protect(trainer)
    trainer.train(f"out/checkpoint-{SAVED}" if resume else None)
    return ending_of(trainer.model_wrapped, guard)


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("framework", [_lightning, _accelerate, _transformers])
def test_through_each_framework(pair, framework, stage):
    _check(pair, framework, config_of(stage, FP16))


# With no training before it. The third batch of rank 1 overflows in `hot`.


def _to_evaluate():
    data = [batch | {"x": batch["x"].half()} for batch in jobs.data_of(dist.get_rank())[:4]]
    data[2]["gain"] = (1, 1e4)[dist.get_rank()]
    return data


class Evaluated(Task):
    """Its steps return nothing, as most do."""

    def __init__(self):
        super().__init__(model := jobs.new_model(), jobs.momentum(model))
        self.losses = []

    def validation_step(self, batch):
        self.losses.append(self.model(batch).item())

    test_step = predict_step = validation_step


def _assert_healed(results, prefix=""):
    for rank, (losses, _) in enumerate(results):
        data = jobs.data_of(rank)[:4]
        data[2]["gain"] = (1, 1e4)[rank]
        model = jobs.new_model()
        assert losses == pytest.approx([model(batch).item() for batch in data], rel=0.02)
    assert prefix + "hot" in results[1][1]


@leaving_no_state()
def _evaluate_with_lightning(config, call, settings=None):
    trainer, task = _lightning_trainer(config, settings), Evaluated()
    getattr(trainer, call)(task, loader(_to_evaluate()))
    guard = trainer.precision_plugin.guard
    return task.losses, [each.module for each in guard.incidents]


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("call", ["validate", "test", "predict"])
def test_lightning_evaluates_with_no_fit(pair, call, stage):
    _assert_healed(pair(_evaluate_with_lightning, config_of(stage, FP16), call), "model.")


def test_lightning_obeys_exclude_with_no_fit(pair):
    settings = {"exclude": "model"}
    results = pair(_evaluate_with_lightning, config_of(3, FP16), "test", settings)
    assert [incidents for _, incidents in results] == [[], []]
    assert torch.tensor([losses for losses, _ in results]).isfinite().all()


@leaving_no_state()
def _test_after_a_fit(config, path):
    trainer, task = _lightning_trainer(config), Evaluated()
    trainer.fit(task, loader(_to_evaluate()), loader([]))
    trainer.save_checkpoint("saved")
    fitted = trainer.precision_plugin.guard.promoted
    if path is not None:
        trainer, task = _lightning_trainer(config), Evaluated()
    trainer.test(task, loader(_to_evaluate()[:1]), ckpt_path=path)
    return fitted, trainer.precision_plugin.guard.promoted


# Under ZeRO 3, DeepSpeed itself cannot load a checkpoint into an engine that has no optimizer.
@pytest.mark.parametrize(("stage", "path"), [(2, None), (2, "saved"), (3, None)])
def test_lightning_tests_with_the_promotions_of_its_fit_or_checkpoint(pair, stage, path):
    for fitted, tested in pair(_test_after_a_fit, config_of(stage, FP16), path):
        assert "model.hot" in fitted
        assert tested == fitted


@torch.no_grad()
def _losses_of(engine, guard):
    engine.eval()
    losses = [engine(batch).item() for batch in _to_evaluate()]
    return losses, guard.promoted


def _evaluate_an_engine(config):
    engine = import_deepspeed().initialize(model=jobs.new_model(), config=config)[0]
    return _losses_of(engine, protect(engine))


@leaving_no_state()
def _evaluate_with_accelerate(config):
    accelerator = _accelerator(config)
    guard = protect(accelerator)
    return _losses_of(accelerator.prepare(jobs.new_model()), guard)


@leaving_no_state()
def _evaluate_with_transformers(config):
    class Evaluating(InOrder):
        def get_eval_dataloader(self, *_):
            return self.get_train_dataloader()

        @torch.no_grad()
        def prediction_step(self, model, inputs, *_, **__):
            losses.append(self.compute_loss(model, inputs).item())
            return None, None, None

    trainer, losses = _hf_trainer(config, jobs.new_model(), _to_evaluate(), Evaluating), []
    guard = protect(trainer)
    trainer.evaluate(_to_evaluate())
    return losses, guard.promoted


@pytest.mark.parametrize(
    ("job", "stage"),
    [
        (_evaluate_an_engine, 0),
        *((each, 3) for each in (_evaluate_an_engine, _evaluate_with_accelerate)),
        (_evaluate_with_transformers, 3),
    ],
)
def test_an_engine_with_no_optimizer_is_healed(pair, job, stage):
    _assert_healed(pair(job, config_of(stage, FP16)))


@leaving_no_state()
def _evaluate_another_model_first(config):
    accelerator, model = _accelerator(config), eventful.new_model()
    guard = protect(accelerator, exclude="cancels")
    assert "hot" in _losses_of(accelerator.prepare(jobs.new_model()), guard)[1]
    accelerator.free_memory()  # as the Trainer's `train` does
    engine, _ = accelerator.prepare(model, _optimizer(model))
    for batch in _data()[:4]:
        accelerator.backward(engine(batch))
    return ending_of(engine, guard)


def test_the_guard_goes_to_the_engine_that_trains(pair):
    ending = agreed(pair(_evaluate_another_model_first, config_of(3, FP16)))
    assert (ending.actions, ending.promoted) == (["rescale", "promote"], ["saturates"])


class RefusesHalfGradients(jobs.Gate):
    def forward(self, x, batch):
        def check(grad):
            if grad.dtype == torch.half:
                raise RuntimeError("this kernel's backward has no Half")

        x = x * 1
        if batch.get("refuses"):
            x.register_hook(check)
        return x * 1


def _raise_in_the_backward(config):
    model = jobs.new_model()
    model.gate = RefusesHalfGradients()
    engine = make_engine(config, model)
    guard, data = protect(engine), jobs.data_of(dist.get_rank())
    data[3]["refuses"] = True
    feed(engine, data)
    return ending_of(engine, guard)


@pytest.mark.parametrize(
    "config",
    [
        *(config_of(stage, FP16, 3) for stage in (0, 1, 2)),
        *(config_of(stage, FP16, 3, reduce_bucket_size=20) for stage in (2, 3)),
        config_of(2, FP16 | {"wall_clock_breakdown": True}, 3, **OFFLOAD),
    ],
)
def test_a_backward_that_raises_half_way_on_all_ranks_is_redone(pair, config):
    ending = agreed(pair(_raise_in_the_backward, config))
    assert set(ending.actions) == {"promote"}
    assert_like_fp32(ending, None)
