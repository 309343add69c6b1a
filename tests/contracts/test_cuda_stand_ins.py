"""What passes on CPU and breaks on CUDA, each brought about in a way that needs no GPU."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

from precision_plugin import Guard, SettingsError
from tests.cases import attention_logit_overflow as attention
from tests.helpers import entry_points
from tests.helpers.kit import (
    DEVICE,
    LOUD,
    Apply,
    Checkpointed,
    adam,
    batches,
    build,
    one_step,
    only,
    output_dtypes,
    sgd,
    to_device,
    train_stock,
)


def test_a_dropout_mask_that_depends_on_dtype_is_kept_through_the_repair():
    masks = []

    def dropout(x):
        if x.dtype == torch.float32:
            torch.empty(3, dtype=torch.int64, device=x.device).random_()  # shifts the stream
        masks.append(torch.empty_like(x).bernoulli_(0.5).bool())
        return x * masks[-1]

    guard, result = one_step(build(gain=LOUD, middle=Apply(dropout)))
    assert (result.applied, guard.promoted) == (True, ["hot"])
    assert all(torch.equal(mask, masks[0]) for mask in masks)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_recomputed_on_another_thread_keeps_its_regions(reentrant):
    def gradients(run_backward):
        model, (batch, *_) = attention.build().to(DEVICE), to_device(attention.batches())
        model.attention = Checkpointed(model.attention, reentrant)
        guard = Guard(model, sgd(model, 1e-6), dtype="fp16", init_scale=16)
        with guard.autocast():
            loss = model(batch)
        run_backward(guard.backward, loss)
        assert guard.promoted == ["attention.inner"]
        return [p.grad for p in model.parameters()]

    with ThreadPoolExecutor(1) as pool:
        on_a_thread = gradients(lambda function, loss: pool.submit(function, loss).result())
    assert all(grad.isfinite().all() for grad in on_a_thread)
    assert all(map(torch.equal, on_a_thread, gradients(lambda function, loss: function(loss))))


@pytest.mark.parametrize("train", entry_points.ALL)
def test_a_device_assert_is_not_replayed_and_the_snapshot_is_saved(train, tmp_path):
    error, calls = RuntimeError("CUDA error: device-side assert triggered"), []

    def fail_on_the_fourth(x):
        calls.append(x)
        if len(calls) == 4:
            raise error
        return x

    model, stock = build(middle=Apply(fail_on_the_fourth)), build()
    with pytest.raises(RuntimeError) as caught:
        train(model, adam(model), batches(6), dtype="bf16", audit=False, checkpoint_dir=tmp_path)
    assert (caught.value, len(calls)) == (error, 4)
    saved = torch.load(tmp_path / "000001-step-2/rank-0/state.pt", weights_only=True)
    train_stock(stock, adam(stock), batches(2), torch.bfloat16)
    assert all(map(torch.equal, saved["model"].values(), stock.cpu().parameters()))


def half_only(x):
    if x.dtype == torch.float32:
        raise RuntimeError("FlashAttention only support fp16 and bf16 data type")
    return x


def test_a_promotion_goes_round_a_half_only_module():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.flash = Apply(half_only)

        def forward(self, x):
            return self.flash(x) * 1e5

    model = build(middle=Block())
    dtypes = output_dtypes(model)
    guard, result = one_step(model)
    assert (result.applied, guard.promoted) == (True, ["middle"])
    assert dtypes["middle.flash"] == torch.half


def test_a_half_only_module_that_overflows_is_named():
    guard, result = one_step(build(middle=Apply(lambda x: half_only(x) * 1e5)))
    incident = only(guard, "skip")
    assert (result.applied, guard.promoted, incident.module) == (False, [], "middle")
    assert "cannot be promoted" in incident.message


@torch.library.custom_op("stand_ins::square", mutates_args=())
def square_in_half(x: torch.Tensor) -> torch.Tensor:
    assert x.dtype == torch.float16
    return x * x


def test_a_custom_op_that_asserts_its_dtype_has_no_fp32_kernel():
    guard, result = one_step(build(gain=3000, middle=Apply(lambda x: square_in_half(x.detach()))))
    assert not result.applied
    assert "middle overflowed fp16 in square" in only(guard, "skip").message


class NumpyGain(torch.autograd.Function):
    """Like a Triton kernel, it writes its results where the dispatcher does not see."""

    @staticmethod
    def kernel(x, gain):
        out = torch.empty_like(x, device="cpu")
        with np.errstate(over="ignore", invalid="ignore"):
            out.numpy()[...] = x.detach().cpu().numpy() * np.float32(gain) / 1e5 * 1e5
        return out.to(x.device)

    @staticmethod
    def forward(ctx, x, gain, backward_gain):
        ctx.gain = backward_gain
        return NumpyGain.kernel(x, gain)

    @staticmethod
    def backward(ctx, grad):
        wide = grad.dtype == torch.float32
        return NumpyGain.kernel(grad, 1 if wide else ctx.gain), None, None


@pytest.mark.parametrize("gains", [(1e6, 1), (1, 1e12)], ids=["forward", "backward"])
def test_a_kernel_that_bypasses_the_trace_is_found_at_its_boundary(gains):
    guard, result = one_step(
        build(middle=Apply(lambda x: NumpyGain.apply(x, *gains))), min_scale=16
    )
    assert (result.applied, guard.promoted) == (True, ["middle"])


def test_nan_in_uninitialised_memory_is_not_blamed():
    model = build(gain=LOUD, middle=Apply(lambda x: torch.empty_like(x).copy_(x)))
    torch.use_deterministic_algorithms(True, warn_only=True)  # which fills new memory with NaN
    try:
        guard, _ = one_step(model)
    finally:
        torch.use_deterministic_algorithms(False)
    assert "hot overflowed fp16" in only(guard, "promote").message


def test_tf32_is_off_in_the_reference_and_put_back():
    def needs_every_bit(x):
        return x / (torch.backends.cuda.matmul.fp32_precision != "tf32")

    torch.set_float32_matmul_precision("high")
    try:
        guard, _ = one_step(build(middle=Apply(needs_every_bit)))
        assert torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")
    assert "only with TF32 off" in only(guard, "skip").message


def test_a_kernel_that_is_not_deterministic_does_not_widen_the_repair():
    noise = np.random.default_rng(0)
    model = build(gain=LOUD, middle=Apply(lambda x: x + 100 * float(noise.normal()) * x.sign()))
    assert one_step(model)[0].promoted == ["hot"]


def test_data_parallel_is_refused_on_several_gpus_with_the_launch_command():
    model = nn.DataParallel(build())
    model.device_ids = [0, 1]
    with pytest.raises(SettingsError, match=r"DataParallel.*torchrun.* train\.py"):
        Guard(model, sgd(model))
