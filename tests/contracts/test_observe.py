"""With `observe=True` a run is stock's, NaN and all, and the incidents say what would be done."""

import json
import logging
import math

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from precision_plugin import Guard, SafeMixedPrecision, protect
from precision_plugin.integrations.lightning.plugin import protect_as_built
from tests.helpers import entry_points, stock_runs
from tests.helpers.entry_points import Task, loader, make_trainer
from tests.helpers.kit import (
    DEVICE,
    LOUD,
    Apply,
    Compiler,
    Net,
    Predictor,
    actions,
    adam,
    attachments,
    batches,
    blowing_up,
    build,
    sgd,
    silent,
    train_stock,
)
from tests.helpers.programs import differences

every_entry_point = pytest.mark.parametrize("train", entry_points.ALL)


def beside_stock(train, make_model, data, dtype="fp16", make_optimizer=adam, **settings):
    """Return the observed run's guard, having compared that run with stock's."""
    endings = []
    for run, given in [(stock_runs.OF[train], {}), (train, {"observe": True, **settings})]:
        model = make_model()
        guard = run(model, optimizer := make_optimizer(model), data, dtype=dtype, **given)
        states = [optimizer.state.get(weight, {}) for weight in model.parameters()]
        endings.append({"model": model.state_dict(), "optimizer": states, "rng": torch.rand(1)})
    assert differences(*endings) == []
    assert guard.promoted == []
    assert all(each.observed and "(observed)" in each.message for each in guard.incidents)
    return guard


def named(guard):
    found = [each.module for each in guard.incidents if each.action == "promote"]
    return [name.removeprefix("model.") for name in found]


class Counting(Net):
    calls = 0

    def forward(self, batch):
        Counting.calls += 1
        return super().forward(batch)


class TwoFaults(Net):
    """`hot` always overflows, and `late` does if the batch says so."""

    def __init__(self):
        super().__init__(LOUD)
        self.late = nn.Linear(4, 4)

    def forward(self, batch):
        late = self.late(batch["x"] * batch.get("gain", 1)).float().mean()
        return super().forward(batch) + 1e-12 * late


@every_entry_point
def test_a_fault_that_stays_is_named_once_and_seldom_replayed(train):
    def calls_in(steps):
        model, Counting.calls = build(Counting, LOUD), 0
        train(model, adam(model), batches(steps), dtype="fp16", observe=True)
        return Counting.calls - steps

    guard = beside_stock(train, lambda: build(Net, LOUD, 0.1, True), batches(12))
    assert named(guard) == ["hot"]
    assert calls_in(64) - calls_in(1) <= 6  # one replay each time that the count doubles


@pytest.mark.parametrize("train", [entry_points.closure, entry_points.one_line])
def test_a_scale_that_falls_to_zero_does_so_as_in_stock(train):
    data = [each | {"x": each["x"] * 1e6} for each in batches(170)] + batches(2)
    guard = beside_stock(train, build, data)
    assert not next(iter(guard._run.state.trained.values())).isfinite().any()


@every_entry_point
def test_a_bad_batch_wrecks_a_bf16_run_and_is_named(train):
    guard = beside_stock(train, build, batches(12, bad=[3]), "bf16")
    skip, wreck = guard.incidents
    assert (skip.step, skip.action, wreck.action) == (3, "skip", "warning")
    assert "would have skipped" in skip.message
    assert "no longer finite" in wreck.message


def test_a_wreck_in_the_last_step_is_not_taken_for_a_cause():
    guard = beside_stock(entry_points.one_line, build, batches(4, bad=[3]), "bf16")
    guard.close()
    assert actions(guard) == ["skip", "warning"]


@every_entry_point
def test_repeats_of_one_cause_are_folded(train):
    guard = beside_stock(train, build, batches(20, bad=[8, 11, 15]))
    assert actions(guard) == ["skip"]


@every_entry_point
def test_a_blow_up_would_have_been_rolled_back(train):
    guard = beside_stock(
        train, build, batches(40), "bf16", lambda model: blowing_up(sgd(model), after=30)
    )
    assert guard.incidents[0].action == "rollback"
    assert "would have rolled back" in guard.incidents[0].message
    assert named(guard) == []


@every_entry_point
def test_a_fault_that_stays_finite_is_named_and_left(train):
    assert named(beside_stock(train, silent, batches(12))) == ["middle"]


@every_entry_point
def test_half_weights_stay_half(train):
    def without_casts():
        model = build()
        model.head = nn.Sequential(Apply(torch.Tensor.bfloat16), model.head.bfloat16())
        return model

    guard = beside_stock(train, without_casts, batches(4), "bf16")
    assert actions(guard) == ["upcast"]


