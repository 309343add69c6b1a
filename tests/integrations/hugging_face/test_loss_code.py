"""What the Trainer's `compute_loss` does around the model is in half only where stock's is."""

import pytest
import torch
import torch.nn.functional as F
import transformers

from precision_plugin import protect
from tests.helpers.entry_points import make_hf_trainer
from tests.helpers.kit import DEVICE, Predictor, actions, assert_same, batches, build, sgd


def train(model, compute_loss, protected=True):
    trainer = make_hf_trainer(model, sgd(model), batches(3), bf16=True)
    trainer.compute_loss = lambda model, inputs, **_: compute_loss(model, inputs.pop("batch"))
    guard = protect(trainer) if protected else None
    torch.manual_seed(0)
    trainer.train()
    return guard


def similarities(model, batch):
    scores = model(batch["x"]) @ batch["y"].T
    assert scores.dtype == torch.float32
    return F.cross_entropy(scores, torch.arange(16, device=DEVICE))


def test_a_product_in_the_loss_has_stocks_bits():
    model, stock = build(Predictor), build(Predictor)
    assert train(model, similarities).incidents == []
    train(stock, similarities, protected=False)
    assert_same(model, stock)


def test_masters_alone_do_not_put_it_in_half():
    assert actions(train(build(Predictor).bfloat16(), similarities)) == ["upcast"]


def test_code_that_pairs_half_tensors_with_the_weights_works_with_masters():
    def compute_loss(model, batch):
        loss = F.mse_loss(model(batch["x"]), batch["y"])
        return loss + F.linear(batch["x"].bfloat16(), model.embed.weight).float().square().mean()

    model, stock = (build(Predictor, batch_norm=True, dropout=0.5).bfloat16() for _ in range(2))
    assert actions(train(model, compute_loss)) == ["upcast"]
    after_ours = torch.get_rng_state()
    train(stock, compute_loss, protected=False)
    assert torch.equal(after_ours, torch.get_rng_state())
    assert model.stats.num_batches_tracked == 3
    assert_same(model, stock.float(), tolerance=2e-2)


def test_it_also_works_in_an_evaluation_that_comes_first():
    class Own(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, **_):
            output = model.embed(inputs["x"].bfloat16())
            return output.float().square().mean(), (output, output)

    def evaluate(protected):
        arguments = make_hf_trainer(model := build(Predictor).bfloat16(), sgd(model), []).args
        arguments.label_names = ["x"]
        trainer = Own(model, arguments, eval_dataset=[{"x": x.cpu()} for x in batches(1)[0]["x"]])
        if protected:
            protect(trainer, dtype="bf16")
        return trainer.evaluate()["eval_loss"]

    assert evaluate(protected=True) == evaluate(protected=False)


def test_an_error_that_autocast_does_not_repair_is_the_users():
    def compute_loss(model, batch):
        raise RuntimeError("Half of the batch is missing")

    with pytest.raises(RuntimeError, match="is missing"):
        train(build(Predictor).bfloat16(), compute_loss)
