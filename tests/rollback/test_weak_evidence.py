"""Strong evidence rolls back through every entry point. Weak evidence warns, and holds a file."""

import itertools
import math
from pathlib import Path

import pytest
import torch
from accelerate.utils import ProjectConfiguration
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from precision_plugin import Guard, RecoveryError, SafeMixedPrecision, protect
from precision_plugin.cli import main
from tests.helpers import entry_points
from tests.helpers.entry_points import Task, loader, make_accelerator, make_hf_trainer, make_trainer
from tests.helpers.kit import actions, batches, build, by_closure, by_own_loop, only, sgd
from tests.helpers.regression import Regression, data, score
from tests.helpers.rows import rows

QUICK = {"dtype": "bf16", "audit": False, "snapshot_every": 20}
each_way = pytest.mark.parametrize("step", [by_closure, by_own_loop])


def harmed(model, harm, at=55, afterwards=False):
    """Return an Adam that calls `harm(optimizer, updates since at)` before each update.

    Lightning runs the forward inside the update, where a change of the weights is the user's.
    So there it is called `afterwards`.
    """
    optimizer, updates = torch.optim.Adam(model.parameters(), 0.02), itertools.count(-at)
    register = optimizer.register_step_post_hook if afterwards else optimizer.register_step_pre_hook
    register(lambda *_: harm(optimizer, next(updates)))
    return optimizer


def sharp_burst(optimizer, since):
    optimizer.param_groups[0]["lr"] = 5.0 if 0 <= since < 3 else 0.02


def mild_damage(optimizer, since):
    """It adds 0.15 to the loss, and a tiny learning rate keeps it there."""
    if since == 0:
        optimizer.param_groups[0]["params"][-1].data += 0.4
        optimizer.param_groups[0]["lr"] = 1e-5


def warnings(caplog):
    return [message for message in caplog.messages if "Nothing was rolled back" in message]


@pytest.mark.parametrize("train", entry_points.ALL)
def test_a_sharp_burst_is_rolled_back_through_every_entry_point(train):
    model = build(Regression)
    guard = train(model, harmed(model, sharp_burst), data(90), **QUICK)
    assert "guard.accept()" in only(guard, "rollback").message
    assert score(model) < 0.15


@each_way
@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_a_burst_is_rolled_back_and_leaves_no_promotion(step, dtype):
    model = build(Regression)
    guard = Guard(model, harmed(model, sharp_burst), **QUICK | {"dtype": dtype})
    for batch in data(90):
        step(guard, model.loss, batch)
    assert ("rollback" in actions(guard), guard.promoted) == (True, [])
    assert score(model) < 0.15


@each_way
def test_a_burst_that_hardly_grows_the_weights_is_rolled_back_once_it_has_lasted(step):
    def burst(optimizer, since):
        if since in (0, 2):
            optimizer.param_groups[0]["params"][-1].data += 0.5
        if since >= 0:
            optimizer.param_groups[0]["lr"] = 0.07 if since < 2 else 1e-5

    model = build(Regression)
    guard = Guard(model, harmed(model, burst), **QUICK)
    for batch in data(90):
        step(guard, model.loss, batch)
    assert "before step 40" in only(guard, "rollback").message


@each_way
@pytest.mark.parametrize("has_blown_up", [False, True])
def test_soon_after_a_blow_up_less_evidence_is_enough(step, has_blown_up):
    def harm(optimizer, since):
        if has_blown_up and since == 0:
            optimizer.param_groups[0]["params"][-1].data += 100
        if since in (38, 40):
            optimizer.param_groups[0]["params"][-1].data += 0.55
            optimizer.param_groups[0]["lr"] = 1e-5

    model = build(Regression)
    guard = Guard(model, harmed(model, harm), **QUICK)
    for batch in data(110):
        step(guard, model.loss, batch)
    assert actions(guard) == ["rollback"] * 2 * has_blown_up


@each_way
def test_a_rate_that_keeps_rising_never_leaves_a_model_worse_than_an_untrained_one(step):
    model = build(Regression)
    untrained, optimizer = score(model), torch.optim.Adam(model.parameters())
    guard = Guard(model, optimizer, max_rollbacks=2, **QUICK)

    def train():
        for index, batch in enumerate(data(400)):
            optimizer.param_groups[0]["lr"] = 0.02 * 1.1 ** max(0, index - 50)
            step(guard, model.loss, batch)

    with pytest.raises(RecoveryError, match="The likely cause is the learning rate"):
        train()
    assert score(model) < untrained


@each_way
def test_mild_damage_gets_one_warning_and_holds_the_checkpoint_before_it(step, caplog):
    model = build(Regression)
    saving = {"checkpoint_dir": "good", "checkpoint_every": 20, "keep_checkpoints": 1}
    guard = Guard(model, harmed(model, mild_damage), **QUICK, **saving)
    for batch in data(160):
        step(guard, model.loss, batch)
    guard.close()
    (warning,) = warnings(caplog)
    assert "starting at step 56" in warning
    assert "step-40 is from before that" in warning
    assert only(guard, "warning").message == warning
    assert sorted(path.name[7:] for path in Path("good").iterdir()) == ["step-160", "step-40"]


