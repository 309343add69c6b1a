"""Compensated bf16 weights under DDP and FSDP2."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import state_dict as dcp_state

from precision_plugin import Guard, protect
from precision_plugin.base.parallel import is_sharded, local
from precision_plugin.numerics.compensation.state import REMAINDER
from precision_plugin.policy import master_weights
from tests.helpers import jobs
from tests.helpers.compensated import (
    COMPENSATED,
    Counting,
    adamw,
    assert_identical,
    everything,
)
from tests.helpers.entry_points import make_accelerator, reset_accelerate
from tests.helpers.jobs import data_of, ddp, fsdp, whole_weights
from tests.helpers.kit import build


def new_model():
    model = build(jobs.Model)
    model.wide = torch.nn.Linear(1, 1)  # FSDP leaves rank 1 none of it
    model.table = torch.nn.Parameter(torch.randn(2**15, 2))  # enough weights for Adam's kernel
    model.register_forward_hook(_use_all)
    return model.bfloat16()


def _use_all(model, _, loss):
    return loss + model.wide(model.table[:4, :1]).float().mean()


def counting(model):
    return Counting(model.parameters())


def adafactor(model):
    return torch.optim.Adafactor(model.parameters(), 1e-4)


def remainders(model, optimizer):
    found = (optimizer.state[p][REMAINDER] for p in model.parameters())
    return [each.full_tensor() if is_sharded(each) else each for each in found]


def _train(loop, wrap, make_optimizer):
    model, made = new_model(), []

    def make(model):
        made.append(make_optimizer(model))
        return made[0]

    loop(model, wrap, make, data_of(dist.get_rank())[:6], 2, COMPENSATED | {"clip": None})
    return whole_weights(model), remainders(model, made[0])


@pytest.mark.parametrize(
    ("loop", "wrap", "make"),
    [
        *((*each, adamw) for each in jobs.SET_UPS),
        (jobs.closure, ddp, adafactor),
        (jobs.closure, ddp, counting),
        (jobs.closure, fsdp, counting),
    ],
)
def test_the_ranks_end_equal(pair, loop, wrap, make):
    first, second = pair(_train, loop, wrap, make)
    assert_identical(first, second)
    assert {each.dtype for each in first[0].values()} == {torch.bfloat16}
    assert all(each.any() for each in first[1] if each.numel() > 1)


def start(wrap, **settings):
    wrapped = wrap(model := new_model())
    optimizer = adamw(model)
    return model, wrapped, optimizer, Guard(wrapped, optimizer, **COMPENSATED | settings)


def _run(wrap, resume):
    model, wrapped, optimizer, guard = start(wrap, checkpoint_dir="good", checkpoint_every=4)
    first, history = guard.resume() if resume else 0, {}
    for step, batch in list(enumerate(data_of(dist.get_rank())))[first:]:
        history[step] = everything(model, optimizer)
        guard.step(wrapped, batch)
    ending = everything(model, optimizer)
    if dist.get_rank() == 1:
        local(model.hot.weight).data[0] = torch.nan
    guard._run.check_state()
    if not resume:
        assert_identical(everything(model, optimizer), history[8])
    guard.close()
    dist.barrier()
    return first, ending


@pytest.mark.parametrize("wrap", [ddp, fsdp])
def test_a_rollback_and_a_resume_are_exact(pair, wrap):
    unbroken = pair(_run, wrap, resume=False)
    for resumed, reference in zip(pair(_run, wrap, resume=True), unbroken, strict=True):
        assert resumed[0] == 8
        assert_identical(resumed[1], reference[1])


def _through_torch_checkpoint(**saved_with):
    data, runs = data_of(dist.get_rank()), [start(fsdp, **saved_with), start(fsdp)]
    for index, (model, _, optimizer, guard) in enumerate(runs):
        for batch in data[:3] if index == 0 else ():
            guard.step(model, batch)
        state = dict(zip("mo", dcp_state.get_state_dict(model, optimizer), strict=True))
        (dcp.load if index else dcp.save)(state, checkpoint_id="saved")
        dcp_state.set_state_dict(
            model, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"]
        )
        guard.step(model, data[3])
        assert optimizer.state[model.hot.weight]["step"] == 4
    endings = [everything(model, optimizer) for model, _, optimizer, _ in runs]
    for *_, guard in runs:
        guard.close()
    return endings


def test_torch_distributed_checkpoint_resumes_exactly(pair):
    for endings in pair(_through_torch_checkpoint):
        assert_identical(*endings)


def test_torch_distributed_checkpoint_opens_a_file_without_remainders(pair):
    pair(_through_torch_checkpoint, master_weights=False)


def _accelerate_with_one_full_gpu():
    accelerator = make_accelerator()
    guard, model = protect(accelerator, dtype="bf16"), new_model()
    optimizer = adamw(model)
    with mock.patch.object(master_weights, "_masters_fit", return_value=dist.get_rank() == 0):
        wrapped, prepared = accelerator.prepare(model, optimizer)
    for batch in data_of(dist.get_rank())[:3]:
        accelerator.backward(wrapped(batch))
        prepared.step()
        prepared.zero_grad()
    ending = whole_weights(model), remainders(model, optimizer)
    guard.close()
    reset_accelerate()
    return ending


def test_if_masters_do_not_fit_on_one_rank_all_compensate(pair):
    assert_identical(*pair(_accelerate_with_one_full_gpu))
    assert ["would not fit" in log for log in pair.logs] == [True, False]
