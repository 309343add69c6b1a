"""A ControlNet loaded in fp16, over a frozen fp16 UNet. It needs no download.

As it stands, AdamW makes such a ControlNet NaN in one step. Run it with `accelerate` or `plain`.
"""

import argparse
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from diffusers import ControlNetModel, DDPMScheduler, UNet2DConditionModel
from diffusers.training_utils import EMAModel
from torch import Tensor, nn

from precision_plugin import Guard, protect

STEPS, ACCUMULATE = 10, 2
NOISE = DDPMScheduler()


def build(device: torch.device) -> tuple[nn.Module, nn.Module]:
    torch.manual_seed(0)
    unet = UNet2DConditionModel(
        block_out_channels=(8, 8),
        layers_per_block=1,
        norm_num_groups=4,
        cross_attention_dim=8,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
    )
    controlnet = ControlNetModel.from_unet(unet, conditioning_embedding_out_channels=(4,))
    return controlnet.half().to(device), unet.requires_grad_(False).half().to(device)


def batches(device: torch.device) -> Iterator[list[Tensor]]:
    """The hint gives away the noise, so there is something to learn."""
    for _ in range(STEPS * ACCUMULATE):
        noise, times = torch.randn(2, 4, 8, 8), torch.randint(500, 1000, (2,))
        noisy, text = NOISE.add_noise(torch.randn_like(noise), noise, times), torch.randn(2, 3, 8)
        batch = noisy.half(), times, text.half(), noise[:, :3].half(), noise
        yield [each.to(device) for each in batch]


def loss_of(controlnet: nn.Module, unet: nn.Module, batch: list[Tensor]) -> Tensor:
    noisy, times, text, hint, noise = batch
    down, middle = controlnet(noisy, times, text, controlnet_cond=hint, return_dict=False)
    predicted = unet(
        noisy,
        times,
        text,
        down_block_additional_residuals=[each.half() for each in down],
        mid_block_additional_residual=middle.half(),
    ).sample
    return F.mse_loss(predicted.float(), noise)


def with_accelerate() -> tuple[list[float], EMAModel]:
    accelerator = Accelerator(mixed_precision="fp16", gradient_accumulation_steps=ACCUMULATE)
    guard = protect(accelerator, init_scale=1024)
    controlnet, unet = build(accelerator.device)
    optimizer = torch.optim.AdamW(controlnet.parameters(), 1e-2)
    controlnet, optimizer = accelerator.prepare(controlnet, optimizer)
    guard.register(ema=(ema := EMAModel(controlnet.parameters())))  # now that they are fp32

    losses = []
    for batch in batches(accelerator.device):
        with accelerator.accumulate(controlnet):
            accelerator.backward(loss := loss_of(controlnet, unet, batch))
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(controlnet.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        if accelerator.sync_gradients and not optimizer.step_was_skipped:
            ema.step(controlnet.parameters())
        losses.append(loss.item())
    return losses, ema


def with_a_plain_loop() -> tuple[list[float], EMAModel]:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    controlnet, unet = build(device)
    optimizer = torch.optim.AdamW(controlnet.parameters(), 1e-2)
    models = {"controlnet": controlnet, "unet": unet}
    guard = Guard(models, optimizer, max_grad_norm=1.0, dtype="fp16", init_scale=1024)
    guard.register(ema=(ema := EMAModel(controlnet.parameters())))

    losses = []
    for index, batch in enumerate(batches(device), start=1):
        with guard.autocast():
            loss = loss_of(controlnet, unet, batch)
        guard.backward(loss / ACCUMULATE)
        if index % ACCUMULATE == 0 and guard.step().applied:
            ema.step(controlnet.parameters())
        losses.append(loss.item())
    return losses, ema


def main() -> None:
    ways = {"accelerate": with_accelerate, "plain": with_a_plain_loop}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("way", choices=ways, nargs="?", default="accelerate")
    losses, ema = ways[parser.parse_args().way]()
    print(f"loss {sum(losses[:4]) / 4:.3f} -> {sum(losses[-4:]) / 4:.3f}")
    print("EMA is finite:", all(each.isfinite().all() for each in ema.shadow_params))


if __name__ == "__main__":
    main()
