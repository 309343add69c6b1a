"""A copy of some nested state on the host, of which each rank holds only its part."""

import copy
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import compress
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from precision_plugin.base import nested
from precision_plugin.base.parallel import Shard, local
from precision_plugin.base.ranks import Ranks
from precision_plugin.numerics.finite import checksum, is_plain
from precision_plugin.replay.undo import overwrite
from precision_plugin.rollback.memory import Allocator, in_memory
from precision_plugin.rollback.transfer import Transfer

_SMALLEST_SHARED = 64


class Place(NamedTuple):
    """Where a tensor came from."""

    device: torch.device
    shard: Shard | None = None
    keeper: int | None = None
    """If it is the same on every rank, the one rank that holds it."""

    def is_held_by(self, rank: int) -> bool:
        return self.keeper in (None, rank)


def places_of(live: Any, ranks: Ranks) -> dict[str, Place]:
    """What the ranks share is found by looking, so it does not matter how they keep in step."""
    tensors = dict(nested.named(live))
    marks = {
        path: (t.shape, t.stride(), t.dtype, checksum(t))
        for path, t in tensors.items()
        if ranks.size > 1 and is_plain(t) and t.is_floating_point()
        if t.numel() >= _SMALLEST_SHARED
    }
    leader = ranks.broadcast_object(marks)
    same = ranks.everywhere([marks.get(path) == mark for path, mark in leader.items()])
    shared = {path: tensors[path].nbytes for path in compress(leader, same)}
    keepers = _deal_out(shared, ranks.size)
    return {p: Place(t.device, Shard.of(t), keepers.get(p)) for p, t in tensors.items()}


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
    places: Mapping[str, Place]
    ranks: Ranks
    transfer: Transfer = field(default_factory=Transfer)

    @classmethod
    def take(
        cls,
        live: dict[str, Any],
        ranks: Ranks,
        allocate: Allocator,
        reuse: Self | None = None,
        steady: Collection[Tensor] = (),
    ) -> Self:
        """Copy `live`, into the memory of `reuse` where it fits. An OSError is raised on all.

        If any tensors are `steady`, wait for `transfer` before changing them or using the copy.
        """
        places, transfer = places_of(live, ranks), Transfer()
        steady_ids = set(map(id, steady))
        old = dict(nested.named(reuse.value)) if reuse else {}

        def to_host(path: str, tensor: Tensor) -> Tensor:
            piece = local(tensor).detach()
            if not places[path].is_held_by(ranks.rank):
                return torch.empty_like(piece, device="meta")
            if not is_plain(piece):
                return piece.clone() if piece.is_meta else piece.to("cpu", copy=True)
            room = old.pop(path, None)
            room = room if room is not None and _fits(room, piece) else allocate(piece)
            return transfer.add(room, piece, id(tensor) in steady_ids)

        value, failure = {}, None
        try:
            with torch.inference_mode(False):
                value = rebuilt(live, "", to_host)
                transfer.start()
        except OSError as error:
            failure = str(error)
        if (failure := ranks.first(failure)) is not None:
            raise OSError(failure)
        if not steady:
            transfer.wait()
        return cls(value, places, ranks, transfer)

    def pieces(self, key: str) -> Iterator[tuple[str, Tensor]]:
        """Yield this rank's piece of each tensor in a flat section, on the host."""
        for name, held in self.value[key].items():
            yield name, self._fetch(f"{key}/{name}", held)

    def copy_into(self, key: str, live: Mapping[str, Tensor]) -> None:
        """Overwrite the tensors that have a namesake in a flat section."""
        for name, piece in self.pieces(key):
            if name in live and live[name].layout == torch.strided:
                overwrite(local(live[name]), piece)

    def rebuild(self, key: str, spare: Mapping[str, Tensor]) -> Any:
        """Return a section as it was, sharing no memory with this copy.

        The `spare` tensors, by path, are filled in place of new ones, to save room on the device.
        """

        def to_device(path: str, held: Tensor) -> Tensor:
            piece, place = self._fetch(path, held), self.places[path]
            if path in spare and _fits(local(spare[path]), piece):
                overwrite(local(spare[path]), piece)
                return spare[path]
            piece = piece.to(place.device, copy=True)
            return place.shard.around(piece) if place.shard else piece

        return rebuilt(self.value[key], key, to_device)

    def tensor(self, path: str) -> Tensor:
        """Return this rank's piece of one tensor, on the host."""
        return self._fetch(path, dict(nested.named(self.value))[path])

    def _fetch(self, path: str, held: Tensor) -> Tensor:
        if (keeper := self.places[path].keeper) is not None:
            held = in_memory(held) if held.is_meta else held
            self.ranks.broadcast(held, keeper)
        return held


def rebuilt(value: Any, path: str, convert: Callable[[str, Tensor], Tensor]) -> Any:
    """Deep-copy `value`, with `convert` making each tensor's copy."""
    return copy.deepcopy(value, {id(t): convert(p, t) for p, t in nested.named(value, path)})


def _fits(room: Tensor, piece: Tensor) -> bool:
    alike = (room.shape, room.dtype) == (piece.shape, piece.dtype)
    return alike and is_plain(room) and is_plain(piece)
