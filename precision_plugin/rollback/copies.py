"""A copy of some nested state on the host, of which each rank holds only its part."""

import copy
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import compress
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from precision_plugin.base import meshes, nested
from precision_plugin.base.parallel import Shard, is_sharded, local
from precision_plugin.base.ranks import Ranks
from precision_plugin.numerics.finite import checksum, is_plain
from precision_plugin.replay.undo import overwrite
from precision_plugin.rollback.memory import Allocator, in_memory
from precision_plugin.rollback.transfer import Transfer

_SMALLEST_SHARED = 64
_CONSTANTS = frozenset({int, float, bool, str, type(None)})


class Source(NamedTuple):
    """Where a tensor came from."""

    device: torch.device
    shard: Shard | None = None
    keeper: int | None = None
    """If it is the same on every rank, the one rank that holds it."""

    def is_held_by(self, rank: int) -> bool:
        return self.keeper in (None, rank)


def places_of(tensors: Mapping[str, Tensor], ranks: Ranks) -> dict[str, Source]:
    """Return the place of each path. A tensor that has several paths has one keeper."""
    keepers = _keepers(tensors, ranks) if ranks.size > 1 else {}
    whole = functools.cache(Source)  # thousands of tensors have one of a few places
    return {
        path: Source(t.device, Shard.of(t))
        if is_sharded(t)
        else whole(t.device, None, keepers.get(id(t)))
        for path, t in tensors.items()
    }


def _keepers(tensors: Mapping[str, Tensor], ranks: Ranks) -> dict[int, int]:
    """Choose a rank for each tensor that all of them have, by its id.

    What the ranks share is found by looking, so it does not matter how they keep in step.
    """
    first_paths: dict[int, str] = {}
    marks = {
        path: (t.shape, t.stride(), t.dtype, checksum(t))
        for path, t in tensors.items()
        if first_paths.setdefault(id(t), path) == path
        if is_plain(t) and t.is_floating_point() and t.numel() >= _SMALLEST_SHARED
    }
    leader = ranks.broadcast_object(marks)
    same = ranks.everywhere([marks.get(path) == mark for path, mark in leader.items()])
    shared = {path: tensors[path].nbytes for path in compress(leader, same)}
    return {id(tensors[path]): rank for path, rank in _deal_out(shared, ranks.size).items()}


def _deal_out(sizes: Mapping[str, int], ranks: int) -> dict[str, int]:
    """Give each tensor to the rank that has least. The weights stay together, on rank 0."""
    loads, keepers = [0] * ranks, {}
    for path, size in sizes.items():
        keepers[path] = 0 if path.startswith("model/") else loads.index(min(loads))
        loads[keepers[path]] += size
    return keepers


