"""Four real processes, for a mesh with two dimensions."""

import multiprocessing

import pytest

from tests.helpers.pair import Pair, _serve, environment

RANKS = 4
_SLOW_TO_IMPORT = [
    *("lightning", "accelerate", "transformers.trainer"),
    *("transformers.models.llama.modeling_llama", "torch.distributed.fsdp", "torch._dynamo"),
]


class Quartet(Pair):
    """They are forked from one process, so that the frameworks are imported once."""

    def _start(self):
        context, workers = multiprocessing.get_context("forkserver"), []
        context.set_forkserver_preload(_SLOW_TO_IMPORT)
        common = {"MASTER_PORT": environment()["MASTER_PORT"]}
        common |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(RANKS))
        for rank in range(RANKS):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, environment(rank) | common))
            with pytest.MonkeyPatch.context() as patch:
                patch.setenv("CUDA_VISIBLE_DEVICES", "")
                process.start()
            workers.append((process, ours))
        return workers
