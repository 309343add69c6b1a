"""transformers and PEFT models, unmodified."""

import os

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model

from precision_plugin import Guard
from tests.helpers import entry_points
from tests.helpers.hub import pretrained
from tests.helpers.kit import (
    DEVICE,
    ROOT,
    actions,
    adam,
    assert_same,
    run_python,
    sgd,
    to_device,
    train_stock,
)


class Loss(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.lm = model

    def forward(self, batch):
        return self.lm(**batch).loss


def llama(gain=1.0):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=2, **sizes)
    model = transformers.LlamaForCausalLM(config).to(DEVICE).train()
    for projection in ("up_proj", "down_proj"):
        model.get_parameter(f"model.layers.1.mlp.{projection}.weight").data *= gain
    return model


def texts(count):
    ids = torch.randint(50, (count, 2, 8), generator=torch.Generator().manual_seed(0))
    return to_device([{"input_ids": row, "labels": row} for row in ids])


def test_a_healthy_transformer_is_bit_identical_to_stock():
    stock, model = Loss(llama()), Loss(llama())
    train_stock(stock, adam(stock), texts(3), torch.half)
    guard = entry_points.closure(model, adam(model), texts(3), dtype="fp16", init_scale=256)
    assert guard.incidents == []
    assert_same(model, stock)


@pytest.mark.parametrize("train", entry_points.ALL)
@pytest.mark.parametrize("checkpointing", [None, "reentrant", "not reentrant"])
def test_lora_over_a_frozen_half_base(train, checkpointing):
    def adapted(dtype):
        base = llama(gain=3e4).half().to(dtype)
        if checkpointing:
            base.gradient_checkpointing_enable({"use_reentrant": checkpointing == "reentrant"})
        config = LoraConfig(r=2, target_modules=["q_proj", "down_proj"])
        return Loss(get_peft_model(base, config, autocast_adapter_dtype=False))

    reference, model = adapted(torch.float), adapted(torch.half)
    train_stock(reference, sgd(reference), texts(2))
    guard = train(model, sgd(model), texts(2), dtype="fp16", init_scale=256)
    assert set(actions(guard)) == {"upcast", "promote"}
    assert all("layers.1.mlp" in name for name in guard.promoted)
    assert {(p.requires_grad, p.dtype) for p in model.parameters()} == {
        (True, torch.float),
        (False, torch.half),
    }
    assert_same(model.float(), reference, tolerance=1e-3)


def test_generation_is_healed_without_growing_the_cache_twice():
    model, prompt = llama(gain=3e4).eval(), texts(1)[0]["input_ids"]
    options = {"max_new_tokens": 4, "do_sample": False, "pad_token_id": 0}
    expected = model.generate(prompt, **options)
    guard = Guard(model, sgd(model), dtype="fp16")
    with guard.autocast():
        assert torch.equal(model.generate(prompt, **options), expected)
    assert guard.promoted != []


@pytest.mark.hub
def test_flan_t5_heals_itself():
    """On CPU, where one seed gives the same dropout masks in fp16 and fp32."""
    t5, tokenizer = pretrained(transformers.AutoModelForSeq2SeqLM, "google/flan-t5-small")
    batch = dict(
        tokenizer(
            "Translate to German: The train leaves at noon.",
            text_target="Der Zug fährt mittags ab.",
            return_tensors="pt",
        )
    )

    def first_loss(dtype):
        torch.manual_seed(0)
        with torch.no_grad(), torch.autocast("cpu", dtype, enabled=dtype == torch.half):
            return t5(**batch).loss

    assert first_loss(torch.half).isnan()
    expected = first_loss(torch.float).item()
    guard = Guard(t5, sgd(t5, 1e-4), dtype="fp16", init_scale=256)
    torch.manual_seed(0)
    result = guard.step(lambda inputs: t5(**inputs).loss, batch)

    assert result.applied
    assert result.loss == pytest.approx(expected, rel=0.01)
    promoted = {p for name in guard.promoted for p in t5.get_submodule(name).parameters()}
    assert 0 < sum(p.numel() for p in promoted) <= 0.1 * t5.num_parameters()
    assert all("DenseReluDense" in name or ".layer.1" in name for name in guard.promoted)
    assert not any("Attention" in each.module or each.op == "log" for each in guard.incidents)


FLAN_T5_LOOP = """
import sys, torch, transformers

name = "google/flan-t5-small"
model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name, dtype=torch.float32).train()
batch = transformers.AutoTokenizer.from_pretrained(name)(
    "Translate to German: The train leaves at noon.",
    text_target="Der Zug fährt mittags ab.",
    return_tensors="pt",
)
torch.manual_seed(0)
with torch.no_grad():
    print(model(**batch).loss.item())

optimizer, scaler = torch.optim.SGD(model.parameters(), 1e-4), torch.amp.GradScaler("cpu", 256)
if "--line" in sys.argv:
    from precision_plugin import protect
    protect(model, optimizer)
torch.manual_seed(0)
with torch.autocast("cpu", torch.float16):
    loss = model(**batch).loss
scaler.scale(loss).backward()
scaler.step(optimizer)
scaler.update()
print(loss.item(), scaler.get_scale())
"""


@pytest.mark.hub
@pytest.mark.parametrize("way", ["line", "runner"])
def test_flan_t5_heals_in_a_loop_with_a_scaler(way, tmp_path):
    pretrained(transformers.AutoModelForSeq2SeqLM, "google/flan-t5-small")
    (script := tmp_path / "train.py").write_text(FLAN_T5_LOOP, encoding="utf-8")
    command = [script, "--line"] if way == "line" else ["-m", "precision_plugin", script]
    result = run_python(*command, env=os.environ | {"PYTHONPATH": ROOT})
    assert result.returncode == 0, result.stderr
    in_fp32, loss, scale = map(float, result.stdout.split())
    print(f"Measured: {loss} against {in_fp32} in fp32")
    assert (scale, "overflowed fp16" in result.stderr) == (256, True)
    assert loss == pytest.approx(in_fp32, rel=1e-3)