@dataclass(frozen=True)
class HostCopy:
    """Nested state whose tensors have been copied to the host."""

    value: dict[str, Any]
    """Has this rank's piece of a sharded tensor, and a meta tensor for one that another holds."""
    places: Mapping[str, Source]
    ranks: Ranks
    transfer: Transfer = field(default_factory=Transfer)
    rooms: Mapping[str, Tensor] = field(default_factory=dict)
    """The plain tensors of `value`, each under one path, for the next copy to fill again."""

    @classmethod
    def take(
        cls,
        live: dict[str, Any],
        ranks: Ranks,
        allocate: Allocator,
        reuse: Self | None = None,
        can_wait: Collection[Tensor] = (),
    ) -> Self:
        """Copy `live`, into the memory of `reuse` where it fits. An OSError is raised on all.

        If the copies of any tensors `can_wait`, wait for `transfer` before changing them or using
        the copy.
        """
        tensors = tensors_by_path(live)
        places, transfer = places_of(tensors, ranks), Transfer()
        ids_that_can_wait = set(map(id, can_wait))
        sums = {id(t): meshes.summed(t) for t in tensors.values() if meshes.is_partial(t)}
        old, rooms = dict(reuse.rooms) if reuse else {}, {}

        def to_host(path: str, tensor: Tensor) -> Tensor:
            piece = local(sums.get(id(tensor), tensor))
            if not places[path].is_held_by(ranks.rank):
                return torch.empty_like(piece, device="meta")
            if not is_plain(piece):
                piece = piece.detach()
                return piece.clone() if piece.is_meta else piece.to("cpu", copy=True)
            room = old.pop(path, None)
            if room is None or room.shape != piece.shape or room.dtype != piece.dtype:
                room = allocate(piece)
            rooms[path] = room
            transfer.add(room, piece, id(tensor) in ids_that_can_wait)
            return room

        value, failure = {}, None
        try:
            with torch.inference_mode(False), torch.no_grad():
                copies: dict[int, Any] = {}
                for path, tensor in tensors.items():
                    if id(tensor) not in copies:
                        copies[id(tensor)] = to_host(path, tensor)
                transfer.start()
                value = _deep_copy(live, copies)
        except OSError as error:
            failure = str(error)
        if (failure := ranks.first(failure)) is not None:
            raise OSError(failure)
        if not can_wait:
            transfer.wait()
        return cls(value, places, ranks, transfer, rooms)

    def pieces(self, key: str) -> Iterator[tuple[str, Tensor]]:
        """Yield this rank's piece of each tensor in a flat section, on the host."""
        for name, held in self.value[key].items():
            yield name, self._fetch(f"{key}/{name}", held)

    def copy_into(self, key: str, live: Mapping[str, Tensor]) -> None:
        """Overwrite the tensors that have a namesake in a flat section."""
        for name, piece in self.pieces(key):
            if name in live and live[name].layout == torch.strided:
                overwrite(local(live[name]), meshes.term_of(live[name], piece))

    def rebuild(self, key: str, spare: Mapping[str, Tensor]) -> Any:
        """Return a section as it was, sharing no memory with this copy.

        The `spare` tensors, by path, are filled in place of new ones, to save room on the device.
        """

        def to_device(path: str, held: Tensor) -> Tensor:
            piece, place = self._fetch(path, held), self.places[path]
            if path in spare and _fits(local(spare[path]), piece):
                overwrite(local(spare[path]), meshes.term_of(spare[path], piece))
                return spare[path]
            piece = piece.to(place.device, copy=True)
            return place.shard.around(piece) if place.shard else piece

        return rebuilt(self.value[key], key, to_device)

    def tensor(self, path: str) -> Tensor:
        """Return this rank's piece of one tensor, on the host."""
        return self._fetch(path, tensors_by_path(self.value)[path])

    def _fetch(self, path: str, held: Tensor) -> Tensor:
        if (keeper := self.places[path].keeper) is not None:
            held = in_memory(held) if held.is_meta else held
            self.ranks.broadcast(held, keeper)
        return held


def rebuilt(value: Any, path: str, convert: Callable[[str, Tensor], Tensor]) -> Any:
    """Deep-copy `value`, with `convert` making each tensor's copy."""
    return _deep_copy(value, {id(t): convert(p, t) for p, t in nested.named(value, path)})


def tensors_by_path(state: Mapping[Any, Any]) -> dict[str, Tensor]:
    """Return `dict(nested.named(state))`, without a generator for each level of each tensor."""
    found: dict[str, Tensor] = {}
    _collect(state.items(), "", found)
    return found


def _collect(items: Iterable[tuple[Any, Any]], prefix: str, found: dict[str, Tensor]) -> None:
    for key, member in items:
        if type(member) in _CONSTANTS:
            continue
        if isinstance(member, Tensor):
            found[f"{prefix}{key}"] = member
        elif type(member) is dict:
            _collect(member.items(), f"{prefix}{key}/", found)
        elif not _is_flat_sequence(member):
            _collect(nested.items(member), f"{prefix}{key}/", found)


def _deep_copy(value: Any, copies: dict[int, Any]) -> Any:
    """Do as `copy.deepcopy(value, copies)`, which is slow on plain containers of constants."""
    if id(value) in copies:
        return copies[id(value)]
    if type(value) is dict and _CONSTANTS.issuperset(map(type, value)):
        made: Any = {
            key: member if type(member) in _CONSTANTS else _deep_copy(member, copies)
            for key, member in value.items()
        }
    elif _is_flat_sequence(value):
        made = value[:]
    elif type(value) in (list, tuple):
        made = type(value)([_deep_copy(member, copies) for member in value])
    else:
        return copy.deepcopy(value, copies)
    copies[id(value)] = made
    return made


def _is_flat_sequence(value: Any) -> bool:
    """Whether it holds only constants, as the state of Python's generator does: 625 of them."""
    return type(value) in (list, tuple) and _CONSTANTS.issuperset(map(type, value))


def _fits(room: Tensor, piece: Tensor) -> bool:
    alike = (room.shape, room.dtype) == (piece.shape, piece.dtype)
    return alike and is_plain(room) and is_plain(piece)