@each_way
def test_eager_rolls_mild_damage_back(step):
    model = build(Regression)
    guard = Guard(model, harmed(model, mild_damage), divergence="eager", **QUICK)
    for batch in data(80):
        step(guard, model.loss, batch)
    assert "before step 40" in only(guard, "rollback").message
    assert score(model) < 0.15


@each_way
def test_eager_skips_junk_batches_and_that_never_ends_the_run(step):
    model = build(Regression)
    guard = Guard(model, harmed(model, lambda *_: None), divergence="eager", max_skips=2, **QUICK)
    for index, batch in enumerate(data(80)):
        step(guard, model.loss, batch | {"y": batch["y"] + 5 * (55 <= index < 65)})
    assert actions(guard) == ["skip"] * 10


@each_way
def test_warn_rolls_back_only_what_is_not_finite(step, caplog):
    model = build(Regression)
    guard = Guard(model, harmed(model, sharp_burst), divergence="warn", **QUICK)
    for batch in data(70):
        step(guard, model.loss, batch)
    assert (actions(guard), len(warnings(caplog))) == (["warning"], 1)
    model.net[0].weight.data[0, 0] = math.nan
    step(guard, model.loss, data(1)[0])
    assert actions(guard) == ["warning", "rollback"]
    assert "accept" not in guard.incidents[1].message


def test_a_warning_reaches_the_log_file_the_report_and_the_figures():
    model = build(Regression)
    logging = {"logging_strategy": "steps", "logging_steps": 10}
    trainer = make_hf_trainer(model, harmed(model, mild_damage), data(90), **logging)
    guard = protect(trainer, log_dir="run", **QUICK)
    trainer.train()
    warning = only(guard, "warning")
    (row,) = rows(Path("run"), "incident")
    assert (row["step"], row["action"], row["message"]) == (80, "warning", warning.message)
    figures = [each["precision/warnings"] for each in trainer.state.log_history if "loss" in each]
    assert figures == [0] * 8 + [1]
    main(["report", "run", "-o", "page.html"])
    page = Path("page.html").read_text("utf-8")
    assert "<b>1</b> warning<" in page
    assert "The run may be diverging" in page


@each_way
@pytest.mark.parametrize("has_swung", [False, True])
def test_a_rise_like_those_that_the_run_has_lived_through_gets_no_warning(step, has_swung):
    def harm(optimizer, since):
        if has_swung and since in (-45, -35):
            optimizer.param_groups[0]["params"][-1].data += 0.4 if since == -45 else -0.4
            optimizer.param_groups[0]["lr"] = 1e-5
        mild_damage(optimizer, since)

    model = build(Regression)
    guard = Guard(model, harmed(model, harm, at=115), **QUICK)
    for batch in data(150):
        step(guard, model.loss, batch)
    assert actions(guard) == ([] if has_swung else ["warning"])


def test_lightning_keeps_its_checkpoint_from_before_a_warning(tmp_path):
    model = build(Regression)
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=25)
    plugin = SafeMixedPrecision(**QUICK)
    trainer = make_trainer(precision=plugin, callbacks=saver, enable_checkpointing=True)
    trainer.fit(Task(model, harmed(model, mild_damage, afterwards=True)), loader(data(175)))
    assert {path.stem for path in tmp_path.glob("*.ckpt")} == {"step=50", "step=175"}


def test_the_hugging_face_trainer_does_too():
    model = build(Regression)
    saving = {"save_strategy": "steps", "save_steps": 25, "save_total_limit": 1}
    trainer = make_hf_trainer(model, harmed(model, mild_damage), data(175), **saving)
    protect(trainer, **QUICK)
    trainer.train()
    kept = {path.name for path in Path("out").glob("checkpoint-*")}
    assert kept == {"checkpoint-50", "checkpoint-175"}


def test_accelerate_does_too():
    project = ProjectConfiguration(".", automatic_checkpoint_naming=True, total_limit=1)
    accelerator, model = make_accelerator(project_config=project), build(Regression)
    protect(accelerator, **QUICK)
    model, optimizer = accelerator.prepare(model, harmed(model, mild_damage))
    for index, batch in enumerate(data(175), start=1):
        accelerator.backward(model(batch))
        optimizer.step(), optimizer.zero_grad()
        if index % 25 == 0:
            accelerator.save_state()
    assert sorted(path.name[-1] for path in Path("checkpoints").iterdir()) == ["1", "6"]


def test_a_back_off_is_undone_and_becomes_permanent_if_the_run_then_diverges():
    model, x = build(nn.Linear, 4, 1), batches(1)[0]["x"]
    guard, factors = Guard(model, sgd(model), **QUICK), {}
    for index in range(1140):
        if index in (50, 70, 90, 620):
            model.weight.data[0, 0] = math.nan
        guard.step(lambda x: model(x).square().mean() + 1, x)
        factors[index] = guard.state_dict()["lr_factor"]
    assert [factors[index] for index in (60, 80, 100, 580, 600, 630, 1139)] == [
        *(1, 0.5, 0.25, 0.25),
        *(0.5, 0.25, 0.25),
    ]
    assert "That stays." in guard.incidents[-1].message
    guard.load_state_dict(guard.state_dict())
    assert guard.state_dict()["budgets"]["lr_ceiling"] == 0.25
