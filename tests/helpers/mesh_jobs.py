"""What each of four ranks runs: a Llama on a mesh, through every entry point."""

import contextlib
import math
from unittest import mock

import lightning as L
import torch
import torch.distributed as dist
import transformers
from accelerate import Accelerator
from lightning.fabric.strategies import ModelParallelStrategy as FabricStrategy
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import loss_parallel

from precision_plugin import SafeMixedPrecision, protect
from tests.helpers import entry_points, llama

FP16 = {"dtype": "fp16", "init_scale": 256}


def adam(model):
    return torch.optim.AdamW(model.parameters(), 1e-2)


def stock(model, optimizer, data, clip=None):
    """Returns the loss and the gradients' norm of each step."""
    scale, figures = FP16["init_scale"], []
    for batch in data:
        with torch.autocast("cpu", torch.float16):
            loss = model(batch)
        (loss * scale).backward()
        for weight in model.parameters():
            weight.grad.div_(scale)
        norm = nn.utils.clip_grad_norm_(model.parameters(), clip) if clip else math.nan
        figures.append((loss.item(), float(norm.full_tensor() if type(norm) is DTensor else norm)))
        optimizer.step()
        optimizer.zero_grad()
    return figures


def guard(model, layout, make_optimizer, data, **settings):
    return entry_points.closure(layout.apply(model), make_optimizer(model), data, **settings)


def own_loop(model, layout, make_optimizer, data, **settings):
    return entry_points.own_loop(layout.apply(model), make_optimizer(model), data, **settings)


def one_line(model, layout, make_optimizer, data, **settings):
    return entry_points.one_line(layout.apply(model), make_optimizer(model), data, **settings)


def lightning(model, layout, make_optimizer, data, resume=None, options=None, **settings):
    """As in Lightning's own example, the logits stay split, and two hooks open `loss_parallel`."""
    around = loss_parallel if layout.splits_logits else contextlib.nullcontext

    class Task(entry_points.Task):
        def configure_model(self):
            layout.apply(self.model, self.device_mesh)

        def configure_optimizers(self):
            return make_optimizer(self.model)

        def training_step(self, batch):
            with around():
                return self.model(batch)

        def backward(self, *args, **kwargs):
            with around():
                super().backward(*args, **kwargs)

    trainer = entry_points.make_trainer(
        devices=4,
        strategy=ModelParallelStrategy(*layout.shape),
        gradient_clip_val=settings.pop("clip", None),
        precision=(plugin := SafeMixedPrecision(**settings)),
        use_distributed_sampler=False,
        **options or {},
    )
    trainer.fit(Task(model, None), entry_points.loader(data), ckpt_path=resume)
    return plugin.guard


def fabric(model, layout, make_optimizer, data, **settings):
    plugin, strategy = SafeMixedPrecision(**settings), FabricStrategy(layout.apply, *layout.shape)
    fabric = L.Fabric(accelerator="cpu", devices=4, strategy=strategy, precision=plugin)
    fabric.launch()
    wrapped = fabric.setup_module(model)
    optimizer = fabric.setup_optimizers(make_optimizer(model))
    for batch in data:
        fabric.backward(wrapped(batch))
        optimizer.step()
        optimizer.zero_grad()
    return plugin.guard


# The Llama of transformers, which that splits as it loads it.

STEEP, LOUD, BROKEN = 29, 30, 31
"""Words that overflow the loss scale, overflow one unit, and give NaN."""


def save_llama():
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 4}
    options = {"num_hidden_layers": 1, "use_cache": False, "initializer_range": 0.15}
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=32, **sizes | options)
    )
    with torch.no_grad():
        model.model.layers[0].mlp.up_proj.weight[-1] *= 30
    model.save_pretrained("llama")


@contextlib.contextmanager
def loaded_llama(shape, **options):
    """`shape` is (data, tensor), or None in one process.

    Accelerate takes a mesh only if it finds accelerators, so it is told that there are some.
    """
    if shape is not None:
        options["distributed_config"] = {"fsdp_size": shape[0], "tp_size": shape[1]}
    model, seen = transformers.LlamaForCausalLM.from_pretrained("llama", **options), {}

    def gain(word, value):
        return torch.where((seen["words"] == word).any(1), value, 1)[:, None, None]

    model.model.embed_tokens.register_forward_pre_hook(lambda _, args: seen.update(words=args[0]))
    model.model.layers[0].mlp.up_proj.register_forward_pre_hook(
        lambda _, args: args[0] * gain(LOUD, 6e3) * gain(BROKEN, math.nan)
    )
    model.lm_head.register_forward_hook(
        lambda _, args, out: out.detach() + (out - out.detach()) * gain(STEEP, 1e5)
    )
    entry_points.reset_accelerate()
    with mock.patch.object(Accelerator, "multi_device", shape is not None):
        yield model
    entry_points.reset_accelerate()


def sentences(shape, steps, faults=None):
    """`faults` has the word that the last row begins with, by step."""
    data = [each["words"] % STEEP for each in llama.healthy(steps)]
    for step, word in (faults or {}).items():
        data[step][-1, 0] = word
    own = [each.chunk(shape[0])[dist.get_rank() // shape[1]] for each in data] if shape else data
    return [{"input_ids": each, "labels": each} for each in own]


class _InOrder(transformers.Trainer):
    def get_train_dataloader(self):
        return entry_points.loader(self.train_dataset)


def hf_trainer(model, optimizer, data, settings, **options):
    """With None for `settings`, it is stock."""
    arguments = entry_points.training_arguments(lr_scheduler_type="constant", **options)
    trainer = _InOrder(model, arguments, train_dataset=data, optimizers=(optimizer, None))
    trainer.pop_callback(transformers.PrinterCallback)
    guard = None if settings is None else protect(trainer, **settings)
    trainer.train()
    return guard


def accelerate(model, optimizer, data, settings, bf16=False, max_grad_norm=0):
    from accelerate import ParallelismConfig

    split, precision = ParallelismConfig(tp_size=4), "bf16" if bf16 else "no"
    accelerator = Accelerator(cpu=True, mixed_precision=precision, parallelism_config=split)
    guard = None if settings is None else protect(accelerator, **settings)
    model, optimizer = accelerator.prepare(model, optimizer)
    start = guard.resume() if "checkpoint_dir" in (settings or {}) else None
    for batch in data[start:]:
        accelerator.backward(model(**batch).loss)
        if max_grad_norm:
            accelerator.clip_grad_norm_(model.parameters(), max_grad_norm)
        optimizer.step()
        optimizer.zero_grad()
    return guard
