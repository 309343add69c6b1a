"""Descriptions of devices, as `probe(devices=...)` takes them."""

import json
from pathlib import Path

import torch

CASES = json.loads(Path(__file__).with_name("devices.json").read_text())
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def nvidia(name, capability, **others):
    libraries = {"torch": "2.6.0", "cuda": "12.4", "cublas": "12.4.5", "cudnn": 90100}
    return {"backend": "cuda", "device_name": name, "capability": capability, **libraries, **others}


A100 = nvidia("NVIDIA A100-SXM4-80GB", [8, 0])
T4 = nvidia("Tesla T4", [7, 5])
BAD_H20 = nvidia("NVIDIA H20", [9, 0], cuda="12.1", cublas="12.1.3")