@every_entry_point
def test_the_summarys_rules_mend_the_run(train, caplog):
    data = batches(20)
    for batch in data[9:]:
        batch["gain"] = 1e6
    beside_stock(train, lambda: build(TwoFaults), data).close()
    summary = next(each for each in reversed(caplog.messages) if each.startswith("Observed 20"))
    rules = json.loads(summary.partition("exclude=")[2].partition("\n")[0])
    model = build(TwoFaults)
    guard = train(model, adam(model), data, dtype="fp16", exclude=rules, heal=False, init_scale=256)
    assert actions(guard) == []


def test_a_plan_is_written_where_no_rule_will_do(tmp_path, caplog):
    def train(**settings):
        model = build(Predictor)
        guard = Guard(model, adam(model), dtype="fp16", init_scale=1, **settings)
        for batch in batches(4):
            guard.step(lambda x: (model(x) * 1e6).float().square().mean() * 1e-12, batch["x"])
        guard.close()
        return guard

    assert named(train(observe=True, log_dir=tmp_path)) == [""]
    assert f'plan="{tmp_path / "precision_plan.json"}"' in caplog.text
    assert actions(train(plan=tmp_path, heal=False)) == []


def test_exclude_is_not_applied_and_no_file_is_kept(tmp_path, caplog):
    folders = {"checkpoint_dir": tmp_path / "checkpoints", "log_dir": tmp_path / "log"}
    guard = beside_stock(
        entry_points.closure,
        lambda: build(Net, LOUD),
        batches(6, bad=[0]),
        exclude=["hot"],
        checkpoint_every=2,
        **folders,
    )
    guard.close()
    assert [each.name for each in tmp_path.rglob("*.*")] == ["incidents.jsonl"]
    assert not folders["checkpoint_dir"].exists()
    assert "nothing is done for exclude or checkpoint_dir" in caplog.text
    rows = list(map(json.loads, (tmp_path / "log/incidents.jsonl").read_text().splitlines()))
    assert all(row["observed"] for row in rows if row["type"] in ("start", "incident"))


def test_a_protected_runs_checkpoint_is_resumed_without_its_promotions(tmp_path):
    def start(**settings):
        model = build(Net, LOUD)
        given = {"dtype": "fp16", "checkpoint_dir": tmp_path, "checkpoint_every": 2}
        return model, Guard(model, adam(model), **given, **settings)

    model, guard = start()
    for batch in batches(2):
        guard.step(model, batch)
    guard.close()
    model, guard = start(observe=True)
    assert guard.resume() == 2
    assert math.isnan(guard.step(model, batches(1)[0]).loss)
    assert (guard.promoted, named(guard)) == ([], ["hot"])


def test_a_script_that_ends_at_its_first_nan_has_been_told(caplog):
    model = build(Net, LOUD)
    protect(model, adam(model), observe=True)
    with torch.autocast(DEVICE, torch.float16):
        assert model(batches(1)[0]).isnan()
    assert 'exclude=["hot"]' in caplog.text


@pytest.mark.parametrize(("gain", "action"), [(1e6, "promote"), (math.nan, "skip")])
def test_a_loop_that_passes_every_bad_batch_by_is_told_why(gain, action):
    model, heard = build(), []
    guard = protect(model, adam(model), observe=True)
    guard.on_incident(heard.append)
    for batch in batches(3):
        with torch.autocast(DEVICE, torch.float16):
            loss = model(batch | {"x": batch["x"] * gain})
        assert loss.isnan()
    assert heard == guard.incidents
    assert set(actions(guard)) == {action}


