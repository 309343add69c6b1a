"""What a snapshot holds, and how one rank's part of it is written and read. See docs/formats.md."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from precision_plugin.base import meshes, nested
from precision_plugin.base.parallel import Shard, local
from precision_plugin.errors import SettingsError
from precision_plugin.replay import generators
from precision_plugin.reporting.incidents import logger
from precision_plugin.rollback.copies import HostCopy, Source, rebuilt
from precision_plugin.rollback.guard_state import GuardState
from precision_plugin.rollback.training_state import TrainingState

_STATE = "state.pt"


class Resumed(NamedTuple):
    """What is left to do after a checkpoint has been loaded."""

    guard: GuardState
    generators_at_step: dict[str, Any] | None
    """As they were when the step began. They have been set to the end of the step before it."""
    other_options: str | None
    """How the optimizer that wrote it was made differently from ours."""


def contents(
    state: TrainingState,
    guard: GuardState,
    frozen: Mapping[str, int],
    with_schedulers: bool,
    generators_after_step: dict[str, Any] | None,
) -> dict[str, Any]:
    """Return the live state, with all else that a new process needs in order to go on."""
    return state.live() | {
        "schedulers": [each.state_dict() for each in state.schedulers] if with_schedulers else None,
        "generators": generators.get_states(state.tree.devices),
        "generators_after_step": generators_after_step,
        "guard": guard.to_dict(),
        "outline": _outline(state),
        "options": _options(state),
        "frozen": frozen,
        "meshes": _meshes(state),
    }


def write_part(copy: HostCopy, folder: Path) -> None:
    shards = {path: place.shard for path, place in copy.places.items() if place.shard}

    def stub_if_sharded(path: str, tensor: Tensor) -> Tensor:
        return tensor.new_empty(shards[path].shape, device="meta") if path in shards else tensor

    stored = rebuilt(copy.value, "", stub_if_sharded)
    stored["on_device"] = [p for p, place in copy.places.items() if place.device.type != "cpu"]
    for key in ("generators", "generators_after_step"):
        stored[key] = tree_map(_without_arrays, stored[key])
    with (folder / _STATE).open("wb") as file:
        torch.save(tree_map(_without_numpy_scalars, stored), file)
    if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(folder / _STATE):
        raise ValueError(
            f"a state_dict holds {', '.join(unsafe)}, which resume() would refuse to unpickle. "
            "Return tensors, numbers, strings, lists and dicts, or allow the class with "
            "torch.serialization.add_safe_globals."
        )
    if shards:
        from precision_plugin.rollback.shards import write

        write(folder / "shards", dict(nested.named(copy.value)), shards)


def resume(parts: Sequence[Path], state: TrainingState) -> Resumed:
    """Load a checkpoint that has been verified, or refuse it and change nothing."""
    ranks, where = state.ranks, parts[0].parent
    same_ranks = len(parts) == ranks.size
    stored = _load(parts[ranks.rank if same_ranks else 0])
    if stored.get("meshes", []) != _meshes(state):
        same_ranks, stored = False, _load(parts[0])
    guard = GuardState.from_dict(stored["guard"])
    if (difference := ranks.first(_difference(stored["outline"], _outline(state)))) is not None:
        raise SettingsError(f"{where} is not a checkpoint of this model: {difference}.")
    guard.check_against(state.tree)
    copy = _for_this_rank(stored, _held_by_others(stored, parts), parts, state)

    state.thaw(list(stored["model"]))
    other_options = _difference(stored.get("options", _options(state)), _options(state))
    state.restore(copy, keep=())
    for scheduler, saved in zip(
        state.schedulers, copy.rebuild("schedulers", {}) or (), strict=False
    ):
        scheduler.load_state_dict(saved)
    at_step = copy.rebuild("generators", {}) if same_ranks else None
    if at_step is not None:
        earlier = stored.get("generators_after_step") and copy.rebuild("generators_after_step", {})
        generators.set_states(state.tree.devices, earlier or at_step)
    frozen = state.frozen_checksums()
    if changed := [
        name for name in frozen if stored["frozen"].get(name) not in (None, frozen[name])
    ]:
        logger.warning(
            "%d frozen weights, such as %s, are not what they were when %s was written.\n"
            "  Frozen weights are not saved. Load them as you did then.",
            *(len(changed), changed[0], where),
        )
    return Resumed(guard, at_step, other_options)


def go_back_to(parts: Sequence[Path], state: TrainingState) -> None:
    """Load one of this run that has been verified, as a rollback does."""
    stored = _load(parts[state.ranks.rank if len(parts) == state.ranks.size else 0])
    state.restore(_for_this_rank(stored, _held_by_others(stored, parts), parts, state))


def _meshes(state: TrainingState) -> list[list[int]]:
    """Ranks that split a layer must draw alike, so generators fit only the mesh that saved them."""
    tree = state.tree
    return meshes.layout_of(tree.parameters.values()) if tree.wrappers.splits_layers else []


def _load(part: Path) -> Any:
    return torch.load(part / _STATE, weights_only=True, mmap=True)


def _held_by_others(stored: Any, parts: Sequence[Path]) -> dict[str, Tensor]:
    """Find the tensors that one rank wrote for all. A file is mapped, and not read."""
    missing = {path for path, tensor in nested.named(stored) if tensor.is_meta}
    found: dict[str, Tensor] = {}
    for part in parts:
        if len(found) < len(missing):
            found |= {p: t for p, t in nested.named(_load(part)) if p in missing and not t.is_meta}
    return found


def _for_this_rank(
    stored: Any, others: Mapping[str, Tensor], parts: Sequence[Path], state: TrainingState
) -> HostCopy:
    """Fetch what is stored elsewhere, and cut each tensor as the live one is cut."""
    models, on_device = _models_by_path(state), set(stored["on_device"])
    places: dict[str, Source] = {}
    wanted: dict[str, Tensor] = {}
    offsets: dict[str, torch.Size] = {}

    def piece_of(path: str, tensor: Tensor) -> Tensor:
        tensor = others.get(path, tensor)
        like = models.get(path, models.get(path.rpartition("/")[0]))
        shard = Shard.of(like) if like is not None and like.shape == tensor.shape else None
        elsewhere = state.tree.device if like is None else like.device
        places[path] = Source(
            elsewhere if shard or path in on_device else torch.device("cpu"), shard
        )
        at = shard.offsets if shard else torch.Size([0] * tensor.ndim)
        shape = local(like).shape if shard and like is not None else tensor.shape
        if tensor.is_meta:
            wanted[path], offsets[path] = tensor.new_empty(shape, device="cpu"), at
            return wanted[path]
        return (
            tensor[tuple(slice(a, a + n) for a, n in zip(at, shape, strict=True))]
            if shard
            else tensor
        )

    value = rebuilt(stored, "", piece_of)
    if wanted:
        from precision_plugin.rollback.shards import read

        read([part / "shards" for part in parts], wanted, offsets)
    return HostCopy(value, places, state.ranks)


def _models_by_path(state: TrainingState) -> dict[str, Tensor]:
    """Map paths to the live tensors that show their layout. An optimizer's follow its weights."""
    found = dict(nested.named(state.live() | {"model": state.frozen | state.weights()}))
    for number, optimizer in enumerate(state.optimizers):
        weights = [p for group in optimizer.param_groups for p in group["params"]]
        found |= {f"optimizers/{number}/state/{index}": p for index, p in enumerate(weights)}
    return found


