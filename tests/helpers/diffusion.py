"""Tiny models of diffusers, with random weights."""

import diffusers
import torch

from tests.helpers.kit import DEVICE

_BLOCKS = {"block_out_channels": (8,), "norm_num_groups": 4, "layers_per_block": 1}


def tiny_vae(overflows=False):
    """If it `overflows`, both halves pass 65,504 before their last norm, as SDXL's VAE does."""
    torch.manual_seed(0)
    vae = diffusers.AutoencoderKL(sample_size=8, **_BLOCKS).eval().requires_grad_(False)
    for half in (vae.encoder, vae.decoder) if overflows else ():
        half.mid_block.resnets[0].conv2.weight *= 3e5
    return vae.to(DEVICE)


def tiny_unet():
    torch.manual_seed(0)
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    return diffusers.UNet2DModel(8, 4, 4, **blocks, **_BLOCKS).to(DEVICE)


def images(count=2):
    return torch.randn(count, 3, 8, 8, generator=torch.Generator().manual_seed(1)).to(DEVICE)
