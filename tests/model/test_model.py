import pytest
import torch
from audiotrain.model.conditioner import Conditioner, Prompt
from audiotrain.model.text_encoders import BuiltinEncoder, T5Encoder
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import pad

from audiotrain.formats.musicgen import load_musicgen_decoder
from audiotrain.generation.decoding import Sampling, continue_tokens, sample
from audiotrain.model.delay import delay, undelay
from audiotrain.model.lm import LanguageModel
from audiotrain.model.transformer import Context, TransformerConfig

SIZE = 24
GREEDY = Sampling(temperature=0)


@pytest.fixture
def lm():
    torch.manual_seed(0)
    return LanguageModel(TransformerConfig(32, 2, 4), 4, SIZE, conditioned=True)


@pytest.fixture(params=["builtin", "t5"])
def conditioner(request):
    torch.manual_seed(0)
    if request.param == "t5":
        text = T5Encoder.for_captions([], "google-t5/t5-small")
    else:
        text = BuiltinEncoder.for_captions(["calm piano"], 100, dim=16, num_layers=1, num_heads=2)
    return Conditioner(32, text, {"artist": ["Ana", "Bo"]}).train()


def logits_for(lm, conditioner, *prompts):
    tokens = torch.arange(20).view(1, 4, 5).expand(len(prompts), -1, -1)
    return lm(tokens, conditioner(conditioner.encode_prompts(prompts)))


@given(codebooks=st.integers(1, 9), frames=st.integers(1, 12))
def test_delay_then_undelay_is_the_identity(codebooks, frames):
    tokens = torch.arange(2 * codebooks * frames).view(2, codebooks, frames)
    assert torch.equal(undelay(delay(tokens, -1)), tokens)


def test_codebook_k_is_k_frames_late():
    assert delay(torch.tensor([[[1, 2], [3, 4], [5, 6]]]), 9).tolist() == [[[1, 2, 9, 9], [9, 3, 4, 9], [9, 9, 5, 6]]]


def test_four_codebooks_by_five_frames_are_exactly_twenty_targets(lm):
    torch.nn.init.zeros_(lm.heads.weight)
    assert lm.loss(torch.randint(SIZE, (1, 4, 5)), None).item() == pytest.approx(20 * torch.tensor(SIZE).log().item())


def test_a_short_clip_in_a_long_window_has_the_loss_of_the_unpadded_clip(lm):
    clip = torch.randint(SIZE, (1, 4, 50))
    torch.testing.assert_close(lm.loss(pad(clip, (0, 1450), value=lm.filler), None), lm.loss(clip, None))


def test_greedy_decoding_returns_an_overfitted_clip(lm):
    clip, optimizer = torch.randint(SIZE, (1, 4, 20)), torch.optim.Adam(lm.parameters(), 1e-2)
    for _ in range(150):
        optimizer.zero_grad()
        lm.loss(clip, None).backward()
        optimizer.step()
    for known in (0, 1, 7):
        rest = continue_tokens(lm, clip[..., :known], 20 - known, None, GREEDY, torch.Generator())
        assert torch.equal(rest, clip[..., known:])


def test_logits_equal_transformers_musicgen_decoder(lm, tmp_path):
    from transformers import MusicgenDecoderConfig, MusicgenForCausalLM

    shape = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "ffn_dim": 128}
    config = MusicgenDecoderConfig(vocab_size=SIZE, pad_token_id=SIZE, bos_token_id=SIZE, **shape)
    theirs = MusicgenForCausalLM(config)
    for weight in theirs.parameters():  # Its own start has equal norms and tiny weights, which would hide mistakes.
        torch.nn.init.normal_(weight, std=0.3)
    theirs.save_pretrained(tmp_path)
    theirs = MusicgenForCausalLM.from_pretrained(tmp_path)
    load_musicgen_decoder(lm, theirs.state_dict())
    tokens, states = torch.randint(SIZE + 1, (2, 4, 30)), torch.randn(2, 6, 32)
    mask = torch.arange(6) < torch.tensor([[6], [2]])
    expected = theirs(tokens.flatten(0, 1), encoder_hidden_states=states, encoder_attention_mask=mask).logits
    ours = lm(tokens, Context(states, mask)).transpose(1, 2).flatten(0, 1)
    torch.testing.assert_close(ours, expected, atol=1e-5, rtol=0)


def test_the_kv_cache_gives_the_logits_of_a_whole_pass(lm):
    tokens, context = (
        torch.randint(SIZE, (2, 4, 12)),
        Context(torch.randn(2, 3, 32), torch.ones(2, 3, dtype=torch.bool)),
    )
    cache = lm.transformer.new_cache(12)
    with torch.no_grad():
        steps = [lm(part, context, cache) for part in tokens.split([5, *[1] * 7], 2)]
    torch.testing.assert_close(torch.cat(steps, 1), lm(tokens, context), atol=1e-5, rtol=0)


def test_guidance_pushes_away_from_the_null_condition(lm):
    states, mask = 5 * torch.randn(1, 3, 32), torch.ones(2, 3, dtype=torch.bool)
    tokens = continue_tokens(lm, torch.zeros(1, 4, 0).long(), 20, Context(states, mask[:1]), GREEDY, torch.Generator())
    inputs = pad(delay(tokens, SIZE), (1, 0), value=SIZE)[..., :-1]
    prompted, null = lm(inputs, Context(states, mask[:1])), lm(inputs, None)
    assert torch.equal(undelay((null + 3 * (prompted - null)).argmax(-1).mT), tokens)
    assert not torch.equal(undelay(prompted.argmax(-1).mT), tokens)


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
def test_sampling_draws_with_the_right_chances(sampling, expected):
    logits = torch.tensor([0.1, 0.5, 0.15, 0.25]).log().expand(20_000, 4)
    counts = sample(logits, sampling, torch.Generator().manual_seed(0)).bincount(minlength=4)
    assert (counts / 20_000).tolist() == pytest.approx(expected, abs=0.012)
    assert (counts == 0).tolist() == [chance == 0 for chance in expected]


def test_an_empty_prompt_equals_no_cross_attention(lm, conditioner):
    both = logits_for(lm, conditioner, Prompt(), Prompt("calm piano"))
    torch.testing.assert_close(both[:1], lm(torch.arange(20).view(1, 4, 5), None))
    assert not torch.allclose(both[0], both[1], atol=1e-3)


@pytest.mark.parametrize("prompt", [Prompt("calm"), Prompt("", {"artist": "Bo"}), Prompt("piano", {"artist": "Ana"})])
def test_a_prompt_means_the_same_beside_a_longer_one(lm, conditioner, prompt):
    beside = logits_for(lm, conditioner, prompt, Prompt("calm piano " * 9, {"artist": "Ana"}))
    torch.testing.assert_close(beside[:1], logits_for(lm, conditioner, prompt), atol=1e-5, rtol=0)


def test_each_label_value_has_its_own_embedding(lm, conditioner):
    ana, bo = logits_for(lm, conditioner, Prompt("", {"artist": "Ana"}), Prompt("", {"artist": "Bo"}))
    assert not torch.allclose(ana, bo, atol=1e-3)


def test_every_trainable_weight_has_a_gradient_even_when_all_prompts_are_dropped(lm, conditioner):
    logits_for(lm, conditioner, Prompt()).sum().backward()
    trainable = [weight for weight in (*lm.parameters(), *conditioner.parameters()) if weight.requires_grad]
    assert all(weight.grad is not None and weight.grad.isfinite().all() for weight in trainable)
    assert sum(weight.numel() for weight in trainable) < 100_000  # T5 is not among them.
