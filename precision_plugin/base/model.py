"""The user's models as one tree of named modules."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from precision_plugin.base.parallel import Sharding, Wrappers
from precision_plugin.errors import SettingsError

ROOT = ""
"""The name of the top module, and of the user's code around it (a loss, a `training_step`)."""

Models = nn.Module | Mapping[str, nn.Module]


def parent_of(name: str) -> str:
    return name.rpartition(".")[0]


def lineage(name: str) -> list[str]:
    """Return `name` and then each of its ancestors, ending with the root."""
    return [name, *lineage(parent_of(name))] if name != ROOT else [ROOT]


def join(parent: str, child: str) -> str:
    return f"{parent}.{child}" if parent != ROOT else child


def unwrap(module: nn.Module) -> nn.Module:
    """See through DDP and `torch.compile`, so that names do not depend on them."""
    if isinstance(module, DistributedDataParallel):
        return unwrap(module.module)
    compiled = module._modules.get("_orig_mod")
    return module if compiled is None else unwrap(compiled)


class ModuleNames(Mapping[nn.Module, str]):
    """The first name of each module, by identity: a torchmetrics metric hashes its state."""

    def __init__(self, named: Iterable[tuple[str, nn.Module]]) -> None:
        self._names: dict[int, str] = {}
        self._modules: list[nn.Module] = []
        for name, module in named:
            if id(module) not in self._names:
                self._names[id(module)] = name
                self._modules.append(module)

    def __getitem__(self, module: nn.Module) -> str:
        return self._names[id(module)]

    def __contains__(self, module: object) -> bool:
        return id(module) in self._names

    def __iter__(self) -> Iterator[nn.Module]:
        return iter(self._modules)

    def __len__(self) -> int:
        return len(self._modules)

    def __reduce__(self) -> tuple[type, tuple[list[tuple[str, nn.Module]]]]:
        return type(self), ([(name, module) for module, name in self.items()],)


class ModelTree:
    """Names the modules of one model or of several."""

    def __init__(self, models: Models) -> None:
        named = {ROOT: models} if isinstance(models, nn.Module) else models
        if not (
            isinstance(named, Mapping)
            and named
            and all(isinstance(k, str) and isinstance(m, nn.Module) for k, m in named.items())
            and not any("." in name for name in named)
        ):
            raise SettingsError(
                "The model must be an nn.Module, or a dict of them under names with no dot, "
                f"such as {{'unet': unet, 'vae': vae}}. Got {type(models).__name__}."
            )
        self.roots = dict(named)
        self.auxiliaries: dict[str, nn.Module] = {}
        """Models that are used but not trained, such as a reference. Their modules can be promoted,
        but their weights and buffers are no part of the run's state."""
        self.set_outer((), {})

    @property
    def tops(self) -> dict[str, nn.Module]:
        return self.roots | self.auxiliaries

    def set_outer(
        self, wrappers: Sequence[nn.Module], sharding: Mapping[nn.Module, Sharding]
    ) -> None:
        """Say what a framework has put around the roots, such as DDP or a DeepSpeed engine."""
        self._outer, self._sharding = wrappers, sharding
        self.refresh()

    def refresh(self) -> None:
        """Read the tree again. Walking a large model is too slow to do on every step."""
        self.wrappers = Wrappers(self.with_wrappers(), self._sharding)
        self.wrappers.reshard()
        self.aliases = dict(pair for root in self.tops.items() for pair in _walk(*root))
        """Every module under every name that it has."""
        self.names = ModuleNames(self.aliases.items())
        """The first name of each module, which is the one that we report and save."""
        self.modules = {name: module for module, name in self.names.items()}
        self._subtrees: dict[nn.Module, list[nn.Module]] = {}
        self._wrappers_in: dict[nn.Module, Wrappers] = {}
        self.parameters = dict(self._named("_parameters"))
        tensors = [*self.parameters.values(), *self.buffers().values()]
        stored_on = [tensor.device for tensor in tensors if not tensor.is_meta]
        self.devices = list(dict.fromkeys([*stored_on, *self.wrappers.compute_devices]))
        self.device = next((d for d in self.devices if d.type != "cpu"), torch.device("cpu"))
        """The device that decides the kind of autocast. A model may span several."""

    def with_wrappers(self) -> Iterator[nn.Module]:
        """Yield every module, and those that a framework or `torch.compile` put around them."""
        return (each for top in (*self._outer, *self.tops.values()) for each in top.modules())

    def buffers(self) -> dict[str, Tensor]:
        """Look buffers up anew, since a forward may replace them."""
        return dict(self._named("_buffers"))

    def children(self, name: str) -> list[str]:
        return [other for other in self.modules if other != ROOT and parent_of(other) == name]

    def subtree(self, module: nn.Module) -> list[nn.Module]:
        """Return `module` and its descendants, with any DDP and `torch.compile` wrappers."""
        if module not in self._subtrees:
            self._subtrees[module] = list(module.modules())
        return self._subtrees[module]

    def wrappers_in(self, module: nn.Module) -> Wrappers:
        if module not in self._wrappers_in:
            self._wrappers_in[module] = Wrappers(self.subtree(module), self._sharding)
        return self._wrappers_in[module]

    def _named(self, kind: str) -> Iterator[tuple[str, Tensor]]:
        seen = set()
        for name, module in self.modules.items():
            if name.partition(".")[0] in self.auxiliaries:
                continue
            for key, tensor in getattr(module, kind).items():
                if tensor is not None and id(tensor) not in seen:
                    seen.add(id(tensor))
                    yield join(name, key), tensor


def _walk(name: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    module = unwrap(module)
    yield name, module
    for key, child in module._modules.items():
        if child is not None:
            yield from _walk(join(name, key), child)