def _outline(state: TrainingState) -> dict[str, str]:
    """Describe the parts of a run. A checkpoint fits only a run with the same outline."""
    outline = {
        f"the weight {name}": "lazy" if torch.nn.parameter.is_lazy(p) else _as_text(p.shape)
        for name, p in (state.trained | state.frozen).items()
    }
    for number, each in enumerate(state.optimizers):
        sizes = [len(group["params"]) for group in each.param_groups]
        outline[f"optimizer {number}"] = f"{type(each).__name__} with groups of {sizes}"
    outline |= {f"scheduler {n}": type(each).__name__ for n, each in enumerate(state.schedulers)}
    return outline | {f"the object {label!r}": "registered" for label in state.registered}


@functools.cache
def _as_text(shape: torch.Size) -> str:
    return str(list(shape))


def _options(state: TrainingState) -> dict[str, str]:
    """Describe the numbers that the optimizers were made with, which no schedule changes."""
    options = {}
    for number, each in enumerate(state.optimizers):
        for key in ("lr", "momentum", "betas", "eps", "weight_decay"):
            if isinstance(value := getattr(each, "defaults", {}).get(key), int | float | tuple):
                figures = value if isinstance(value, tuple) else (value,)
                text = ", ".join(f"{x:g}" for x in figures if isinstance(x, int | float))
                options[f"the {key} of optimizer {number}"] = text
    return options


def _difference(saved: Mapping[str, str], live: Mapping[str, str]) -> str | None:
    for part in sorted({*saved, *live}, key=lambda name: (not name.startswith("the weight"), name)):
        if (then := saved.get(part, "absent")) != (now := live.get(part, "absent")):
            return f"{part} is {then} there, and {now} here"
    return None


def _without_arrays(leaf: Any) -> Any:
    return leaf.tolist() if type(leaf).__module__ == "numpy" else leaf


def _without_numpy_scalars(leaf: Any) -> Any:
    """A schedule written with NumPy leaves one in the learning rate."""
    return _without_arrays(leaf) if getattr(leaf, "ndim", None) == 0 else leaf
