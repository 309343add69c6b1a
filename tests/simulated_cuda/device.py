"""Importing this, before torch, gives the process a simulated `cuda` device."""

import ctypes
import sys
from contextlib import nullcontext
from types import SimpleNamespace

from tests.simulated_cuda import library

if "torch" in sys.modules:
    raise ImportError("Import the simulated device before torch, which looks for CUDA only once.")
_LIBRARY = ctypes.CDLL(str(library.build()), ctypes.RTLD_GLOBAL)
sys.modules["bitsandbytes"] = None  # it would load its CUDA kernels

import torch  # noqa: E402
import torch._dynamo  # noqa: E402  It lists the functions of torch.cuda, so they must be the real ones.


class Counters(ctypes.Structure):
    """The device's bookkeeping. Every field may be set."""

    _fields_ = (
        ("live", ctypes.c_int64),  # bytes
        ("peak", ctypes.c_int64),
        ("limit", ctypes.c_int64),  # beyond it, allocations raise OutOfMemoryError; 0 is none
        ("waits", ctypes.c_int64),  # the times that the host would have waited for a GPU
        ("warns_of_waits", ctypes.c_int64),
    )


counters = Counters.in_dll(_LIBRARY, "counters")

_PROPERTIES = SimpleNamespace(
    name="Simulated GPU", major=9, minor=0, total_memory=2**33, multi_processor_count=1
)


def _nothing(*_, **__):
    pass


def _always(value):
    return lambda *_, **__: value


class _Event:
    __init__ = record = wait = synchronize = _nothing
    query = _always(True)


class _Stream(torch.Stream):
    def __new__(cls, *_, **__):
        return super().__new__(cls, stream_id=0, device_index=0, device_type=1)

    __init__ = wait_stream = wait_event = synchronize = _nothing
    record_event = _always(_Event())


class _OnDevice(nullcontext):
    """A class, since torch asks `isinstance(x, torch.cuda.device)`."""


def _free_and_total(device=None):
    total = counters.limit or _PROPERTIES.total_memory
    return total - counters.live, total


def _reset_peak(device=None):
    counters.peak = counters.live


def _set_sync_debug_mode(mode):
    counters.warns_of_waits = {"default": 0, "warn": 1}[mode]


def _resize(storage, size, stock=torch.UntypedStorage.resize_):
    """FSDP2 frees and refills its weights this way."""
    if storage.device.type != "cuda":
        return stock(storage, size)
    if not _LIBRARY.resize_storage(ctypes.c_void_p(storage._cdata), ctypes.c_size_t(size)):
        raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes")
    return storage


def _copy_to_device(storage):
    """A CPU build cannot make a CUDA storage by name, but it can make a tensor."""
    as_bytes = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    return as_bytes.to("cuda", copy=True).untyped_storage()


def _clone(storage, stock=torch.UntypedStorage.clone):
    return _copy_to_device(storage) if storage.device.type == "cuda" else stock(storage)


def _unpickle(storage, location):
    return _copy_to_device(storage) if location.startswith("cuda") else None


def _distinct(function):
    """Dynamo has a rule for each function of torch.cuda, and refuses one that has two."""
    return lambda *args, **kwargs: function(*args, **kwargs)


_LIBRARY.resize_storage.restype = ctypes.c_bool
_STAND_INS = dict(  # noqa: C408
    _initialized=True,
    _lazy_init=_nothing,
    init=_nothing,
    is_available=_always(True),
    is_initialized=_always(True),
    # One device.
    device=_OnDevice,
    device_count=_always(1),
    current_device=_always(0),
    set_device=_nothing,
    _exchange_device=_always(0),
    _maybe_exchange_device=_always(0),
    get_device_properties=_always(_PROPERTIES),
    get_device_name=_always(_PROPERTIES.name),
    get_device_capability=_always((_PROPERTIES.major, _PROPERTIES.minor)),
    get_arch_list=_always(["sm_90"]),
    is_bf16_supported=_always(True),
    # One stream.
    Stream=_Stream,
    Event=_Event,
    current_stream=_always(_Stream()),
    default_stream=_always(_Stream()),
    stream=nullcontext,
    synchronize=_nothing,
    is_current_stream_capturing=_always(False),
    set_sync_debug_mode=_set_sync_debug_mode,
    # The CPU's generator.
    get_rng_state=lambda device=None: torch.get_rng_state(),
    set_rng_state=lambda state, device=None: torch.set_rng_state(state),
    get_rng_state_all=lambda: [torch.get_rng_state()],
    set_rng_state_all=lambda states: torch.set_rng_state(states[0]),
    manual_seed=_nothing,
    manual_seed_all=_nothing,
    # An allocator with no cache.
    memory_allocated=lambda device=None: counters.live,
    memory_reserved=lambda device=None: counters.live,
    max_memory_allocated=lambda device=None: counters.peak,
    reset_peak_memory_stats=_reset_peak,
    mem_get_info=_free_and_total,
    empty_cache=_nothing,
)
vars(torch.cuda).update({k: _distinct(v) if v is _nothing else v for k, v in _STAND_INS.items()})
vars(torch.cuda.random).update({k: v for k, v in _STAND_INS.items() if "rng_state" in k})
torch.accelerator.empty_host_cache = _nothing
torch._C._cuda_clearCublasWorkspaces = _distinct(_nothing)
torch.UntypedStorage.resize_ = _resize
torch.UntypedStorage.clone = _clone
torch.serialization.register_package(0, _nothing, _unpickle)
torch.empty(1, pin_memory=True)  # until then, torch takes no tensor for pinned
