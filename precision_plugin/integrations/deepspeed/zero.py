"""Where each of DeepSpeed's optimizers keeps things. Every private name that we rely on is here."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from precision_plugin.base.parallel import is_a
from precision_plugin.base.patches import Patches
from precision_plugin.errors import SettingsError

_COUNTERS = ("global_steps", "global_samples", "skipped_steps")


@contextmanager
def replaced(owner: Any, **values: Any) -> Iterator[None]:
    """Set some attributes for the length of the block."""
    with Patches() as patches:
        for name, value in values.items():
            patches.set(owner, name, value)
        yield


class Layout:
    """No ZeRO and fp32 weights: the optimizer is the user's own, and gradients are in `.grad`."""

    NEEDS: ClassVar[tuple[str, ...]] = ()
    partitioned = False
    communicates = False
    """Whether a forward needs the other ranks."""

    def __init__(self, engine: Any) -> None:
        self.engine, self.optimizer = engine, engine.optimizer
        for name in self.NEEDS:
            if not hasattr(self.optimizer, name):
                raise SettingsError(
                    f"This DeepSpeed has no {type(self.optimizer).__name__}.{name}, which "
                    "protect() needs. Install DeepSpeed 0.20, or upgrade precision-plugin."
                )
        self.inner = self.optimizer.optimizer if self.NEEDS else self.optimizer

    def take_over_scaling(self, patches: Patches) -> None:
        # DeepSpeed's scaler is told only of applied steps and of overflows, through `scaler_on`.
        # Left to itself it would lower the scale for bad data too, and die at the floor.
        if "_update_scale" in self.NEEDS:
            patches.set(self.optimizer, "_update_scale", lambda *_, **__: None)
        # With torch_autocast its GradScaler never backs off, and clipping sees scaled gradients.
        patches.set(self.optimizer, "torch_autocast_gradscaler", None)
        patches.set(self.engine, "torch_autocast_z0_gradscaler", None)
        if self.engine.torch_autocast_enabled():  # it does not expect to divide by a scale there
            patches.on_close(self.set_scale, self.get_scale())

    @property
    def scale_is_dynamic(self) -> bool:
        """Whether DeepSpeed has a scaler of its own that moves."""
        return False

    def configure_scaler(self, patches: Patches, window: int, lowest: float) -> None:
        """Give a dynamic scaler our settings, which are its own unless the user gave others."""

    def count_good_steps(self) -> int:
        """Return how many steps a dynamic scaler has seen since its last overflow."""
        return int(self._scaler.cur_iter - self._scaler.last_overflow_iter - 1)

    def set_good_steps(self, count: int) -> None:
        self._scaler.last_overflow_iter = self._scaler.cur_iter - count - 1

    @property
    def _scaler(self) -> Any:
        optimizer = self.optimizer
        return optimizer.loss_scaler if self.partitioned else optimizer.loss_scale_config

    def scaler_on(self) -> AbstractContextManager[None]:
        """Let a dynamic scaler move. ZeRO moves it before it unscales, which shows in the bits."""
        if not self.scale_is_dynamic:
            return nullcontext()
        update = partial(type(self.optimizer)._update_scale, self.optimizer)
        return replaced(self.optimizer, _update_scale=update)

    def tell_scaler_of_overflow(self) -> None:
        with self.scaler_on():
            self.optimizer._update_scale(True)

    def masters(self) -> list[Tensor]:
        """Return what the inner optimizer updates."""
        return [p for group in self.inner.param_groups for p in group["params"]]

    def working_weights(self) -> list[Tensor]:
        """Return the memory behind the model's own parameters, if that is not the masters."""
        return []

    def gradients(self) -> list[list[Tensor]]:
        """After the last backward, return the pieces of each master's scaled gradient."""
        return [[] if p.grad is None else [p.grad] for p in self.masters()]

    def get_scale(self) -> float:
        return 1.0

    def stock_scale(self) -> float:
        """Return what the engine's own backward multiplies a loss by."""
        scaler = getattr(self.optimizer, "torch_autocast_gradscaler", None)
        scaler = scaler or self.engine.torch_autocast_z0_gradscaler
        return float(scaler.get_scale()) if scaler else self.get_scale()

    def set_scale(self, scale: float) -> None:
        """Set what DeepSpeed multiplies a loss by, and divides the gradients by."""

    def unscale_in_step(self, scale: float) -> None:
        if scale != 1:
            torch._foreach_mul_([g for pieces in self.gradients() for g in pieces], 1 / scale)

    def abandon_backward(self) -> None:
        """One has raised, and so missed the epilogue that gets DeepSpeed ready for the next."""
        if self.partitioned:
            self.optimizer._backward_hook_state.backward_active_depth = 0

    def discard_gradients(self) -> None:
        self.engine.zero_grad()
        self.optimizer.zero_grad()

    def reshard(self) -> None:
        """Drop gathered weights."""

    @contextmanager
    def counters_kept(self) -> Iterator[None]:
        """Surround a load, which would take the engine's counters and its scaler back too."""
        engine, optimizer = self.engine, self.optimizer
        scaler = getattr(
            optimizer, "loss_scaler" if self.partitioned else "loss_scale_config", None
        )
        counts = {name: getattr(engine, name) for name in _COUNTERS}
        before = dict(vars(scaler)) if scaler is not None else {}
        with replaced(engine, **counts, training_dataloader=None, random_ltd_scheduler=None):
            yield
        if scaler is not None:
            vars(scaler).update(before)
            setattr(optimizer, "loss_scaler" if self.partitioned else "loss_scale_config", scaler)


