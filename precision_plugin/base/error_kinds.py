"""Which exceptions are worth a replay."""

import re
import traceback

import torch
import torch.distributed as dist

from precision_plugin.base.ranks import could_not_be_shared
from precision_plugin.errors import PrecisionError

_CUDA_FAILS = re.compile(r"CUDA (driver )?error|CUBLAS_STATUS|CUDNN_STATUS|cuDNN error")
_NO_MEMORY = re.compile(
    r"can't allocate memory|CUDA error: out of memory|_STATUS_\w*ALLOC\w*_FAILED"
)
_STEERS_THE_LOOP = re.compile(r"Stop|Exit|Prune|Interrupt|Cancel|Misconfiguration")
"""In the name of a class, such as StopIteration, Optuna's TrialPruned or Lightning's tuner exit."""
_COLLECTIVE_FAILS = re.compile(r"[/\\]gloo[/\\]|NCCL (error|communicator)")


def is_fatal(error: BaseException) -> bool:
    """Whether the device is unusable from here on, so that nothing may be replayed on it."""
    if not isinstance(error, RuntimeError):
        return False
    if "device-side assert" in str(error):
        return True
    # An assert comes late, and often as the failure of the next call to cuBLAS or cuDNN.
    if torch.cuda.is_initialized() and _CUDA_FAILS.search(str(error)):
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            return True
    return False


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and bool(_NO_MEMORY.search(str(error)))


def may_be_precision(error: BaseException) -> bool:
    """Whether a replay is worth trying. If it does not help, the error is raised unchanged."""
    if not isinstance(error, Exception) or isinstance(error, OSError | PrecisionError):
        return False
    if any(_STEERS_THE_LOOP.search(cls.__name__) for cls in type(error).__mro__):
        return False
    return not (is_fatal(error) or is_out_of_memory(error) or _is_distributed(error))


def may_be_the_audits(error: BaseException) -> bool:
    """The same for an audited run, which needs more memory than any other."""
    return may_be_precision(error) or is_out_of_memory(error)


def is_survivable(error: BaseException) -> bool:
    """Whether training can go on after this, if it was the guard's own work that raised it."""
    if not isinstance(error, Exception) or isinstance(error, PrecisionError):
        return False
    return not (is_fatal(error) or _is_distributed(error))


def _is_distributed(error: Exception) -> bool:
    """gloo raises a plain RuntimeError."""
    if dist.is_available() and isinstance(error, dist.DistError):
        return True
    modules = (
        frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__)
    )
    in_collective = could_not_be_shared(error) or "torch.distributed.distributed_c10d" in modules
    return in_collective or bool(_COLLECTIVE_FAILS.search(str(error)))
