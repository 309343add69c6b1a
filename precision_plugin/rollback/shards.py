"""Sharded tensors on the disk, through `torch.distributed.checkpoint`.

Each rank writes a checkpoint that has only its own pieces. That takes no collective, so it can go
on in the background whatever the others are doing. Any number of ranks can read them back.
"""

import pickle
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint import default_planner, filesystem, metadata, planner
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from precision_plugin.base.parallel import Shard

_METADATA_NAMES = {
    metadata.__name__: {
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorStorageMetadata"),
        *("ChunkStorageMetadata", "TensorProperties", "_MEM_FORMAT_ENCODING"),
    },
    filesystem.__name__: {"_StorageInfo"},
    "torch": {"Size", *(k for k, v in vars(torch).items() if isinstance(v, torch.dtype))},
    "torch.serialization": {"_get_layout"},
}


class _MetadataOnly(pickle.Unpickler):
    """torch's own reader would run any code that the file asks for."""

    def find_class(self, module: str, name: str) -> Any:
        if name not in _METADATA_NAMES.get(module, ()):
            raise pickle.UnpicklingError(f"its metadata asks for {module}.{name}")
        return super().find_class(module, name)


class _Pieces:
    """Is asked, as a planner would be, for the memory behind each item."""

    def __init__(self, pieces: Mapping[str, Tensor]) -> None:
        self._pieces = pieces

    def resolve_data(self, item: planner.WriteItem) -> Tensor:
        return self._pieces[item.index.fqn]

    def resolve_tensor(self, item: planner.ReadItem) -> Tensor:
        spans = zip(item.dest_offsets, item.lengths, strict=True)
        return self._pieces[item.dest_index.fqn][tuple(slice(at, at + n) for at, n in spans)]

    def commit_tensor(self, item: planner.ReadItem, tensor: Tensor) -> None:
        """It was filled in place."""


def write(folder: Path, pieces: Mapping[str, Tensor], shards: Mapping[str, Shard]) -> None:
    items = [
        planner.WriteItem(
            metadata.MetadataIndex(path, shard.offsets),
            planner.WriteItemType.SHARD,
            tensor_data=planner.TensorWriteData(
                metadata.ChunkStorageMetadata(shard.offsets, pieces[path].shape),
                metadata.TensorProperties(pieces[path].dtype),
                shard.shape,
            ),
        )
        for path, shard in shards.items()
        if not shard.is_replica and pieces[path].numel()
    ]
    writer = filesystem.FileSystemWriter(folder, per_thread_copy_ahead=0)
    writer.set_up_storage_writer(True)
    plan = writer.prepare_local_plan(planner.SavePlan(items))
    plans, index = default_planner.create_default_global_save_plan([plan])
    source: Any = _Pieces(pieces)
    results = writer.write_data(writer.prepare_global_plan(plans)[0], source).wait()
    index.storage_meta = metadata.StorageMeta()
    writer.storage_meta = lambda: index.storage_meta  # type: ignore[method-assign]  # has no path
    writer.finish(index, [results])


def read(
    folders: Iterable[Path], pieces: Mapping[str, Tensor], offsets: Mapping[str, torch.Size]
) -> None:
    """Fill `pieces`, which lie at `offsets` in their whole tensors."""
    target: Any = _Pieces(pieces)
    for folder in folders:
        with (folder / ".metadata").open("rb") as file:
            index = _MetadataOnly(file).load()
        items = [
            item
            for path, stored in index.state_dict_metadata.items()
            if path in pieces
            for item in create_read_items_for_chunk_list(
                path, stored, [metadata.ChunkStorageMetadata(offsets[path], pieces[path].shape)]
            )
        ]
        reader = filesystem.FileSystemReader(folder)
        reader.set_up_storage_reader(index, True)
        reader.read_data(planner.LoadPlan(items), target).wait()
