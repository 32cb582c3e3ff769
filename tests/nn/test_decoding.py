"""Sampling, the fast decoding steps, and smaller weights."""

import math

import pytest
import torch

import audiotrain
from audiotrain.nn import fast_decoding
from audiotrain.nn.conditioners import Prompt
from audiotrain.nn.context import Context
from audiotrain.nn.decoding import Sampling, sample
from audiotrain.nn.fast_decoding import GraphStep, Int8Linear
from audiotrain.nn.lm import LanguageModel
from audiotrain.nn.transformer import TransformerConfig
from audiotrain.utils.errors import UserError

SIZE = 24
STEP_SIZES = [4, 1, 1, 1, 1, 1]


@pytest.mark.parametrize("speech", [False, True], ids=["music", "speech"])
@torch.no_grad()
def test_decoding_with_fixed_shapes_as_a_cuda_graph_needs_equals_a_whole_pass(speech):
    torch.manual_seed(0)
    lm = LanguageModel(TransformerConfig(32, 2, 4, rotary=speech, progress=speech), 4, SIZE, True)
    tokens = torch.randint(SIZE, (2, 4, 9))
    context = Context(torch.randn(1, 5, 32), torch.ones(1, 5, dtype=torch.bool), torch.randn(1, 32), torch.ones(1))
    cache = lm.transformer.new_cache(12)
    first, *rest = tokens.split(STEP_SIZES, 2)
    lm(first, context, cache)

    step = GraphStep(lm, context, cache, rest[0])
    states = torch.stack([step(column) for column in rest], 1)

    torch.testing.assert_close(lm.logits(states), lm(tokens, context)[:, 4:], atol=1e-5, rtol=0)


@pytest.mark.survives_errors
def test_a_step_that_cannot_be_captured_runs_plainly_with_a_note(monkeypatch, capfd):
    def refuse(device):
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(torch.cuda, "device", refuse)
    run = fast_decoding._graphed_if_possible(lambda: torch.ones(1), torch.device("cuda"))
    assert run() == 1
    assert "cannot run as a CUDA graph here: operation not permitted" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        (Sampling(top_k=0), [0.1, 0.5, 0.15, 0.25]),
        (Sampling(top_k=2), [0, 2 / 3, 0, 1 / 3]),
        (Sampling(top_p=0.8), [0, 0.5 / 0.9, 0.15 / 0.9, 0.25 / 0.9]),
        (Sampling(top_p=0.01), [0, 1, 0, 0]),
        (Sampling(temperature=0.5), [0.029, 0.725, 0.065, 0.181]),
    ],
)
def test_sampling_draws_with_the_right_probabilities(sampling, expected):
    logits = torch.tensor([0.1, 0.5, 0.15, 0.25]).log().expand(20_000, 4)
    counts = sample(logits, sampling, torch.Generator().manual_seed(0)).bincount(minlength=4)
    assert (counts / 20_000).tolist() == pytest.approx(expected, abs=0.012)
    assert (counts == 0).tolist() == [probability == 0 for probability in expected]


@pytest.mark.parametrize(("name", "value"), [("temperature", -1), ("top_k", "9"), ("top_p", 2), ("guidance", math.inf)])
def test_a_setting_out_of_range_is_named(name, value):
    with pytest.raises(UserError, match=f"{name} must be .* not {value}"):
        Sampling(**{name: value})


@pytest.mark.parametrize("options", [{"top_k": 0}, {"top_k": 4}, {"top_p": 0.99}])
def test_a_low_temperature_sharpens_what_comes_next_but_not_the_chance_of_holding(options):
    logits = torch.tensor([0.6, 0.2, 0.15, 0.05]).log().expand(40_000, -1)
    held = torch.tensor([0, 1, 9]).expand(40_000, -1)
    sampling = Sampling(temperature=0.5, **options)
    shares = sample(logits, sampling, torch.manual_seed(0), held).bincount(minlength=4) / 40_000
    last_two = [0.2, 0.0] if "top_p" in options else [0.18, 0.02]
    assert shares.tolist() == pytest.approx([0.72, 0.08, *last_two], abs=0.01)
    assert (sample(logits, sampling, torch.manual_seed(0)) < 2).float().mean() > 0.93


def test_one_candidate_is_taken_whether_or_not_it_is_held():
    logits = torch.tensor([[0.0, 3.0, 1.0]]).expand(2, -1)
    held = torch.tensor([[1], [0]])
    assert sample(logits, Sampling(temperature=0.1, top_k=1), torch.manual_seed(0), held).tolist() == [1, 1]


@pytest.mark.parametrize("rows", [2, 80])
def test_int8_weights_stay_within_a_percent(rows):
    torch.manual_seed(0)
    weight = torch.randn(50, 64)
    x = torch.randn(rows, 1, 64)
    expected = x @ weight.T
    assert (Int8Linear(weight)(x) - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize("precision", ["int8", "bfloat16"])
def test_smaller_weights_give_nearly_the_same_logits(cli, trained, precision):
    plain = audiotrain.load(trained)
    small = audiotrain.load(trained, precision=precision)
    tokens = plain.generate_tokens(["a flute tune"], seed=0)
    prompts = [Prompt("a flute tune")]
    expected = plain.lm(tokens, plain.context(prompts))
    found = small.lm(tokens, small.context(prompts)).float()
    assert 0 < (found - expected).norm() < 0.03 * expected.norm()
    cli("generate", trained, "--text", "flute", "--precision", precision, "--out", "a.wav")
