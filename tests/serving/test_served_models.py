"""`protect(model)`, with no optimizer."""

import copy
import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from torch import nn

from precision_plugin import Guard, PrecisionError, SettingsError, protect
from tests.helpers.diffusion import images, tiny_vae
from tests.helpers.hub import tiny_llama, word_tokenizer
from tests.helpers.kit import (
    DEVICE,
    LOUD,
    Apply,
    Compiler,
    Predictor,
    actions,
    attachments,
    batches,
    build,
    rms_norm,
    sgd,
)

X = batches(1)[0]["x"]
PROMPT = torch.tensor([[5, 6, 7]], device=DEVICE)
modes = pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])


def served(**options):
    """Return a half model, and what it gives in fp32."""
    model = build(Predictor, **options).eval().half()
    return model, copy.deepcopy(model).float()(X.half().float()).detach()


def assert_near(output, expected):
    torch.testing.assert_close(output.float(), expected, atol=0.02, rtol=0.02)


@modes
@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_a_healthy_model_samples_as_it_does_unprotected(mode, dtype, cache):
    def sample(protected):
        model, calls = tiny_llama().to(DEVICE, dtype).eval(), []
        model.lm_head.register_forward_hook(lambda *seen: calls.append(seen[2]))
        guard = protect(model) if protected else None
        with mode():
            options = {"cache_implementation": cache, "disable_compile": True}
            model.generate(PROMPT, max_new_tokens=8, do_sample=True, **options)
        assert guard is None or (guard.incidents, guard.dtype) == ([], dtype)
        return calls, torch.get_rng_state()

    torch.testing.assert_close(sample(True), sample(False), atol=0, rtol=0)


@modes
@pytest.mark.parametrize("by_forward", [False, True])
def test_an_overflow_is_healed_and_the_weights_stay_half(mode, by_forward):
    model, expected = served(gain=LOUD)
    guard = protect(model)
    with mode():
        assert_near((model.forward if by_forward else model)(X.half()), expected)
    assert "hot" in guard.promoted
    assert {weight.dtype for weight in model.parameters()} == {torch.half}


@modes
def test_a_fault_that_stays_finite_is_found_by_the_audit(mode):
    model, expected = served(gain=3000, middle=Apply(rms_norm))
    guard = protect(model)
    with mode():
        assert_near(model(X.half()), expected)
    assert "middle" in guard.promoted


@modes
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_a_fault_at_a_late_token_is_healed_there_with_the_cache_as_it_was(mode, cache):
    class LoudLater(nn.Module):
        """It counts its own calls, so a replay that left a trace would shift the fault."""

        def __init__(self, mlp):
            super().__init__()
            self.mlp, self.calls = mlp, 0

        def forward(self, x):
            self.calls += 1
            gain = 1e4 if self.calls == 6 else 1
            return self.mlp(x * gain) / gain**2

    def generate(dtype):
        model = tiny_llama().half().to(DEVICE, dtype).eval()
        layer = model.model.layers[0]
        layer.mlp = LoudLater(layer.mlp)
        guard = protect(model) if dtype == torch.half else None
        options = {"cache_implementation": cache, "disable_compile": True, "output_logits": True}
        with mode():
            made = model.generate(
                PROMPT, min_new_tokens=9, max_new_tokens=9, return_dict_in_generate=True, **options
            )
        return guard, made, layer.mlp.calls

    (guard, made, calls), (_, expected, _) = generate(torch.half), generate(torch.float)
    assert {(each.step, each.action) for each in guard.incidents} == {(5, "promote")}
    assert (made.sequences.tolist(), calls) == (expected.sequences.tolist(), 9)
    assert_near(torch.cat(made.logits), torch.cat(expected.logits))


@modes
def test_encode_and_decode_of_a_vae(mode):
    def round_trip(vae):
        with mode():
            return vae.decode(vae.encode(images().to(vae.dtype)).latent_dist.mean).sample

    expected, vae = round_trip(tiny_vae(True)), tiny_vae(True).half()
    assert not round_trip(vae).isfinite().all()
    guard = protect(vae)
    assert_near(round_trip(vae), expected)
    assert {name.partition(".")[0] for name in guard.promoted} >= {"encoder", "decoder"}


