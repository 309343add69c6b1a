"""Share facts between ranks. Ranks that train in different dtypes drift apart with no error."""

import itertools
import json
from datetime import timedelta

import torch.distributed as dist

from precision_plugin.base.ranks import process_rank
from precision_plugin.errors import PrecisionError
from precision_plugin.hardware.facts import Facts

WAIT = timedelta(minutes=10)
"""Longer than the slowest self-test, with its wait for another process's."""

_rounds = itertools.count()


def from_every_rank(devices: list[Facts]) -> list[Facts]:
    """Return the devices of all ranks, in one order.

    This goes through the group's store. A collective would need CUDA and a chosen device under
    NCCL, and would hang with no word of why if a rank stayed away.
    """
    if process_rank() is None:
        return devices
    root = dist.distributed_c10d._get_default_store()
    store = dist.PrefixStore(  # type: ignore[attr-defined]
        f"precision-plugin/probe/{next(_rounds)}", root
    )
    ranks = [str(rank) for rank in range(dist.get_world_size())]
    store.set(str(dist.get_rank()), json.dumps([each.to_dict() for each in dict.fromkeys(devices)]))
    try:
        store.wait(ranks, WAIT)
        gathered = [json.loads(each) for each in store.multi_get(ranks)]
        store.set(f"read/{dist.get_rank()}", "")
        if dist.get_rank() == 0:  # it may host the store, and must outlive the readers
            store.wait([f"read/{rank}" for rank in ranks], WAIT)
    except RuntimeError as error:
        raise PrecisionError(
            "The ranks could not agree on a dtype. In a process group, all must call probe()."
        ) from error
    return [Facts.parse(each) for described in gathered for each in described]