class Unfused(Layout):
    """No ZeRO and half weights."""

    NEEDS: ClassVar[tuple[str, ...]] = ("fp16_groups", "loss_scale_config", "_update_scale")

    def working_weights(self) -> list[Tensor]:
        return [p for group in self.optimizer.fp16_groups for p in group]

    def gradients(self) -> list[list[Tensor]]:
        return [[] if p.grad is None else [p.grad] for p in self.working_weights()]

    @property
    def scale_is_dynamic(self) -> bool:
        return bool(self.optimizer.loss_scale_config.dynamic_loss_scale)

    def configure_scaler(self, patches: Patches, window: int, lowest: float) -> None:
        patches.set(self.optimizer.loss_scale_config, "scale_window", window)
        patches.set(self.optimizer.loss_scale_config, "min_loss_scale", lowest)

    def get_scale(self) -> float:
        return float(self.optimizer.loss_scale_config.cur_scale)

    def set_scale(self, scale: float) -> None:
        self.optimizer.loss_scale_config.cur_scale = scale

    def unscale_in_step(self, scale: float) -> None:
        self.set_scale(scale)


class Fused(Unfused):
    """The same with FusedAdam, which has one master for each group."""

    def gradients(self) -> list[list[Tensor]]:
        groups = self.optimizer.fp16_groups
        return [[torch.zeros_like(p) if p.grad is None else p.grad for p in g] for g in groups]


class Bf16(Layout):
    """Stage 1 in bf16, accumulating in fp32."""

    NEEDS = ("bf16_groups_flat", "fp32_groups_gradient_flat_partition")
    partitioned = True

    def working_weights(self) -> list[Tensor]:
        return list(self.optimizer.bf16_groups_flat)

    def gradients(self) -> list[list[Tensor]]:
        return [[each] for each in self.optimizer.fp32_groups_gradient_flat_partition]


class Partitioned(Layout):
    """What the stages of ZeRO have in common."""

    partitioned = True

    @property
    def scale_is_dynamic(self) -> bool:
        return bool(self.optimizer.loss_scaler.dynamic)

    def configure_scaler(self, patches: Patches, window: int, lowest: float) -> None:
        patches.set(self.optimizer.loss_scaler, "scale_window", window)
        patches.set(self.optimizer.loss_scaler, "min_scale", lowest)

    def get_scale(self) -> float:
        return float(self.optimizer.loss_scaler.cur_scale)

    def set_scale(self, scale: float) -> None:
        self.optimizer.loss_scaler.cur_scale = scale

    def unscale_in_step(self, scale: float) -> None:
        self.set_scale(scale)


class Stage12(Partitioned):
    """ZeRO 1 and 2: whole half weights, and partitioned masters."""

    NEEDS = (
        *("bit16_groups_flat", "averaged_gradients", "check_grad_overflow", "has_overflow"),
        *("ipg_buckets", "params_already_reduced", "_release_ipg_buffers", "_update_scale"),
    )

    def working_weights(self) -> list[Tensor]:
        return list(self.optimizer.bit16_groups_flat)

    def gradients(self) -> list[list[Tensor]]:
        if self.optimizer.cpu_offload:
            self.optimizer._wait_for_offload_copies()
            return super().gradients()
        found = self.optimizer.averaged_gradients
        return [list(found.get(index) or ()) for index in range(len(self.working_weights()))]

    def abandon_backward(self) -> None:
        """What is left in a bucket would be reduced with the next backward's, or refused."""
        super().abandon_backward()
        optimizer = self.optimizer
        for bucket in optimizer.ipg_buckets.values():
            bucket.clear()
        optimizer.extra_large_param_to_reduce.clear()
        optimizer.params_already_reduced = [False] * len(optimizer.params_already_reduced)
        optimizer._release_ipg_buffers()

    def discard_gradients(self) -> None:
        """`zero_grad` leaves the partitions behind. A step that overflows clears them all."""
        overflows = {"check_grad_overflow": True, "has_overflow": lambda *_, **__: True}
        with replaced(self.optimizer, overflow=False, **overflows):
            type(self.optimizer).step(self.optimizer)


