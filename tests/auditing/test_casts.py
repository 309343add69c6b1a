"""Where one cast to half does the harm, it is named, and only its module is promoted."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from precision_plugin.reporting import audit_messages
from tests.auditing.driver import BF16, FP16, Audited
from tests.helpers.kit import Apply, build, line_of, rms_norm

LEVEL = 30_000


def restore(x):
    return (x.float() + LEVEL).to(x.dtype)


def harmless(x):
    return x.float().tanh().type_as(x)


class Forecaster(nn.Module):
    def __init__(self, head, loss=None):
        super().__init__()
        self.net, self.head, self.loss = nn.Linear(4, 2), head, loss

    def forward(self, batch):
        forecast, future = self.head(self.net(batch["x"])), batch["y"] / 10 + LEVEL
        return (self.loss or F.l1_loss)(forecast.float(), future)


HEADS = {
    "head": lambda: Apply(restore),
    "head.1": lambda: nn.Sequential(Apply(harmless), Apply(restore), Apply(torch.clone)),
}


@pytest.mark.parametrize("loss", [None, nn.MSELoss()], ids=["in the parent", "in a module"])
@pytest.mark.parametrize("culprit", HEADS)
@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_a_cast_whose_rounding_the_loss_magnifies(dtype, culprit, loss):
    audited = Audited(build(Forecaster, HEADS[culprit](), loss), dtype=dtype)
    (finding,) = audited.findings
    assert audited.promoted == [culprit]
    assert ".to(x.dtype)" in line_of(finding.origin, __file__)
    said = audit_messages.promoted(culprit, finding)
    assert said.startswith(f"{culprit} loses too much in a cast to")
    assert f"what {'loss' if loss else 'the top-level code'} hands on" in said


def test_a_cast_that_spoils_only_the_gradient():
    def sign_matters(forecast, future):
        return 1e-3 * F.l1_loss(forecast, future)

    audited = Audited(build(Forecaster, Apply(restore), sign_matters), dtype=FP16, scale=2.0**16)
    (finding,) = audited.findings
    assert (audited.promoted, finding.victim) == (["head"], "net")
    assert ".to(x.dtype)" in line_of(finding.origin, __file__)


def test_a_cast_whose_rounding_its_own_module_magnifies():
    audited = Audited(build(middle=Apply(lambda x: restore(x).float() - LEVEL)), dtype=BF16)
    assert audited.promoted == ["middle"]
    assert ".to(x.dtype)" in line_of(audited.findings[0].origin, __file__)


def test_a_cast_beside_another_fault_is_not_blamed():
    middle = Apply(lambda x: (harmless(x) + LEVEL) - LEVEL)
    audited = Audited(build(middle=middle), dtype=BF16)
    assert audited.promoted == ["middle"]
    assert "cast" not in audit_messages.promoted("middle", audited.findings[0])


def test_harmless_casts_cost_no_replay():
    audited = Audited(build(middle=nn.Sequential(Apply(harmless), Apply(rms_norm))), dtype=BF16)
    assert (len(audited.measurement.casts), audited.calls) == (1, 1)
