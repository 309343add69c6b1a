"""`adam.update` in C, built on first use. On a CPU, `torch.compile` is five times slower."""

import ctypes
import os
import shlex
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor

ROW = 12
"""The floats in a row of factors: nine, padded so that each row is aligned for a GPU."""

_SOURCE = """
#include <stdint.h>
#include <string.h>

static inline float from_bits(uint32_t bits) { float x; memcpy(&x, &bits, 4); return x; }
static inline float from_bf16(uint16_t x) { return from_bits((uint32_t)x << 16); }
static inline uint32_t to_bits(float x) {
    uint32_t bits; memcpy(&bits, &x, 4);
    return x == x ? bits : 0x7FC00000;
}

void update(int64_t first, int64_t end, uint16_t *restrict weight, int8_t *restrict remainder,
            const uint16_t *restrict grad, uint16_t *restrict mean, uint16_t *restrict square,
            const float *restrict f) {
    const float sign = f[0], l2 = f[1], gain1 = f[2], gain2 = f[3], decay = f[4], rate = f[5],
                correction = f[6], eps = f[7];
    const uint32_t dither = (uint32_t)f[8];
    for (int64_t i = first; i < end; i++) {
        uint32_t bits = (uint32_t)weight[i] << 16;
        int32_t low = remainder[i] * 256;
        float x = from_bits(bits + (bits << 1 ? low : 0));
        float g = from_bf16(grad[i]) * sign + x * l2;
        float m = from_bf16(mean[i]), v = from_bf16(square[i]);
        m = m + (g - m) * gain1;
        v = v + (g * g - v) * gain2;
        x = x * decay - m * rate / (__builtin_sqrtf(v) * correction + eps);
        bits = to_bits(x) + (dither >> 8);
        remainder[i] = (int8_t)(bits >> 8);
        weight[i] = (bits + 0x8000) >> 16;
        mean[i] = (to_bits(m) + dither) >> 16;
        square[i] = (to_bits(v) + dither) >> 16;
    }
}
"""
# No fused multiply-add, so that every processor gives the same bits.
_FLAGS = "-O3 -march=native -ffp-contract=off -fno-math-errno -fno-trapping-math -shared -fPIC"
_SMALLEST_SHARE = 2**18
"""The elements that make it worth starting a thread."""


def build() -> Callable[[Sequence[Sequence[Tensor]], Tensor], None]:
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(folder, "adam.c"), Path(folder, "adam.so")
        source.write_text(_SOURCE)
        compiler = shlex.split(os.environ.get("CC") or "cc")
        command = [*compiler, *_FLAGS.split(), str(source), "-o", str(library)]
        subprocess.run(command, check=True, capture_output=True, timeout=60)
        update = ctypes.CDLL(str(library)).update
    update.argtypes, update.restype = [ctypes.c_int64] * 2 + [ctypes.c_void_p] * 6, None

    def kernel(jobs: Sequence[Sequence[Tensor]], factors: Tensor) -> None:
        calls = [
            (tensors[0].numel(), [each.data_ptr() for each in (*tensors, row)])
            for tensors, row in zip(jobs, factors, strict=True)
        ]
        shares = sum(size for size, _ in calls) // _SMALLEST_SHARE
        threads = max(min(torch.get_num_threads(), shares), 1)

        def work(thread: int) -> None:
            for size, pointers in calls:
                update(size * thread // threads, size * (thread + 1) // threads, *pointers)

        if threads == 1:
            work(0)
        else:
            with ThreadPoolExecutor(threads) as pool:  # ctypes releases the GIL
                list(pool.map(work, range(threads)))
        written = [
            each for weight, remainder, _, *state in jobs for each in (weight, remainder, *state)
        ]
        torch.autograd.graph.increment_version(written)

    return kernel
