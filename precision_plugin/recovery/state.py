"""Everything that training changes: how to check it, copy it to the host, and put it back."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor
from torch.optim import Optimizer

from precision_plugin import nested
from precision_plugin.diagnosis.rewind import overwrite
from precision_plugin.model import ModelTree
from precision_plugin.numerics.finite import non_finite

SCHEDULED = ("lr", "initial_lr", "momentum", "betas", "weight_decay")
"""Options that a schedule sets. It follows the step counter, which a rollback does not rewind."""


@runtime_checkable
class Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> Any: ...


class TrainingState:
    """Trained weights, buffers, optimizers and registered objects. Frozen weights are left out."""

    def __init__(self, tree: ModelTree) -> None:
        self.tree = tree
        self.optimizers: list[Optimizer] = []
        self.registered: dict[str, Stateful] = {}
        self.trained: dict[str, Tensor] = {}
        """Every weight that has needed a gradient. A GAN freezes each half in turn."""
        self._frozen: list[Tensor] = []
        self._group_sizes: list[int] = []
        self._exempt: set[str] = set()
        self._seen: set[str] = set()

    def optimized(self) -> list[Tensor]:
        """Return the weights whose gradients are about to be used."""
        groups = [group for optimizer in self.optimizers for group in optimizer.param_groups]
        return list(dict.fromkeys(p for g in groups for p in g["params"]) or self.trained.values())

    def has_grown(self) -> bool:
        """Whether a weight was unfrozen, or given to an optimizer, since the last survey."""
        return self._sizes() != self._group_sizes or any(p.requires_grad for p in self._frozen)

    def survey(self) -> None:
        weights = dict(self.tree.parameters)
        inside = set(weights.values())
        outside = (p for p in self.optimized() if p not in inside)
        weights |= {f"optimizer.params[{index}]": p for index, p in enumerate(outside)}
        known = set(self.trained.values())
        self.trained = {name: p for name, p in weights.items() if p.requires_grad or p in known}
        self._frozen = [p for name, p in weights.items() if name not in self.trained]
        self._group_sizes = self._sizes()

    @property
    def checked(self) -> bool:
        return bool(self._seen)

    def poisoned(self) -> str | None:
        """Return the name of a tensor that has become non-finite, if there is one.

        A mask or an observer's minimum is infinite on purpose. So what was non-finite when first
        seen is exempt, unless it is a NaN in a trained weight.
        """
        weights = self.weights()
        named = weights | dict(self._optimizer_tensors())
        for label, each in self.registered.items():
            named |= {f"{label}[{i}]": t for i, t in enumerate(nested.tensors(each.state_dict()))}
        bad = non_finite(named)
        for name in bad:
            fresh = name not in self._seen and not name.startswith("the optimizer")
            if fresh and not (name in self.trained and named[name].isnan().any()):
                self._exempt.add(name)
        self._seen |= named.keys()
        return next((name for name in bad if name not in self._exempt), None)

    def weights(self) -> dict[str, Tensor]:
        named = self.trained | self.tree.buffers()
        return {name: t for name, t in named.items() if not torch.nn.parameter.is_lazy(t)}

    def capture(self) -> dict[str, Any]:
        """Return a copy in host memory, as plain data."""
        return {
            "model": to_host(self.weights()),
            "optimizers": [to_host(optimizer.state_dict()) for optimizer in self.optimizers],
            "registered": {k: to_host(each.state_dict()) for k, each in self.registered.items()},
            "devices": {
                label: [str(tensor.device) for tensor in nested.tensors(each.state_dict())]
                for label, each in self.registered.items()
            },
        }

    def restore(self, saved: Mapping[str, Any]) -> None:
        """Put back what `capture` returned. Nothing live is left sharing memory with it."""
        self.restore_weights(saved["model"])
        for optimizer, state in zip(self.optimizers, saved["optimizers"], strict=True):
            groups = optimizer.param_groups
            optimizer.load_state_dict(copy.deepcopy(state))
            for group, loaded in zip(groups, optimizer.param_groups, strict=True):
                group.update({k: value for k, value in loaded.items() if k not in SCHEDULED})
            optimizer.param_groups = groups  # others may hold these very dicts
        for label, state in saved["registered"].items():
            self.registered[label].load_state_dict(_to_devices(state, saved["devices"][label]))

    def restore_weights(self, saved: Mapping[str, Tensor]) -> None:
        for name, tensor in self.weights().items():
            if name in saved and tensor.layout == torch.strided:
                overwrite(tensor, saved[name])

    def _sizes(self) -> list[int]:
        return [len(g["params"]) for optimizer in self.optimizers for g in optimizer.param_groups]

    def _optimizer_tensors(self) -> Iterator[tuple[str, Tensor]]:
        for name, weight in self.trained.items():
            for optimizer in self.optimizers:
                for key, value in optimizer.state.get(weight, {}).items():
                    if isinstance(value, Tensor):
                        yield f"the optimizer's {key} for {name}", value


def to_host(value: Any) -> Any:
    """Deep-copy `value`, with its tensors in host memory and none duplicated on a device."""
    copies = {id(t): t.detach().to("cpu", copy=True) for t in nested.tensors(value)}
    return copy.deepcopy(value, copies)


def _to_devices(value: Any, devices: list[str]) -> Any:
    pairs = zip(nested.tensors(value), devices, strict=True)
    return copy.deepcopy(value, {id(t): t.to(device, copy=True) for t, device in pairs})
