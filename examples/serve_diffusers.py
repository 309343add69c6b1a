"""A diffusers pipeline whose autoencoder overflows fp16, as SDXL's does. It needs no download."""

import torch
from diffusers import AutoencoderKL, DDIMScheduler, StableDiffusionPipeline, UNet2DConditionModel
from torch import Tensor

from precision_plugin import protect

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SMALL = {"block_out_channels": (8,), "norm_num_groups": 4, "layers_per_block": 1}


def build(dtype: torch.dtype) -> StableDiffusionPipeline:
    torch.manual_seed(0)
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    unet = UNet2DConditionModel(8, cross_attention_dim=8, attention_head_dim=2, **blocks, **SMALL)
    vae = AutoencoderKL(**SMALL)
    vae.decoder.mid_block.resnets[0].conv2.weight.data *= 3e5
    unused = dict.fromkeys(["text_encoder", "tokenizer", "safety_checker", "feature_extractor"])
    scheduler = DDIMScheduler(clip_sample=False, steps_offset=1)
    pipeline = StableDiffusionPipeline(
        vae, unet=unet, scheduler=scheduler, requires_safety_checker=False, **unused
    )
    pipeline.set_progress_bar_config(disable=True)
    return pipeline.to(DEVICE, dtype, silence_dtype_warnings=True)


def draw(pipeline: StableDiffusionPipeline) -> Tensor:
    torch.manual_seed(1)
    prompt = torch.randn(1, 4, 8)
    made = pipeline(prompt_embeds=prompt, guidance_scale=1, num_inference_steps=4, output_type="pt")
    return made.images


def main() -> None:
    pipeline = build(torch.float16)
    print(f"Stock fp16: {draw(pipeline).isnan().float().mean():.0%} of the pixels are NaN")
    guard = protect(pipeline)
    print(f"Protected: {draw(pipeline).isnan().float().mean():.0%} of the pixels are NaN")
    print("Promoted:", *guard.promoted)


if __name__ == "__main__":
    main()
