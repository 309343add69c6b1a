"""Models of transformers: published ones for the tests marked `hub`, and a tiny one."""

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS = ["<pad>", "</s>", *"abcdefghijklmnopqrstuvwxyz0123"]
TOKENS = [{"input_ids": ids, "labels": ids} for ids in (torch.arange(128) * 7 % 31).view(16, 8)]
"""A data set for `tiny_llama`."""


def pretrained(cls, name):
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        return cls.from_pretrained(name, dtype=torch.float32).train(), tokenizer
    except OSError as error:
        pytest.skip(f"{name} could not be downloaded: {error}")


def tiny_llama(overflows=False):
    """It needs no download. If it `overflows`, its `down_proj` makes about 400,000."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=32, num_hidden_layers=1, pad_token_id=0, **sizes)
    model = transformers.LlamaForCausalLM(config)
    if overflows:
        mlp = model.model.layers[0].mlp
        mlp.up_proj.weight.data *= 1e3
        mlp.down_proj.weight.data *= 5e4
    return model


def word_tokenizer():
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="</s>"
    )


def sentence(index):
    return " " + " ".join(WORDS[2 + (7 * index + offset) % 26] for offset in range(6))