class Stage3(Partitioned):
    """ZeRO 3: the half weights are partitioned too, and each forward gathers them."""

    NEEDS = (
        *("fp16_partitioned_groups_flat", "fp32_partitioned_groups_flat", "averaged_gradients"),
        *("grad_partitions_flat_buffers", "_partition_all_parameters", "_pre_step"),
        "_update_scale",
    )
    communicates = True

    def masters(self) -> list[Tensor]:
        return list(self.optimizer.fp32_partitioned_groups_flat)

    def working_weights(self) -> list[Tensor]:
        return list(self.optimizer.fp16_partitioned_groups_flat)

    def gradients(self) -> list[list[Tensor]]:
        if self.optimizer.offload_optimizer:
            return super().gradients()
        found = self.optimizer.averaged_gradients
        return [list(found.get(index) or ()) for index in range(len(self.masters()))]

    def discard_gradients(self) -> None:
        self.optimizer._pre_step()
        self.optimizer.zero_grad()
        self.optimizer.averaged_gradients = {}
        self.optimizer.norm_for_param_grads = {}
        for buffer in self.optimizer.grad_partitions_flat_buffers.values():
            buffer.zero_()  # a NaN in the padding would fail every later step

    def reshard(self) -> None:
        self.optimizer._partition_all_parameters()


class Gathering:
    """The weights of an engine that does not train, which only ZeRO 3 partitions."""

    def __init__(self, engine: Any) -> None:
        self._offload = engine.optimizer
        self.communicates = is_a(self._offload, "DeepSpeedZeRoOffload")

    def reshard(self) -> None:
        if self.communicates:
            self._offload.partition_all_parameters()


def trains(engine: Any) -> bool:
    """`engine.optimizer` does not tell: in bf16 and with ZeRO, it is there in any case."""
    return engine.basic_optimizer is not None


def let_timers_restart(engine: Any, patches: Patches) -> None:
    """With "wall_clock_breakdown", a pass that raised leaves timers on, and the next asserts."""

    def start(original: Callable[[list[str]], None], names: list[str]) -> None:
        for timer in map(engine.timers, names):
            if getattr(timer, "started_", False):
                timer.reset()
        original(names)

    patches.wrap(engine, "_start_timers", start)


_LAYOUTS = {
    "FP16_UnfusedOptimizer": Unfused,
    "FP16_Optimizer": Fused,
    "BF16_Optimizer": Bf16,
    "DeepSpeedZeroOptimizer": Stage12,
    "DeepSpeedZeroOptimizer_Stage3": Stage3,
}


def layout_of(engine: Any) -> Layout:
    """Refuse, with the setting to change, whatever could be protected only by half."""
    zero = engine.config.get("zero_optimization", {})
    offloads = [
        (zero.get(f"offload_{each}") or {}).get("device") for each in ("optimizer", "param")
    ]
    kind = type(engine.optimizer).__name__
    known = kind in _LAYOUTS or isinstance(engine.optimizer, torch.optim.Optimizer)
    refused = {
        "pipeline parallelism. Use ZeRO alone": is_a(engine, "PipelineEngine"),
        "model parallelism. Use ZeRO alone": engine.mpu is not None,
        "DeepSpeed's MoE layers. Use ZeRO alone": engine.has_moe_layers,
        'NVMe offload. Set its "device" to "cpu"': "nvme" in offloads,
        'parameter offload. Remove "offload_param"': offloads[1] not in (None, "none"),
        '1-bit optimizers. Change "optimizer"': ".onebit"
        in type(engine.basic_optimizer).__module__,
        'ZenFlow. Remove "zenflow"': zero.get("zenflow"),
        'hpZ. Remove "zero_hpz_partition_size"': zero.get("zero_hpz_partition_size", 1) > 1,
        'DeepCompile. Remove "deepcompile"': engine.is_deepcompile_enabled(),
        'unmanaged accumulation. Remove "managed_gradient_accumulation"': (
            not engine.managed_gradient_accumulation()
        ),
        f"an engine whose optimizer is {kind}. Give it a torch optimizer": not known,
    }
    for what, applies in refused.items():
        if applies:
            raise SettingsError(f"protect() does not support {what}.")
    return _LAYOUTS.get(kind, Layout)(engine)


@contextmanager
def as_boundary(engine: Any, is_boundary: bool) -> Iterator[None]:
    """Have a replayed backward reduce the gradients if, and only if, the first one did."""
    with replaced(engine, _is_gradient_accumulation_boundary=is_boundary, losses=None):
        yield
