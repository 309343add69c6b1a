"""Tell apart the exceptions that precision can cause from the user's own."""

import re

import torch

_HALF_RAISES = re.compile(
    r"cannot be converted to type \S+ without overflow"
    r"|not implemented for '(Complex)?(Half|BFloat16)'"
    r"|[Uu]nsupported (dtype|ScalarType) (Half|BFloat16)"
    r"|mixed dtype \(CPU\)"
    r"|(?=.*\b(Half|BFloat16|HalfTensor)\b)(?=.*\b([Ff]loat|FloatTensor)\b)(?=.*type\b)"
)
_NAN_RAISES = re.compile(
    r"all elements of input should be between 0 and 1"  # binary_cross_entropy on CPU
    r"|probability tensor contains either `inf`, `nan`"  # multinomial
    r"|to satisfy the constraint .* but found invalid values",  # torch.distributions
    re.DOTALL,
)
_CUDA_FAILS = re.compile(r"CUDA (driver )?error|CUBLAS_STATUS|CUDNN_STATUS|cuDNN error")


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
    return isinstance(error, RuntimeError) and "can't allocate memory" in str(error)


def rejects_nan(error: BaseException) -> bool:
    """Whether this is how one of torch's argument checks answers a NaN."""
    return isinstance(error, RuntimeError | ValueError) and bool(_NAN_RAISES.search(str(error)))


def may_be_precision(error: BaseException) -> bool:
    """Whether a replay is worth trying. If it does not help, the error is raised unchanged."""
    if is_fatal(error):
        return False
    first_line = str(error).partition("\n")[0][:500]
    return rejects_nan(error) or (
        isinstance(error, RuntimeError) and bool(_HALF_RAISES.search(first_line))
    )
