import json
from pathlib import Path

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model

from precision_plugin import Guard, SettingsError, protect
from tests.helpers import entry_points
from tests.helpers.hub import tiny_llama
from tests.helpers.kit import DEVICE, LOUD, ROOT, Predictor, batches, build, one_step, sgd

IDS = torch.arange(2, 10, device=DEVICE)[None]
UNCHECKED = {"heal": False, "audit": False}


@pytest.fixture
def plan():
    return one_step(build(gain=LOUD))[0].save_plan("run")


@torch.no_grad()
def serves_like_fp32(model, plan):
    expected = model.eval().float()(IDS).logits
    guard = protect(model.half(), plan=plan, **UNCHECKED)
    torch.testing.assert_close(model(IDS).logits.float(), expected, atol=0.01, rtol=0.01)
    return guard.incidents == []


@pytest.mark.parametrize("train", entry_points.ALL)
def test_every_entry_point_starts_from_a_plan(train, plan):
    model = build(gain=LOUD)
    guard = train(model, sgd(model), batches(2), dtype="fp16", init_scale=16, plan="run")
    assert plan == Path("run/precision_plan.json")
    assert (entry_points.promoted(guard), guard.incidents) == (["hot"], [])


def test_the_trainer_saves_it_beside_the_weights():
    rows = [dict.fromkeys(["input_ids", "labels"], IDS[0].cpu())] * 2
    arguments = entry_points.training_arguments(learning_rate=1e-6)
    trainer = transformers.Trainer(tiny_llama(True), arguments, train_dataset=rows)
    protect(trainer, dtype="fp16", init_scale=16)
    trainer.train()
    trainer.save_model("saved")
    loaded = transformers.AutoModelForCausalLM.from_pretrained("saved").to(DEVICE)
    assert serves_like_fp32(loaded, "saved")


def test_a_lightning_checkpoint_is_a_plan_for_the_model_in_it():
    model, trainer = build(gain=LOUD), entry_points.make_trainer(precision=entry_points.fp16())
    trainer.fit(entry_points.Task(model, sgd(model)), entry_points.loader(batches(2)))
    trainer.save_checkpoint("last.ckpt")
    model = build(Predictor, gain=LOUD)
    assert protect(model, dtype="fp16", plan="last.ckpt", **UNCHECKED).promoted == ["hot"]
    assert model(batches(1)[0]["x"]).isfinite().all()


@pytest.mark.parametrize("served_as", ["base", "adapted", "merged"])
@pytest.mark.parametrize("with_adapter", [False, True])
def test_it_follows_names_through_peft(with_adapter, served_as):
    def adapted():
        return get_peft_model(tiny_llama(True), LoraConfig(r=2, target_modules=["down_proj"]))

    trained = (adapted() if with_adapter else tiny_llama(True)).to(DEVICE).half()
    guard = protect(trained.requires_grad_(False))
    trained(IDS)
    model = tiny_llama(True) if served_as == "base" else adapted()
    model = model.merge_and_unload() if served_as == "merged" else model
    assert serves_like_fp32(model.to(DEVICE), guard.save_plan("plan.json"))


@pytest.mark.not_simulated("DDP")
def test_it_follows_names_through_ddp_and_compile(plan, process_group):
    model = torch.nn.parallel.DistributedDataParallel(build(gain=LOUD))
    guard = Guard(torch.compile(model), sgd(model), dtype="fp16", plan=plan)
    assert guard.promoted == ["hot"]
    assert guard.save_plan("again.json").read_text() == plan.read_text()


def test_exclusions_travel_too():
    path = one_step(build(), exclude=["head"])[0].save_plan("plan.json")
    assert one_step(build(), plan=path)[0].promoted == ["head"]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda model: delattr(model, "hot"), "promotes 'hot'"),
        (lambda model: setattr(model, "head", torch.nn.Linear(16, 3)), r"head.weight .*\[3, 16\]"),
        (lambda model: setattr(model, "more", torch.nn.Linear(1, 1)), "has the weight 'more"),
    ],
)
def test_a_plan_for_another_model_is_refused_with_the_difference(plan, change, named):
    change(model := build())
    with pytest.raises(SettingsError, match=f"for another model: .*{named}"):
        protect(model.half(), plan=plan)


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        (lambda stored: json.dumps(stored)[:40], "neither JSON"),
        (lambda stored: "[]", "no 'format'"),
        (lambda stored: json.dumps(stored | {"format": 99}), "format 99"),
        (lambda stored: json.dumps(stored | {"regions": {"hot": "all"}}), "scope 'all'"),
        (lambda stored: json.dumps(stored | {"weights": []}), "'weights' must be a dict"),
    ],
)
def test_a_damaged_plan_is_refused_with_the_cause(plan, damage, named):
    plan.write_text(damage(json.loads(plan.read_text())))
    with pytest.raises(SettingsError, match=named):
        protect(build().half(), plan=plan)


def test_a_missing_plan_is_refused():
    with pytest.raises(SettingsError, match="There is no plan at"):
        protect(build().half(), plan=".")


def test_the_stored_plan_of_format_1():
    guard, result = one_step(build(gain=LOUD), plan=ROOT / "tests/stored/plan-1", heal=False)
    assert (result.applied, guard.promoted) == (True, ["hot"])
