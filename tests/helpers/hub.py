"""Published models, for the tests marked `hub`."""

import pytest
import torch
import transformers


def pretrained(cls, name):
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        return cls.from_pretrained(name, dtype=torch.float32).train(), tokenizer
    except OSError as error:
        pytest.skip(f"{name} could not be downloaded: {error}")
