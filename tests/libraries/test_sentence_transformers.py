import pytest
from datasets import Dataset
from sentence_transformers import (
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
)
from sentence_transformers.sentence_transformer import losses

from tests.helpers.hub import sentence, tiny_llama, word_tokenizer
from tests.helpers.kit import DEVICE
from tests.helpers.libraries import assert_as_stock, half_dtypes

LOSSES = {
    "in-batch negatives": losses.MultipleNegativesRankingLoss,
    # It calls the model again, and starts other backwards, from a hook of the first.
    "cached": lambda model: losses.CachedMultipleNegativesRankingLoss(model, mini_batch_size=2),
    # It replaces the model's `forward` for the length of each loss.
    "matryoshka": lambda model: losses.MatryoshkaLoss(
        model, losses.MultipleNegativesRankingLoss(model), [64, 16]
    ),
}


@half_dtypes
@pytest.mark.parametrize("loss", LOSSES)
def test_a_contrastive_loss(dtype, loss):
    tiny_llama().model.save_pretrained("encoder")
    word_tokenizer().save_pretrained("encoder")
    pairs = [{"anchor": sentence(index), "positive": sentence(index + 1)} for index in range(24)]

    def run(fit):
        model = SentenceTransformer("encoder", device=DEVICE)
        fit.count_calls(model[0].auto_model.layers[0].mlp)
        arguments = fit.arguments(
            SentenceTransformerTrainingArguments, per_device_train_batch_size=4
        )
        trainer = SentenceTransformerTrainer(
            model, arguments, train_dataset=Dataset.from_list(pairs), loss=LOSSES[loss](model)
        )
        return fit.train(trainer)

    assert_as_stock(run, dtype)
