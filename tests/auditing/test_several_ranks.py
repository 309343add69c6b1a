"""Two ranks reach one verdict, and a healthy step of theirs is unchanged."""

import pytest
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from precision_plugin.base.parallel import local
from precision_plugin.base.ranks import Ranks
from tests.auditing.driver import BF16, FP16, Audited, assert_identical, gradients, unwatched
from tests.helpers.kit import Apply, batches, build, rms_norm
from tests.helpers.pair import Pair


@pytest.fixture(scope="module")
def two_ranks():
    started = Pair()
    yield started
    started.stop()


def ddp(model):
    return DistributedDataParallel(model, gradient_as_bucket_view=True)


def fsdp(model, param_dtype=None):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
    for module in (model.embed, model.hot, model):
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(param_dtype))
    return model


def half_fsdp(model):
    return fsdp(model, FP16)


def loud_on_rank_1(wrap):
    batch = batches(2)[dist.get_rank()]
    batch["x"] *= 100 if dist.get_rank() else 1
    audited = Audited(wrap(build(gain=30, middle=Apply(rms_norm))), batch, ranks=Ranks.world())
    return audited.promoted[0], audited.findings[0].origin.rank, audited.calls


def healthy(wrap):
    dtype = FP16 if wrap is half_fsdp else BF16
    batch, (watched, plain) = batches(2)[dist.get_rank()], [wrap(build()) for _ in range(2)]
    audited = Audited(watched, batch, dtype, ranks=Ranks.world())
    assert_identical(audited.loss, unwatched(plain, batch, dtype))
    assert_identical(*([*map(local, gradients(model))] for model in (watched, plain)))
    errors = {name: each.error for name, each in audited.measurement.weight_gradients.items()}
    return audited.calls, audited.measurement.skipped_ops, errors


@pytest.mark.parametrize("wrap", [ddp, fsdp, half_fsdp])
def test_a_fault_on_one_rank(two_ranks, wrap):
    first, second = two_ranks(loud_on_rank_1, wrap)
    assert first == second
    assert first[:2] == ("middle", 1)


@pytest.mark.parametrize("wrap", [ddp, fsdp, half_fsdp])
def test_a_healthy_step(two_ranks, wrap):
    for calls, skipped, errors in two_ranks(healthy, wrap):
        assert (calls, skipped) == (1, {})
        assert errors.keys() == {"embed", "hot", "norm", "head"}
        assert all(0 < error < 0.05 for error in errors.values())
