"""A diffusers pipeline whose autoencoder overflows fp16, as SDXL's does. It needs no download."""

import torch
from diffusers import DDIMScheduler, LDMPipeline, UNet2DModel, VQModel
from torch import Tensor

from precision_plugin import protect

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SMALL = {"block_out_channels": (8,), "norm_num_groups": 4, "layers_per_block": 1}


def build(dtype: torch.dtype) -> LDMPipeline:
    torch.manual_seed(0)
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    unet, autoencoder = UNet2DModel(8, **blocks, **SMALL), VQModel(**SMALL)
    autoencoder.decoder.mid_block.resnets[0].conv2.weight.data *= 3e5
    pipeline = LDMPipeline(autoencoder, unet, DDIMScheduler())
    pipeline.set_progress_bar_config(disable=True)
    return pipeline.to(DEVICE, dtype, silence_dtype_warnings=True)


def draw(pipeline: LDMPipeline) -> Tensor:
    made = pipeline(generator=torch.manual_seed(1), num_inference_steps=4, output_type="np")
    return torch.from_numpy(made.images)


def main() -> None:
    pipeline = build(torch.float16)
    print(f"Stock fp16: {draw(pipeline).isnan().float().mean():.0%} of the pixels are NaN")
    guard = protect(pipeline)
    print(f"Protected: {draw(pipeline).isnan().float().mean():.0%} of the pixels are NaN")
    print("Promoted:", *guard.promoted)


if __name__ == "__main__":
    main()
