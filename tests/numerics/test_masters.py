import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

from precision_plugin import Guard, SettingsError, upcast
from tests.helpers.kit import LOUD, adam, batches, build, only


def test_upcast_widens_what_trains_and_nothing_else():
    model = build(batch_norm=True).half()
    model.embed.requires_grad_(False)
    weight = model.hot.weight
    assert upcast(model) is model
    assert model.hot.weight is weight
    half = {name for name, tensor in model.state_dict().items() if tensor.dtype == torch.half}
    assert half == {"embed.weight", "embed.bias"}


def test_the_incident_says_what_it_costs():
    model = torch.nn.Linear(1024, 1024, bias=False).half()
    message = only(Guard(model, adam(model)), "upcast").message
    assert "1,048,576 trainable weights" in message
    assert "2.0 MiB more" in message


def test_optimizer_state_that_exists_is_widened():
    model = build().bfloat16()
    optimizer = adam(model)
    model.head.weight.sum().backward()
    optimizer.step()
    assert Guard(model, optimizer, dtype="bf16").step(model, batches(1)[0]).applied
    assert optimizer.state[model.head.weight]["exp_avg"].dtype == torch.float32


def test_without_masters_bf16_warns_and_fp16_is_refused():
    model = build().bfloat16()
    with pytest.warns(UserWarning, match="stay in bf16"):
        guard = Guard(model, adam(model), dtype="bf16", master_weights=False)
    assert guard.step(model, batches(1)[0]).applied
    assert model.hot.weight.dtype == torch.bfloat16
    with pytest.raises(SettingsError, match="fp16 and master_weights=False"):
        Guard(model.half(), adam(model), master_weights=False)


@pytest.mark.usefixtures("process_group")
def test_half_weights_inside_ddp_are_refused():
    model = DistributedDataParallel(build().half())
    for call in (upcast, lambda wrapped: Guard(wrapped, adam(wrapped))):
        with pytest.raises(SettingsError, match=r"upcast\(model\) before you wrap"):
            call(model)
    assert model.module.hot.weight.dtype == torch.half


@pytest.mark.usefixtures("process_group")
def test_upcasting_before_ddp_works():
    model = DistributedDataParallel(upcast(build(gain=LOUD).half()))
    guard = Guard(model, adam(model), dtype="fp16")
    assert all(guard.step(model, batch).applied for batch in batches(3))
    assert guard.promoted == ["hot"]
