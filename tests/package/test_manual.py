"""The programs in the manual run as they stand, and heal a model that overflows."""

import ast
import json
import os
import re
import shlex
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread
from typing import get_args

import diffusers
import pytest
import torch
from datasets import Dataset
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.demos.boring_classes import BoringModel
from torch import nn
from torch.optim.lr_scheduler import StepLR

import precision_plugin
from precision_plugin import Guard, cli, config, probe, settings
from precision_plugin.reporting.incidents import Action
from tests.helpers.diffusion import images, tiny_unet, tiny_vae
from tests.helpers.entry_points import Task, loader, reset_accelerate
from tests.helpers.hub import sentence, tiny_llama, word_tokenizer
from tests.helpers.kit import (
    DEVICE,
    LOUD,
    ROOT,
    Net,
    Predictor,
    actions,
    adam,
    assert_same,
    batches,
    build,
    one_step,
    run_python,
)
from tests.helpers.pages import blocks, shell, text_of, without_figures
from tests.helpers.pair import environment


def run(page, *indices, **given):
    """Run Python blocks of a page with the `given` variables, and return those that they set."""
    reset_accelerate()
    for index in indices:
        exec(blocks(page, "python")[index], given)
    reset_accelerate()
    return given


def assert_healed(guard):
    assert "promote" in actions(guard)
    assert set(actions(guard)) <= {"promote", "rescale"}


@pytest.fixture
def name():
    tiny_llama(overflows=True).save_pretrained("llama")
    word_tokenizer().save_pretrained("llama")
    return "llama"


def test_the_first_program_says_what_is_quoted_and_its_log_makes_a_report(tmp_path):
    (tmp_path / "train.py").write_text(blocks("nan.md", "python")[0])
    (tmp_path / "config.yaml").write_text("safe_precision: {log_dir: run}")
    said = shell("PRECISION_PLUGIN_CONFIG=config.yaml python train.py").stderr
    assert without_figures(blocks("nan.md", "text")[0]) in without_figures(said)
    _, report = blocks("nan.md", "sh")[0].splitlines()
    cli.main(shlex.split(report)[1:])
    assert "overflowed fp16" in (tmp_path / "run/report.html").read_text("utf-8")


@pytest.mark.slow
def test_the_first_program_is_healed_without_its_line(tmp_path):
    lines = blocks("nan.md", "python")[0].splitlines()
    (tmp_path / "train.py").write_text("\n".join(line for line in lines if "protect" not in line))
    alone, _ = blocks("loops.md", "sh")[0].splitlines()
    assert 'exclude=["0"]' in shell(alone).stderr


@pytest.mark.slow
def test_the_first_program_can_be_observed(tmp_path):
    program = blocks("nan.md", "python")[0].replace("optimizer)  #", "optimizer, observe=True)  #")
    (tmp_path / "train.py").write_text(program)
    said = shell("python train.py").stderr
    assert without_figures(blocks("watch.md", "text")[0]) in without_figures(said)


