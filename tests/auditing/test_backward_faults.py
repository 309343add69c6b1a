"""Gradients that are finite but wrong, under a sound forward."""

import threading
from contextlib import closing
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from precision_plugin import audit
from precision_plugin.auditing.shadow_pass import ShadowPass
from precision_plugin.auditing.suspects import Harm, find_suspects
from precision_plugin.base.model import ModelTree
from precision_plugin.reporting import audit_messages
from tests.auditing.driver import BF16, Audited, worst_output
from tests.helpers.kit import DEVICE, Apply, Checkpointed, adam, batches, build, train_stock


def spread(x):
    """The backward adds thousands of equal terms into each half row, which stops growing."""
    copies = x[torch.arange(len(x), device=x.device).repeat(2048)]
    return copies.float().view(2048, *x.shape).mean(0)


@pytest.mark.skipif(DEVICE != "cpu", reason="CUDA's kernel adds in fp32")
class TestASumThatSaturates:
    def test_it_is_found_and_healed(self):
        audited = Audited(build(middle=Apply(spread)), dtype=BF16)
        (finding,) = audited.findings
        assert worst_output(audited.measurement) < 0.02
        assert (audited.promoted, finding.harm, finding.victim) == (
            ["middle"],
            Harm.GRADIENT,
            "hot",
        )
        assert finding.after < 0.02 < 0.7 < finding.before
        assert "The gradient of hot is finite" in audit_messages.promoted("middle", finding)

    def test_a_fault_in_the_top_level_code_is_put_under_the_module_that_repairs_it(self):
        (finding,) = Audited(build(middle=Apply(spread)), dtype=BF16).findings
        at_the_top = replace(finding, origin=replace(finding.origin, module=""))
        assert audit_messages.promoted("hot", at_the_top).startswith("hot is not sound")

    @pytest.mark.parametrize("reentrant", [False, True])
    def test_under_checkpointing(self, reentrant):
        model = build(middle=Checkpointed(Apply(spread), reentrant))
        assert Audited(model, dtype=BF16).promoted == ["middle.inner"]

    def test_gradients_from_earlier_batches_do_not_hide_it(self):
        model = build(middle=Apply(spread))
        for weight in model.parameters():
            weight.grad = torch.full_like(weight, 1000)
        assert Audited(model, dtype=BF16).measurement.weight_gradients["hot"].error > 0.7

    @pytest.mark.parametrize("reentrant", [False, True])
    def test_a_backward_on_another_thread_after_unwatched_code(self, reentrant):
        model, (batch,) = build(middle=Checkpointed(Apply(spread), reentrant)), batches(1)
        with closing(ShadowPass(ModelTree(model), BF16)) as shadow:
            with shadow.watching(), torch.autocast(DEVICE, BF16):
                output = model.predict(batch["x"])
            shadow.note_result(output)
            assert find_suspects(shadow.measurement()) == []
            loss = F.mse_loss(output.float(), batch["y"])

            def backward():
                with shadow.watching(1.0):
                    loss.backward()

            thread = threading.Thread(target=backward)
            thread.start()
            thread.join()
            suspect = find_suspects(shadow.measurement())[0]
        assert (suspect.module, suspect.victim) == ("middle.inner", "hot")

    def test_inside_a_loss_that_calls_autograd_grad(self):
        net = nn.Sequential(nn.Linear(4, 16), Apply(spread), nn.Tanh(), nn.Linear(16, 1))

        def loss(x):
            x = x.clone().requires_grad_()
            (slope,) = torch.autograd.grad(net(x).sum(), x, create_graph=True)
            return (slope - 1).square().mean()

        model = Apply(loss)
        model.net = net
        audited = Audited(model, batches(1)[0]["x"], BF16, backward=False)
        assert (audited.promoted, audited.findings[0].harm) == (["net.1"], Harm.INNER_GRADIENT)
        net[1] = nn.Identity()
        assert Audited(model, batches(1)[0]["x"], BF16).calls == 1
        assert audit(net, loss, batches(1)[0]["x"], dtype="bf16").exclude == []


class TwoTasks(nn.Module):
    def __init__(self, loud, faint):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = nn.Linear(4, 2), nn.Linear(4, 2)
        self.weights = loud, faint

    def forward(self, batch):
        losses = (F.mse_loss(m(batch["x"]).float(), batch["y"]) for m in (self.first, self.second))
        return sum(weight * loss for weight, loss in zip(self.weights, losses, strict=True))


def test_gradients_that_vanish_get_a_higher_scale():
    audited = Audited(TwoTasks(1e-3, 1e-8).to(DEVICE), scale=1)
    (finding,) = audited.findings
    assert (audited.promoted, finding.before) == ([], 1)
    assert audited.verdict.scale == finding.scale >= 2**16
    assert "The loss scale is now" in audit_messages.scale_raised(finding)
    assert Audited(audited.model, scale=finding.scale).calls == 1


@pytest.mark.parametrize(("loud", "max_scale"), [(3e3, 2.0**24), (1e-3, None)])
def test_where_no_scale_will_do_the_branch_is_promoted(loud, max_scale):
    audited = Audited(TwoTasks(loud, 1e-8).to(DEVICE), scale=1, max_scale=max_scale)
    assert (audited.promoted, audited.verdict.scale) == (["second"], None)


def test_a_faint_branch_of_several_layers():
    model = TwoTasks(3e3, 1e-8)
    layers = nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 2)
    model.second = nn.Sequential(*layers)
    promoted = Audited(model.to(DEVICE), scale=1).promoted
    assert sorted(promoted) == ["second.0", "second.2", "second.4"]


def test_gradients_that_overflow_are_left_to_the_loss_scale():
    audited = Audited(build(), scale=2.0**30)
    assert (audited.measurement.gradients_are_finite, audited.calls) == (False, 1)


def test_a_bias_whose_true_gradient_is_zero():
    model = build(batch_norm=True)
    model.embed.weight.requires_grad_(False)
    audited = Audited(model, dtype=BF16)
    assert audited.measurement.weight_gradients["embed"].error > 1
    assert audited.calls == 1


def test_a_model_that_has_converged_is_left_alone():
    model, data = build(), batches(1) * 600
    optimizer = adam(model)
    for rate in (1e-2, 1e-3):
        optimizer.param_groups[0]["lr"] = rate
        train_stock(model, optimizer, data)
    audited = Audited(model, data[0], BF16)
    assert audited.measurement.weight_gradients["head"].error > 0.5
    assert audited.promoted == []


def test_a_large_gradient_that_a_few_values_carry():
    def loss(x):
        scores = model.head(x).float()
        return scores[0, 1] + 1e-12 * scores.sum()

    model = Apply(loss)
    model.head = nn.Linear(1, 2**19, device=DEVICE)
    audited = Audited(model, torch.ones(1, 1, device=DEVICE))
    assert audited.measurement.weight_gradients["head"].error < 0.01
