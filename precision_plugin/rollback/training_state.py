"""Everything that training changes: how to check it, and how to put it back."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from operator import attrgetter, is_
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor, nn
from torch.optim import SGD, Optimizer

from precision_plugin.base import nested
from precision_plugin.base.meshes import cut_like
from precision_plugin.base.model import ModelTree
from precision_plugin.base.parallel import is_a, local, pieces
from precision_plugin.base.ranks import Ranks
from precision_plugin.numerics import gradients
from precision_plugin.numerics.finite import can_overflow, checksum, is_plain, largest, non_finite
from precision_plugin.replay.undo import capture_rng, overwrite
from precision_plugin.rollback import optimizer_states
from precision_plugin.rollback.buffers import BufferWrites
from precision_plugin.rollback.copies import HostCopy

SCHEDULED = ("lr", "initial_lr", "momentum", "betas", "weight_decay")
"""Options that a schedule sets. It follows the step counter, which a rollback does not rewind."""


@runtime_checkable
class Stateful(Protocol):
    """Anything that can be saved and loaded, such as a scheduler or an EMA."""

    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> Any: ...


_requires_grad = attrgetter("requires_grad")


def _are_the_same(first: list[Tensor], second: list[Tensor]) -> bool:
    return first is second or (len(first) == len(second) and all(map(is_, first, second)))


class TrainingState:
    """Trained weights, buffers, optimizers and registered objects. Frozen weights are left out.

    A framework that keeps these, or the gradients, in places of its own has a subclass.
    """

    needs_autocast = True
    """False where the framework has made the whole model half."""

    def __init__(self, tree: ModelTree, ranks: Ranks) -> None:
        self.tree, self.ranks = tree, ranks
        self.optimizers: list[Optimizer] = []
        self.registered: dict[str, Stateful] = {}
        self.found: dict[str, Stateful] = {}
        """Copies of the weights, such as an EMA, among what the framework checkpoints."""
        self.schedulers: list[Any] = []
        """They are saved and resumed, but not rolled back."""
        self.trained: dict[str, Tensor] = {}
        """Every weight that has needed a gradient, or has changed. A GAN freezes each half."""
        self.frozen: dict[str, Tensor] = {}
        self.only_device: torch.device | None = None
        """The device of the trained weights, if they are all on one."""
        self.checksums: dict[str, int] = {}
        """Those of the frozen weights, at the latest call of `frozen_checksums`."""
        self.buffer_writes = BufferWrites()
        self.outsiders: list[Tensor] = []
        """The trained weights that no optimizer holds."""
        self._listed: list[Tensor] = []
        """What the optimizers held when they were last looked at, which the next two are from."""
        self._unique: list[Tensor] = []
        self._in_model_order: list[Tensor] | None = None
        self._scanned: list[Tensor] = []
        """What they held at the last `rescan`."""
        self._scanned_groups: list[list[list[Tensor]]] = []
        self._exempt: set[str] = set()
        self._seen: set[str] = set()

    @property
    def objects(self) -> dict[str, Stateful]:
        """All that goes back along with the weights and the optimizers."""
        return self.found | self.registered

    def optimized(self) -> list[Tensor]:
        """Return the weights whose gradients are about to be used. Do not edit the list."""
        listed: list[Tensor] = []
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                listed += group["params"]
        if not _are_the_same(listed, self._listed):
            self._listed, self._in_model_order = listed, None
            self._unique = list({id(p): p for p in listed}.values())  # a tensor is slow to hash
        return self._unique or list(self.trained.values())

    def in_model_order(self) -> list[Tensor]:
        """Return them as `model.parameters()` would. The last bits of a norm depend on that."""
        optimized = self.optimized()
        if self._in_model_order is None:
            ids = set(map(id, optimized))
            self._in_model_order = [weight for weight in self.trained.values() if id(weight) in ids]
        return self._in_model_order

    def visible(self) -> list[Tensor]:
        """Return the weights whose gradients the user can see, and so must find unscaled."""
        return self.optimized()

    def measured(self) -> Sequence[gradients.HasGradient]:
        """Return whatever has, as its `grad`, the gradients that must be finite."""
        return self.optimized()

    def named_gradients(self) -> Iterator[tuple[str, gradients.GradientShard]]:
        """Yield this rank's piece of the gradient of each weight that is about to be updated."""
        optimized = set(self.optimized())
        for name, weight in self.trained.items():
            if weight in optimized and (grad := weight.grad) is not None:
                grad = cut_like(grad, weight)
                yield name, gradients.GradientShard(local(grad), pieces(grad))

    def backpropagator(self, replaying: bool) -> Callable[..., object]:
        """Return what backpropagates the scaled loss of the present micro-batch."""
        return Tensor.backward

    def discard_gradients(self) -> None:
        gradients.discard(self.trained.values())
        self.tree.wrappers.discard_gradients()

    @property
    def gradients_survive_replays(self) -> bool:
        """DeepSpeed and FSDP hold gradients in places from which they cannot be set aside."""
        return bool(self.visible()) and not self.tree.wrappers.fsdp

    @property
    def has_sharded_optimizer(self) -> bool:
        """Whether one has no `state_dict` until the ranks have gathered it."""
        return any(is_a(each, "ZeroRedundancyOptimizer") for each in self.optimizers)

    def has_grown(self) -> bool:
        """Whether a weight was unfrozen, or given to an optimizer, since the last scan."""
        self.optimized()
        unfrozen = any(map(_requires_grad, self.frozen.values()))
        return unfrozen or not _are_the_same(self._listed, self._scanned)

    def has_only_gained(self) -> bool:
        """Whether each group still begins with what it held then, so that an earlier state fits."""
        before, now = self._scanned_groups, self._groups()
        return len(before) == len(now) and all(
            len(old) <= len(new)
            and all(_are_the_same(a, b[: len(a)]) for a, b in zip(old, new, strict=False))
            for old, new in zip(before, now, strict=True)
        )

    def rescan(self) -> None:
        self._scanned_groups = self._groups()
        weights = dict(self.tree.parameters)
        inside = set(weights.values())
        outside = (p for p in self.optimized() if p not in inside)
        weights |= {f"optimizer.params[{index}]": p for index, p in enumerate(outside)}
        known = set(self.trained.values())
        self.trained = {name: p for name, p in weights.items() if p.requires_grad or p in known}
        self.frozen = {name: p for name, p in weights.items() if name not in self.trained}
        held = set(map(id, self.optimized()))
        self.outsiders = [p for p in self.trained.values() if id(p) not in held]
        self._scanned, self._in_model_order, self.checksums = self._listed, None, {}
        devices = {p.device for p in self.trained.values()}
        self.only_device = devices.pop() if len(devices) == 1 else None

    def thaw(self, names: list[str]) -> None:
        self.trained |= {name: self.frozen.pop(name) for name in names if name in self.frozen}
        self._in_model_order = None

    def frozen_checksums(self) -> dict[str, int]:
        """Also count as trained any that changed since the last call, as a teacher's do."""
        floats = {n: p for n, p in self.frozen.items() if can_overflow(p) and is_plain(local(p))}
        own = {name: checksum(local(p)) * pieces(p) for name, p in floats.items()}
        everyone = self.ranks.gather(own)
        sums = {name: sum(each.get(name, 0) for each in everyone) // len(everyone) for name in own}
        self.thaw([name for name in sums if self.checksums.get(name, sums[name]) != sums[name]])
        self.checksums = {name: value for name, value in sums.items() if name in self.frozen}
        return self.checksums

    @property
    def checked(self) -> bool:
        return bool(self._seen)

    def find_nonfinite(self) -> tuple[str | None, list[str]]:
        """Return a weight or moment that has become non-finite on this rank, and spoilt buffers.

        A mask or an observer's minimum is infinite on purpose. So what was non-finite when first
        seen is exempt, unless it is a NaN in a trained weight.
        """
        weights = self.weights()
        moments, buffers = self._optimizer_tensors(), self.buffers_by_path()
        named = {n: t for n, t in weights.items() if n in self.trained} | moments | buffers
        for label, each in self.objects.items():
            tensors = nested.named(each.state_dict(), label)
            named |= {n: t for n, t in tensors if f"registered/{n}" not in buffers}
        named = {name: local(tensor) for name, tensor in named.items() if name not in self._exempt}
        bad = non_finite(named)
        for name in bad:
            fresh = name not in self._seen and name not in moments
            if fresh and not (name in self.trained and named[name].isnan().any()):
                self._exempt.add(name)
        self._seen.update(named)
        bad = [name for name in bad if name not in self._exempt]
        spoilt = [path for path in bad if path in buffers and self._is_spoilt(path, named[path])]
        return next((name for name in bad if name not in buffers), None), spoilt

    def _is_spoilt(self, path: str, buffer: Tensor) -> bool:
        """A NaN is damage unless the user put it there. Only in a statistic is +inf damage too."""
        name, writes = path.removeprefix("model/"), self.buffer_writes
        if writes.is_statistic(name):
            return bool((buffer.isnan() | (buffer == math.inf)).any())
        return not writes.was_set_between_steps(name) and bool(buffer.isnan().any())

    def largest_weight(self) -> float:
        weights = [local(p) for name, p in self.trained.items() if name not in self._exempt]
        return max(self.ranks.gather(largest(filter(can_overflow, weights))))

    def weights(self) -> dict[str, Tensor]:
        named = (self.trained | self.tree.buffers()).items()
        return {n: t for n, t in named if not (torch.nn.parameter.is_lazy(t) or t.is_meta)}

    def kept_exactly(self) -> dict[str, Tensor]:
        """Return the tensors that a framework's save and load leave bit for bit as they were.

        torch's optimizers cast what they load to the dtype of its weight.
        """
        weights = {name: p for name, p in self.weights().items() if name in self.trained}
        return weights | self._optimizer_tensors(in_own_dtype=True)

    def live(self) -> dict[str, Any]:
        """Return the state as plain data. Its tensors are the ones in use, not copies."""
        return {
            "model": self.weights(),
            "optimizers": [optimizer.state_dict() for optimizer in self.optimizers],
            "registered": self._registered_states(),
        }

    def moments_to_come(self) -> dict[str, int]:
        """Estimate, for each weight, how many tensors like it the optimizers have yet to make."""
        counts = {
            weight: bool(group["momentum"]) if isinstance(optimizer, SGD) else 2
            for optimizer in self.optimizers
            for group in optimizer.param_groups
            for weight in group["params"]
            if weight not in optimizer.state
        }
        return {name: counts.get(weight, 0) for name, weight in self.trained.items()}

    @torch.inference_mode(False)
    def restore(self, saved: HostCopy, keep: tuple[str, ...] = SCHEDULED) -> None:
        """Put back a copy of `live()`, but for the optimizer options to `keep`.

        If any are kept this is a rollback, which also keeps the buffers that the user has set.
        """
        self.tree.wrappers.reshard()
        users = self._users_buffers() if keep else {}
        saved.copy_into("model", {n: t for n, t in self.weights().items() if n not in users})
        self._restore_optimizers(saved, keep)
        self._restore_objects(saved)

    @torch.inference_mode(False)
    def put_back(self, extra: HostCopy) -> None:
        """Put back some weights or some objects, which a restore point lacks."""
        if "model" in extra.value:
            extra.copy_into("model", self.weights())
        else:
            self._restore_objects(extra)

    @contextmanager
    def loaded_by_a_framework(self) -> Iterator[None]:
        """Surround a framework's own load, which would also undo what a rollback leaves alone."""
        self.tree.wrappers.reshard()
        users = {name: t.to("cpu", copy=True) for name, t in self._users_buffers().items()}
        with torch.inference_mode(False), ExitStack() as stack:
            stack.callback(capture_rng(self.tree.devices))
            for optimizer in self.optimizers:
                stack.enter_context(optimizer_states.loading(optimizer, SCHEDULED))
                if not self.tree.wrappers.has_dtensors:  # whose readers fill the present moments
                    optimizer.state.clear()  # or the device would hold the old and the new
            yield
        self.tree.wrappers.reshard()
        weights = self.weights()
        for name, value in users.items():
            overwrite(local(weights[name]), value)

    def restore_buffers(self, saved: HostCopy, paths: Sequence[str]) -> None:
        """Put back these buffers alone. All ranks call this together."""
        buffers = self.buffers_by_path()
        for path in paths:
            overwrite(local(buffers[path]), saved.tensor(path))

    def buffers_by_path(self) -> dict[str, Tensor]:
        """The model's and the registered modules', by their paths in `live()`."""
        found = {f"model/{n}": t for n, t in self.weights().items() if n not in self.trained}
        for label, each in self.objects.items():
            if isinstance(each, nn.Module):
                buffers, saved = dict(each.named_buffers()), each.state_dict()
                found |= {f"registered/{label}/{n}": t for n, t in buffers.items() if n in saved}
        return found

    def _users_buffers(self) -> dict[str, Tensor]:
        """Return those that the user has set, or that nothing writes, unless they are spoilt."""
        buffers = {n: local(t) for n, t in self.weights().items() if n not in self.trained}
        spoilt = [name for name in non_finite(buffers) if self._is_spoilt(name, buffers[name])]
        is_users = self.buffer_writes.is_users
        return {n: t for n, t in buffers.items() if n not in spoilt and is_users(n, t)}

    def _groups(self) -> list[list[list[Tensor]]]:
        return [[list(group["params"]) for group in each.param_groups] for each in self.optimizers]

    def _restore_objects(self, saved: HostCopy) -> None:
        objects = self.objects
        for label, state in saved.rebuild("registered", spare={}).items():
            if label in objects:
                objects[label].load_state_dict(state)

    def _registered_states(self) -> dict[str, Any]:
        return {label: each.state_dict() for label, each in self.objects.items()}

    def _restore_optimizers(self, saved: HostCopy, keep: tuple[str, ...]) -> None:
        moments = [{"state": each.state_dict().get("state", {})} for each in self.optimizers]
        states = saved.rebuild("optimizers", spare=dict(nested.named(moments, "optimizers")))
        for optimizer, state in zip(self.optimizers, states, strict=True):
            with optimizer_states.loading(optimizer, keep):
                optimizer.load_state_dict(state)

    def _optimizer_tensors(self, in_own_dtype: bool = False) -> dict[str, Tensor]:
        """Return them under the names that a message uses."""
        found = {}
        for name, weight in self.trained.items():
            for optimizer in self.optimizers:
                state = optimizer.state.get(weight)
                for key, value in state.items() if type(state) is dict else [("", state)]:
                    if isinstance(value, Tensor):  # as nearly all are, and they need no walk
                        if not in_own_dtype or value.dtype == weight.dtype:
                            found[f"the optimizer's {key} for {name}"] = value
                    elif not in_own_dtype:
                        inner = nested.named(value, str(key))
                        found |= {f"the optimizer's {path} for {name}": t for path, t in inner}
        return found
