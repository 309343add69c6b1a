"""A `cuda` device for a CPU build of torch. A result on it is never a GPU result.

    make test-simulated-cuda                                      # what CI runs
    python -m tests.simulated_cuda tests/drivers -k accumulate    # any arguments of pytest

A script gets the device from `import tests.simulated_cuda.device`, which must come before torch.
docs/architecture.md says what it can and cannot show.
"""