def test_the_webhook(monkeypatch):
    posted = []

    class Hook(BaseHTTPRequestHandler):
        def do_POST(self):
            posted.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(204)
            self.end_headers()

    guard, _ = one_step(build())
    run("watch.md", 0, guard=guard)
    with HTTPServer(("127.0.0.1", 0), Hook) as server:
        monkeypatch.setenv("WEBHOOK_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        Thread(target=server.handle_request, daemon=True).start()
        guard.rollback()
    guard.rollback()  # a server that has gone does not end the run
    assert posted == [{"text": guard.incidents[0].message}]


def test_the_messages_in_the_first_table_are_real():
    sources = (path.read_text("utf-8") for path in (ROOT / "precision_plugin").rglob("*.py"))
    said = [
        node.value
        for source in sources
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    ]
    quoted = re.findall(r"(?m)^\| `([^`]+)` \|", text_of("nan.md"))
    assert quoted
    assert [part for part in quoted if not any(part in text for text in said)] == []


def test_the_tables_have_every_setting_method_and_action():
    rows = re.findall(r"(?m)^\| `(\w+)` \| `?(.+?)`? \|", text_of("settings.md"))
    assert {name for name, _ in rows} == settings.NAMES
    defaults = {name: ast.literal_eval(default) for name, default in rows}
    assert settings.Settings.parse(defaults) == settings.Settings()
    members = set(re.findall(r"`guard\.(\w+)", text_of("settings.md") + text_of("loops.md")))
    assert members | {"backward"} == {name for name in vars(Guard) if not name.startswith("_")}
    listed = re.findall(r"(?m)^\| `(\w+)` \|", text_of("healing.md"))
    assert set(listed) == {"action", *get_args(Action)}


def test_the_block_of_settings(tmp_path):
    (tmp_path / "config.yaml").write_text(blocks("settings.md", "yaml")[0])
    read = settings.Settings.parse(config.read_block("config.yaml").values)
    assert (read.dtype, read.exclude) == (torch.bfloat16, ("*.wo", "LayerNorm"))


def test_the_commands_of_the_probe(tmp_path, capsys):
    for line in blocks("dtypes.md", "sh")[0].splitlines():
        command, _, file = line.partition(" > ")
        cli.main(shlex.split(command)[1:])
        printed = capsys.readouterr().out
        assert re.search("bf16|fp16|fp32", printed)
        if file:
            (tmp_path / file).write_text(printed)
    assert probe(devices=json.loads(blocks("formats.md", "json")[0])).dtype == torch.float32


def test_handing_over_the_step():
    model = build(Predictor)
    parts = {"model": model, "optimizer": adam(model), "criterion": nn.MSELoss()}
    made = run("loops.md", 0, 1, loader=batches(3, bad=[1]), **parts)
    assert actions(made["guard"]) == ["skip"]
    assert made["result"].applied


def test_lightning_and_fabric(tmp_path):
    model, other = build(Net, LOUD), build(Predictor, LOUD)
    made = run("lightning.md", 0, task=Task(model, adam(model)), loader=loader(batches(3)))
    assert_healed(made["guard"])
    optimizer = adam(other)
    made |= {"model": other, "optimizer": optimizer, "criterion": nn.MSELoss()}
    made |= {"scheduler": StepLR(optimizer, 1), "loader": [each.values() for each in batches(3)]}
    assert_healed(run("lightning.md", 1, **made)["plugin"].guard)
    assert (tmp_path / "last.ckpt").exists()


def test_the_config_for_lightning_cli(tmp_path, monkeypatch):
    (tmp_path / "config.yaml").write_text(blocks("lightning.md", "yaml")[0])
    monkeypatch.setattr("sys.argv", ["train.py", "--config", "config.yaml"])
    defaults = {"max_steps": 1, "logger": False, "devices": 1}
    made = LightningCLI(BoringModel, trainer_defaults=defaults, run=False)
    assert made.trainer.precision == "16-mixed"


@pytest.mark.slow
def test_deepspeed_and_ddp():
    pytest.importorskip("deepspeed")
    before = "import_deepspeed(); model = build(); optimizer = adam(model)"
    engine_loop = """
for batch in batches(3, bad=[1]):
    engine.backward(engine({key: x.to(model.head.weight) for key, x in batch.items()}))
    engine.step()
print(actions(guard))
model = build().half()
"""
    ddp_loop = "print([guard.step(model, batch).applied for batch in batches(2, bad=[0])])"
    program = [
        "from tests.helpers.engines import import_deepspeed; from tests.helpers.kit import *",
        before,
        *blocks("deepspeed.md", "python"),
        engine_loop,
        *blocks("distributed.md", "python"),
        ddp_loop,
    ]
    alone = environment(rank=0) | {"WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}
    result = run_python("-c", "\n".join(program), env=os.environ | alone)
    assert result.stdout.endswith("['skip']\n[False, True]\n"), result.stderr


def test_a_replay_can_be_told_from_a_first_run():
    given = {"precision_plugin": precision_plugin, "samples_seen": 0}

    def loss_fn(batch):
        given["batch"] = batch["x"]
        exec(blocks("healing.md", "python")[0], given)
        return model(batch)

    guard, _ = one_step(model := build(Net, LOUD), loss_fn=loss_fn)
    assert (guard.promoted, given["samples_seen"]) == (["hot"], 16)


def test_auditing_before_a_run():
    batch = dict.fromkeys(["input_ids", "labels"], torch.arange(3, 11)[None])
    assert run("healing.md", 1, model=tiny_llama(overflows=True), batch=batch)["report"].exclude


def test_resuming_and_taking_out_the_weights(tmp_path):
    def start():
        model = build()
        optimizer = adam(model)
        parts = {"optimizer": optimizer, "scheduler": StepLR(optimizer, 1), "ema": build()}
        return run("rollback.md", 0, Guard=partial(Guard, checkpoint_every=2), model=model, **parts)

    first = start()
    for batch in batches(2):
        first["guard"].step(first["model"], batch)
    first["guard"].close()
    assert (first["first_step"], start()["first_step"]) == (0, 2)
    (checkpoint,) = (tmp_path / "checkpoints").glob("*-step-2")
    taken = run("formats.md", 0, torch=torch, checkpoint=checkpoint, model=build())
    assert_same(taken["model"], first["model"])


def test_trl(name, tmp_path):
    dataset = Dataset.from_list([{"text": sentence(index)} for index in range(8)])
    assert_healed(run("accelerate.md", 1, name=name, dataset=dataset)["guard"])
    assert (tmp_path / "out/precision_plan.json").exists()


def test_qlora(name):
    dataset = [{"input_ids": [3, 4, 5, 6], "labels": [3, 4, 5, 6]}] * 4
    assert_healed(run("accelerate.md", 2, name=name, dataset=dataset)["guard"])


def test_diffusers():
    parts = {"unet": tiny_unet(), "vae": tiny_vae(True), "scheduler": diffusers.DDPMScheduler()}
    made = run("accelerate.md", 0, loader=[images()] * 3, **parts)
    assert_healed(made["vae_guard"])
    assert "skip" not in actions(made["guard"])


def test_a_gan():
    critic = nn.Sequential(nn.Linear(2, 4), build(Predictor, LOUD)).to(DEVICE)
    parts = {"generator": build(Predictor, LOUD), "critic": critic, "latent_size": 4}
    made = run(
        "loops.md", 2, torch=torch, Guard=Guard, loader=[each["y"] for each in batches(3)], **parts
    )
    assert_healed(made["guard"])
    assert (made["guard"].promoted, made["critic_guard"].promoted) == (["hot"], ["1.hot"])


def test_serving(name):
    prompt = torch.arange(3, 11)[None]
    expected = tiny_llama(overflows=True).generate(prompt, max_new_tokens=20)
    for indices in ([0], [0, 1]):
        made = run("serving.md", *indices, name=name, prompt=prompt)
        assert made["guard"].promoted
        assert torch.equal(made["tokens"], expected)