def test_a_pipeline_of_transformers():
    def complete(model, protected):
        pipeline = transformers.pipeline("text-generation", model, tokenizer=word_tokenizer())
        guard = protect(pipeline) if protected else None
        return guard, pipeline("a b c", max_new_tokens=5, do_sample=False)

    guard, text = complete(tiny_llama(True).half().to(DEVICE), protected=True)
    assert text == complete(tiny_llama(True).to(DEVICE), protected=False)[1]
    assert "model.layers.0.mlp.down_proj" in guard.promoted


def test_a_dict_of_models():
    (first, _), (second, expected) = served(), served(gain=LOUD)
    guard = protect({"first": first, "second": second})
    with torch.no_grad():
        assert first(X.half()).dtype == torch.half
        assert_near(second(X.half()), expected)
    assert {name.partition(".")[0] for name in guard.promoted} == {"second"}


def test_threads_that_meet_one_fault_all_get_the_right_answer():
    model, expected = served(gain=LOUD)
    guard = protect(model)

    def call(index):
        with torch.inference_mode():
            return model(X.half()[index % 16 :])

    with ThreadPoolExecutor(6) as pool:
        for index, output in enumerate(pool.map(call, range(200))):
            assert_near(output, expected[index % 16 :])
    assert actions(guard) == ["promote"] * len(guard.promoted)


@pytest.mark.parametrize("way", ["wrapped", "in place"])
@pytest.mark.parametrize("compiled_first", [False, True])
def test_a_compiled_model_is_healed_and_stays_compiled(way, compiled_first):
    (model, expected), compile_model = served(gain=LOUD), Compiler(way)
    model = compile_model(model) if compiled_first else model
    guard = protect(model)
    model = model if compiled_first else compile_model(model)
    with torch.no_grad():
        for _ in range(5):
            assert_near(model(X.half()), expected)
    assert "hot" in guard.promoted
    assert len(compile_model.runs) == 2
    assert compile_model.runs[-1] >= 4


def test_a_bad_input_is_named_and_its_output_is_not_hidden():
    model, _ = served()
    guard = protect(model)
    with torch.no_grad():
        assert model(batches(1, bad=[0])[0]["x"].half())[0].isnan().all()
    assert (guard.promoted, actions(guard)) == ([], ["skip"])
    assert "already non-finite" in guard.incidents[0].message


def test_the_users_own_exception_passes_through():
    model, _ = served()
    guard = protect(model)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        model(X.half()[:, :3])
    assert guard.incidents == []


def test_weights_that_the_cast_made_infinite_are_named(caplog):
    model = build(Predictor)
    model.head.weight.data[0, 0] = 1e6
    protect(model.half())
    assert "already hold infinity or NaN: head.weight." in caplog.text


def test_a_backward_into_trainable_weights_warns_once(caplog):
    model, _ = served()
    protect(model.requires_grad_(False))
    model(X.half().requires_grad_()).sum().backward()
    assert "Guard" not in caplog.text
    model.requires_grad_(True)
    for _ in range(2):
        model(X.half()).sum().backward()
    assert caplog.text.count("use Guard(model, optimizer)") == 1


def test_a_copy_keeps_the_promotions_and_close_removes_them():
    model, expected = served(gain=LOUD)
    guard = protect(model.requires_grad_(False))
    model(X.half())
    torch.save(model, stored := io.BytesIO())
    copies = copy.deepcopy(model), torch.load(io.BytesIO(stored.getvalue()), weights_only=False)
    guard.close()
    for each in copies:
        assert_near(each(X.half()), expected)
    assert attachments(model) == []
    assert not model(X.half()).isfinite().all()


def test_a_served_model_can_then_be_trained():
    model = build(gain=LOUD).half()
    with pytest.raises(PrecisionError, match="no optimizer"):
        protect(model).step()
    guard = Guard(model, sgd(model), dtype="fp16", init_scale=16)
    assert guard.step(model, batches(1)[0]).applied
    assert guard.promoted == ["hot"]


def test_a_dtype_other_than_that_of_the_weights_is_refused():
    with pytest.raises(SettingsError, match="weights are fp16"):
        protect(served()[0], dtype="bf16")
