"""Two real processes in a gloo group on loopback, which run whatever function they are sent."""

import io
import logging
import multiprocessing
import os
import socket
import sys
import traceback
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from tests.helpers import queued

SECONDS = 120


def environment(rank=None):
    """Set every variable that a launcher would, so that nothing looks for a cluster."""
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    common = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo"}
    common |= {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "NODE_RANK": "0"}
    common |= {"DS_ACCELERATOR": "cpu"}
    ranked = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": "2"}
    return common if rank is None else common | ranked | {"LOCAL_WORLD_SIZE": "2"}


def _forget_autocast_engines():
    """In DeepSpeed 0.20.2, one engine's `torch_autocast` scales the loss of every later one."""
    if module := sys.modules.get("deepspeed.runtime.torch_autocast"):
        module.TORCH_AUTOCAST_INITIALIZED = False


def _serve(pipe, variables, is_queued=False):
    os.environ.update(variables)
    torch.set_num_threads(1)
    if is_queued:
        queued.init_process_group(timedelta(seconds=SECONDS))
    else:
        dist.init_process_group("gloo", timeout=timedelta(seconds=SECONDS))
    log, linear = io.StringIO(), torch.nn.functional.linear
    logging.getLogger("precision_plugin").addHandler(logging.StreamHandler(log))
    while True:
        folder, function, args, kwargs = pipe.recv()
        os.chdir(folder)
        log.seek(0), log.truncate()
        queued.device.begin_job()
        torch.nn.functional.linear = linear  # ZeRO 3 leaves its own there, which will not compile
        _forget_autocast_engines()
        try:
            reply = None, function(*args, **kwargs), log.getvalue()
        except (Exception, queued.WouldHang):
            reply = traceback.format_exc(), None, None
        packed = io.BytesIO()
        torch.save(reply, packed)
        pipe.send_bytes(packed.getvalue())


class Pair:
    def __init__(self, is_queued=False):
        """If it `is_queued`, its collectives are those of `queued.py`."""
        self.workers, self.logs, self.is_queued = [], [], is_queued

    def __call__(self, function, *args, **kwargs):
        """Return both ranks' results. A failure or a hang fails the test, and ends the pair."""
        self.workers = self.workers or self._start()
        for _, pipe in self.workers:
            pipe.send((os.getcwd(), function, args, kwargs))
        waiting, replies = [pipe for _, pipe in self.workers], {}
        try:
            while waiting:
                ready = multiprocessing.connection.wait(waiting, SECONDS)
                assert ready, "a rank hung"
                waiting.remove(ready[0])
                error, *replies[ready[0]] = torch.load(
                    io.BytesIO(ready[0].recv_bytes()), weights_only=False
                )
                if error:
                    pytest.fail(error, pytrace=False)
        except BaseException:
            self.stop()
            raise
        results, self.logs = zip(*(replies[pipe] for _, pipe in self.workers), strict=True)
        return results

    def stop(self):
        for process, _ in self.workers:
            process.kill()
            process.join()
        self.workers = []

    def _start(self):
        context, workers = multiprocessing.get_context("spawn"), []
        port = {"MASTER_PORT": environment()["MASTER_PORT"]}
        for rank in range(2):
            ours, theirs = context.Pipe()
            arguments = theirs, environment(rank) | port, self.is_queued
            process = context.Process(target=_serve, args=arguments)
            with pytest.MonkeyPatch.context() as patch:
                patch.setenv("CUDA_VISIBLE_DEVICES", "")
                process.start()
            workers.append((process, ours))
        return workers