def test_a_replay_that_edits_what_the_first_graph_saved_leaves_its_backward_working():
    class Gain(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("gain", torch.ones(16))

        def forward(self, x):
            return x * self.gain.mul_(1.01)

    make = lambda: build(Net, LOUD, middle=Gain())  # noqa: E731
    assert named(beside_stock(entry_points.one_line, make, batches(4))) == ["hot"]


@pytest.mark.parametrize("make", [lambda: build(Net, LOUD), silent])
def test_a_compiled_model_stays_compiled(make):
    models, compilers = [make(), make()], []
    for model, observe in zip(models, [False, True], strict=True):
        compilers.append(compiler := Compiler())
        if observe:
            guard = entry_points.one_line(
                compiler(model), sgd(model), batches(6), dtype="fp16", observe=True
            )
        else:
            train_stock(compiler(model), sgd(model), batches(6), torch.float16, 2.0**16)
    assert differences(*(each.state_dict() for each in models)) == []
    assert compilers[0].runs == compilers[1].runs == [6]
    assert named(guard)


def test_an_accelerator_that_ignores_fp16_on_a_cpu_goes_on_doing_so():
    accelerator = entry_points.make_accelerator(mixed_precision="fp16")
    scaler, guard = accelerator.scaler, protect(accelerator, observe=True)
    assert (accelerator.mixed_precision, accelerator.scaler) == ("fp16", scaler)
    assert guard.dtype == (torch.float32 if DEVICE == "cpu" else torch.float16)


def test_fabrics_step_says_whether_stock_applied_it():
    fabric = L.Fabric(accelerator=DEVICE, devices=1, precision=entry_points.fp16(observe=True))
    model, optimizer = fabric.setup(model := build(), sgd(model))
    applied = []
    for batch in batches(3, bad=[1]):
        fabric.backward(model(batch))
        applied.append(optimizer.step().applied)
        optimizer.zero_grad()
    assert applied == [True, False, True]


def test_a_guard_resumes_its_scale_and_shows_unscaled_gradients():
    model, reference = build(), build()
    optimizer, data = sgd(model), batches(8)
    train_stock(reference, sgd(reference), data, torch.float16, 2.0**18, clip=0.1)
    state = None
    for part in (data[:4], data[4:]):
        guard = Guard(model, optimizer, dtype="fp16", init_scale=2.0**18, observe=True)
        guard.load_state_dict(state or guard.state_dict())
        for batch in part:
            with guard.autocast():
                loss = model(batch)
            guard.backward(loss)
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            guard.step()
        state = guard.state_dict()
        guard.close()
    assert differences(model.state_dict(), reference.state_dict()) == []


def test_a_rollback_that_is_asked_for_is_only_recorded():
    model = build()
    guard = entry_points.closure(model, adam(model), batches(5), dtype="bf16", observe=True)
    before = model.head.weight.clone()
    assert guard.rollback() < 5
    assert torch.equal(model.head.weight, before)
    assert actions(guard) == ["rollback"]


def test_lightnings_checkpoints_are_stocks(tmp_path):
    def saved(name, plugin):
        model = build()
        saver = ModelCheckpoint(tmp_path / name, every_n_train_steps=2)
        options = {"callbacks": [saver], "enable_checkpointing": True}
        trainer = make_trainer(plugins=[plugin], **options)
        trainer.fit(Task(model, adam(model)), loader(batches(6, bad=[1])))
        (path,) = (tmp_path / name).iterdir()
        found = torch.load(path)
        return path.name, sorted(found), found["MixedPrecision"]

    stock = L.pytorch.plugins.MixedPrecision("16-mixed", DEVICE, torch.amp.GradScaler(DEVICE))
    assert saved("ours", SafeMixedPrecision("fp16", observe=True)) == saved("stock", stock)


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-true", "32-true", "64-true"])
def test_an_unmodified_lightning_script_keeps_its_plugin(precision, tmp_path, monkeypatch):
    (tmp_path / "config.yaml").write_text("safe_precision: {observe: yes}")
    monkeypatch.setenv("PRECISION_PLUGIN_CONFIG", str(tmp_path / "config.yaml"))
    models, data = [build(), build()], batches(5, bad=[3])
    for model, is_observed in zip(models, [False, True], strict=True):
        trainer = make_trainer(precision=precision)
        if is_observed:
            protect_as_built(trainer, precision)
        trainer.fit(Task(model, adam(model)), loader(data))
    assert differences(*(each.state_dict() for each in models)) == []
    assert "skip" in actions(trainer.precision_plugin.guard)


@pytest.mark.parametrize("make", [lambda: build(Predictor, LOUD), lambda: silent(cls=Predictor)])
def test_a_served_model_returns_what_it_would_have(make, tmp_path):
    model, reference = make().half().eval(), make().half().eval()
    guard = protect(model, observe=True)
    with torch.no_grad():
        for batch in batches(5):
            x = batch["x"].half()
            assert differences({"output": model(x)}, {"output": reference(x)}) == []
        assert (guard.promoted, set(actions(guard))) == ([], {"promote"})
        assert len(set(named(guard))) == len(guard.incidents)
        plan = guard.save_plan(tmp_path)
        guard.close()
        assert attachments(model) == []
        assert protect(model, plan=plan).promoted == named(guard)
        assert model(x).isfinite().all()


def test_a_healthy_run_says_that_it_found_nothing(caplog):
    caplog.set_level(logging.WARNING, "precision_plugin")
    beside_stock(entry_points.one_line, build, batches(6)).close()
    first, last = caplog.messages
    assert "not protected" in first
    assert "No fault was found" in last
