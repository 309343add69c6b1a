"""A copy of the model that is held beside it shares its promotions. Repeated layers do not."""

import copy

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from torch import nn

from precision_plugin import Guard, protect
from tests.helpers.entry_points import make_accelerator, training_arguments
from tests.helpers.hub import TOKENS, tiny_llama
from tests.helpers.kit import DEVICE, LOUD, batches, build, output_dtypes, sgd


class Pair(nn.Module):
    def __init__(self, **models):
        super().__init__()
        for name, model in models.items():
            self.add_module(name, model)


def promote_in(models, trained):
    guard = Guard(models, sgd(trained), dtype="fp16", init_scale=16)
    assert guard.step(trained, batches(1)[0]).applied
    return guard


def runs_in_fp32(guard, model):
    dtypes = output_dtypes(model)
    with guard._run.autocast(), torch.no_grad():
        model(batches(1)[0])
    return dtypes["hot"] == torch.float32


@pytest.mark.parametrize("holder", [dict, Pair, lambda **models: nn.ModuleDict(models)])
@pytest.mark.parametrize("frozen", [False, True])
def test_a_copy_is_a_twin(holder, frozen):
    student = build(gain=LOUD)
    teacher = copy.deepcopy(student).requires_grad_(not frozen)
    guard = promote_in(holder(student=student, teacher=teacher), student)
    assert guard.promoted == ["student.hot"]
    assert runs_in_fp32(guard, teacher)


def test_so_is_a_frozen_average_that_has_drifted():
    model, average = build(gain=LOUD), torch.optim.swa_utils.AveragedModel(build())
    guard = promote_in(Pair(model=model, ema=average.requires_grad_(False)), model)
    assert runs_in_fp32(guard, average.module)


def test_names_are_matched_through_peft():
    reference = build(gain=LOUD).requires_grad_(False)
    policy = get_peft_model(build(gain=LOUD), LoraConfig(r=2, target_modules=["hot"]))
    assert runs_in_fp32(promote_in({"policy": policy, "reference": reference}, policy), reference)


@pytest.mark.parametrize(
    "holder",
    [
        lambda *layers: Pair(layers=nn.ModuleList(layers)),
        lambda first, second: Pair(expert_1=first, expert_2=second),
    ],
)
def test_repeated_layers_and_experts_are_not(holder):
    first = build(gain=LOUD)
    second = copy.deepcopy(first).requires_grad_(False)
    assert not runs_in_fp32(promote_in(holder(first, second), first), second)


def hidden(model):
    return model.model(TOKENS[0]["input_ids"][None].to(DEVICE)).last_hidden_state


def bf16_pair():
    policy = tiny_llama().to(DEVICE, torch.bfloat16)
    return policy, copy.deepcopy(policy).requires_grad_(False)


@pytest.mark.parametrize("holder", [dict, Pair])
@pytest.mark.parametrize("master_weights", [True, "compensated"])
def test_a_half_reference_computes_what_its_policy_does(holder, master_weights):
    policy, reference = bf16_pair()
    other = build().bfloat16().requires_grad_(False)
    models = holder(policy=policy, reference=reference, other=other)
    guard = Guard(models, sgd(policy), dtype="bf16", master_weights=master_weights)
    with guard.autocast():
        assert torch.equal(hidden(policy), hidden(reference))
    assert (reference.dtype, other.hot.weight.dtype) == (policy.dtype, torch.bfloat16)


@pytest.mark.parametrize("holder", ["accelerator", "reference first", "trainer"])
def test_so_does_one_that_a_framework_holds(holder):
    policy, reference = bf16_pair()
    if holder == "trainer":
        trainer = transformers.Trainer(policy, training_arguments())
        trainer.reference = reference
        protect(trainer, dtype="bf16")
    else:
        protect(accelerator := make_accelerator(mixed_precision="bf16"))
        accelerator.prepare(*(policy, reference)[:: 1 if holder == "accelerator" else -1])
    ids = TOKENS[0]["input_ids"][None].to(DEVICE)
    assert torch.equal(policy(ids).logits, reference(ids).logits)
