"""LoRA on an fp16 base through `transformers.Trainer`. It needs no download.

With `modules_to_save`, the stock Trainer stops at "Attempting to unscale FP16 gradients".
"""

import tempfile

import torch
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

from precision_plugin import protect


def main() -> None:
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=32,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        eos_token_id=None,
    )
    lora = LoraConfig(
        task_type="CAUSAL_LM", target_modules="all-linear", modules_to_save=["lm_head"]
    )
    model = get_peft_model(LlamaForCausalLM(config).half(), lora)
    counting = [torch.arange(start, start + 8) % 32 for start in range(320)]

    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder, learning_rate=2e-2, num_train_epochs=1, logging_steps=10, disable_tqdm=True
        )
        data = [{"input_ids": ids, "labels": ids} for ids in counting]
        trainer = Trainer(model, arguments, train_dataset=data)
        protect(trainer, dtype="fp16")
        trainer.train()

    prompt = torch.tensor([[3, 4]], device=model.device)
    print("It counts:", model.generate(input_ids=prompt, max_new_tokens=4)[0].tolist())


if __name__ == "__main__":
    main()
