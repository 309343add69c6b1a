"""A ResNet-50 and GPT-2, at full size with random weights, end with the bits that stock gives."""

import copy
import functools

import pytest
import torch
import transformers
from torch import nn

from tests.helpers import entry_points
from tests.helpers.kit import actions, assert_same, to_device, train_stock

pytestmark = [pytest.mark.not_simulated("speed"), pytest.mark.usefixtures("deterministic")]

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}


class Loss(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, batch):
        return self.model(**batch).loss


def resnet_50():
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=8))
    images = torch.randn(4, 8, 3, 128, 128)
    return model, [{"pixel_values": each, "labels": torch.arange(8)} for each in images]


def gpt_2():
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False))
    rows = torch.randint(50257, (4, 2, 200))
    return model, [{"input_ids": each, "labels": each} for each in rows]


@functools.cache
def made(make):
    with torch.device("cuda"):
        model, data = make()
    return Loss(model).train(), to_device(data)


def fresh(make):
    model, data = made(make)
    model = copy.deepcopy(model)
    torch.manual_seed(0)
    return model, torch.optim.SGD(model.parameters(), 1e-4, momentum=0.9), data


@pytest.mark.parametrize("train", entry_points.ALL)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("make", [resnet_50, gpt_2])
def test_a_healthy_run_has_the_bits_of_stock(make, dtype, train):
    stock = train_stock(*fresh(make), DTYPES[dtype], init_scale=64)
    model, optimizer, data = fresh(make)
    guard = train(model, optimizer, data, dtype=dtype, init_scale=64)
    assert actions(guard) == []
    assert_same(model, stock)
