"""The precision state needs no optimizer."""

import torch

from precision_plugin.base.model import ModelTree
from precision_plugin.base.ranks import ALONE
from precision_plugin.policy.precision import Precision
from precision_plugin.settings import Settings
from tests.helpers.kit import LOUD, attachments, batches, build, output_dtypes


def test_it_runs_a_model_by_itself():
    model = build(gain=LOUD)
    precision = Precision(
        ModelTree(model), Settings.parse({"dtype": "fp16", "exclude": "hot"}), ALONE
    )
    assert attachments(model) == [("hot", "forward")]
    dtypes = output_dtypes(model)
    with precision.autocast():
        assert model(batches(1)[0]).isfinite()
    assert (dtypes["embed"], dtypes["hot"]) == (torch.half, torch.float)
