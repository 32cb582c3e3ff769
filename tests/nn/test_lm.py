"""The language model: its patterns, its loss, and its equality with transformers' MusicGen."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

from audiotrain.checkpoints.musicgen import load_musicgen_decoder
from audiotrain.nn.context import Context
from audiotrain.nn.decoding import Sampling, continue_tokens
from audiotrain.nn.lm import LanguageModel
from audiotrain.nn.patterns import DelayPattern
from audiotrain.nn.transformer import TransformerConfig
from audiotrain.utils.errors import UserError

SIZE = 24
GREEDY = Sampling(temperature=0)
PATTERNS = {
    "musicgen": (0, 1, 2, 3),
    "stereo": (0, 0, 1, 1, 2, 2, 3, 3),
    "zeros": (0, 0, 0, 0),
    "equal": (2, 2, 2),
    "late first stream, and a gap": (6, 1, 1),
}


@pytest.fixture(params=PATTERNS.values(), ids=PATTERNS.keys())
def delays(request):
    return request.param


def model_with(delays, **options):
    return LanguageModel(TransformerConfig(32, 2, 4), len(delays), SIZE, False, delay_pattern=delays, **options)


def decode(lm, prefix, frames, sampling=GREEDY):
    return continue_tokens(lm, prefix, frames, None, sampling, torch.Generator())


@given(delays=st.lists(st.integers(0, 9), min_size=1, max_size=9), frames=st.integers(1, 12))
def test_undoing_a_pattern_gives_the_frames_back(delays, frames):
    pattern = DelayPattern(tuple(delays))
    tokens = torch.arange(2 * len(delays) * frames).view(2, len(delays), frames)
    assert torch.equal(pattern.undo(pattern.apply(tokens, -1)), tokens)


def test_by_default_codebook_k_is_k_frames_late():
    pattern = LanguageModel(TransformerConfig(32, 1, 4), 3, 9, False).delay_pattern
    delayed = pattern.apply(torch.tensor([[[1, 2], [3, 4], [5, 6]]]), 9)
    assert delayed.tolist() == [[[1, 2, 9, 9], [9, 3, 4, 9], [9, 9, 5, 6]]]


@pytest.mark.parametrize("delays", [(), (0, -1), (0, 0.5), (0, 1, 2)])
def test_a_pattern_that_cannot_work_is_refused(delays):
    with pytest.raises(UserError, match="delay pattern"):
        LanguageModel(TransformerConfig(32, 1, 4), 2, SIZE, False, delay_pattern=delays)


@pytest.mark.parametrize("end_token", [False, True])
def test_every_real_token_is_exactly_one_target_and_so_is_each_end(delays, end_token):
    lm = model_with(delays, end_token=end_token)
    torch.nn.init.zeros_(lm.heads.weight)  # Every target then costs the same.
    tokens = torch.randint(SIZE, (3, len(delays), 5))
    tokens[1, :, 2:] = lm.padding_token
    tokens[2] = lm.padding_token
    ends = 2 if end_token else 0
    choices = SIZE + 1 if end_token else SIZE
    assert lm.loss(tokens, None).item() == pytest.approx((7 * len(delays) + ends) * math.log(choices))


@pytest.mark.parametrize("end_token", [False, True])
def test_the_outputs_logits_are_aligned_with_the_frames_and_give_the_fused_loss(delays, end_token):
    lm = model_with(delays, end_token=end_token)
    tokens = torch.randint(SIZE, (2, len(delays), 9))
    tokens[1, :, 5:] = lm.padding_token
    output = lm.compute_predictions(tokens, None)
    fused = output.cross_entropy()
    assert output.states.shape == (2, 9 + end_token, 32)
    assert output.logits.shape == (*output.mask.shape, lm.head_size)
    torch.testing.assert_close(output.logits[:, :, :9], lm.teacher_forced_logits(tokens, None))
    torch.testing.assert_close(F.cross_entropy(output.logits.movedim(-1, 1), output.targets, reduction="sum"), fused)


@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize("known", [0, 1, 7])
def test_greedy_decoding_with_a_cache_equals_teacher_forcing_without_one(delays, known, fast):
    lm = model_with(delays)
    prefix = torch.randint(SIZE, (2, len(delays), known))
    lm.fast = fast
    new = decode(lm, prefix, 9)
    logits = lm.teacher_forced_logits(torch.cat([prefix, new], 2), None)
    assert torch.equal(logits.argmax(-1)[..., known:], new)


def test_greedy_decoding_returns_an_overfitted_clip(overfit):
    lm = model_with(PATTERNS["musicgen"])
    clip = torch.randint(SIZE, (1, 4, 20))
    overfit(lambda: lm.loss(clip, None), lm)
    for known in (0, 1, 7):
        assert torch.equal(decode(lm, clip[..., :known], 20 - known), clip[..., known:])


def test_overfitted_clips_end_in_every_stream_at_their_own_lengths(delays, overfit):
    lm = model_with(delays, end_token=True)
    clips = torch.randint(SIZE, (2, len(delays), 9))
    clips[1, :, 3:] = lm.padding_token
    overfit(lambda: lm.loss(clips, None), lm, steps=80)
    assert torch.equal(decode(lm, clips[..., :2], 12), F.pad(clips[..., 2:], (0, 5), value=lm.padding_token))


def test_a_model_that_wants_to_end_makes_one_frame_or_its_minimum(delays):
    lm = model_with(delays, end_token=True)
    with torch.no_grad():
        lm.transformer.norm.bias.fill_(1)
        lm.heads.weight.view(len(delays), SIZE + 1, -1)[:, lm.padding_token] = 1
    nothing = torch.zeros(2, len(delays), 0, dtype=torch.long)
    tokens = decode(lm, nothing, 8, Sampling(min_frames=(0, 4)))
    is_real = torch.arange(8) < torch.tensor([1, 4])[:, None, None]
    assert torch.equal(tokens != lm.padding_token, is_real.expand_as(tokens))


@pytest.fixture
def lm():
    return LanguageModel(TransformerConfig(32, 2, 4), 4, SIZE, conditioned=True)


def context_for(rows):
    mask = torch.ones(rows, 5, dtype=torch.bool)
    return Context(torch.randn(rows, 5, 32), mask, bias=torch.randn(rows, 32), text_per_frame=torch.ones(rows))


def test_a_short_clip_in_a_long_window_has_the_loss_of_the_unpadded_clip(lm):
    clip = torch.randint(SIZE, (1, 4, 50))
    padded = F.pad(clip, (0, 1450), value=lm.padding_token)
    torch.testing.assert_close(lm.loss(padded, None), lm.loss(clip, None))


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
    tokens = torch.randint(SIZE + 1, (2, 4, 30))
    states = torch.randn(2, 6, 32)
    mask = torch.arange(6) < torch.tensor([[6], [2]])

    expected = theirs(tokens.flatten(0, 1), encoder_hidden_states=states, encoder_attention_mask=mask).logits
    ours = lm(tokens, Context(states, mask)).transpose(1, 2).flatten(0, 1)

    torch.testing.assert_close(ours, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("speech", [False, True], ids=["music", "speech"])
def test_skipping_cross_attention_equals_attending_to_the_null_condition(speech):
    lm = LanguageModel(TransformerConfig(32, 2, 4, rotary=speech, progress=speech), 4, SIZE, True)
    tokens = torch.randint(SIZE, (3, 4, 7))
    first_row = context_for(1)
    all_rows = Context(
        states=F.pad(first_row.states, (0, 0, 0, 0, 0, 2)),
        mask=first_row.mask.expand(3, -1),
        bias=F.pad(first_row.bias, (0, 0, 0, 2)),
        text_per_frame=torch.ones(3),
    )
    skipped = torch.autograd.grad(lm.loss(tokens, first_row), list(lm.parameters()))
    attended = torch.autograd.grad(lm.loss(tokens, all_rows), list(lm.parameters()))
    torch.testing.assert_close(skipped, attended, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("prefix", [0, 6])
@pytest.mark.parametrize("delays", [(0, 1, 2, 3), (0, 0, 1, 1), (0, 0, 0, 0)])
def test_the_flop_count_equals_torchs_own_apart_from_attention(delays, prefix):
    lm = LanguageModel(TransformerConfig(32, 2, 4), 4, SIZE, True, delay_pattern=delays)
    context = context_for(2)
    if prefix:
        prefix_mask = torch.ones(2, prefix, dtype=torch.bool)
        context = context._replace(prefix=torch.randn(2, prefix, 32), prefix_mask=prefix_mask)
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        lm.loss(torch.randint(SIZE, (3, 4, 17)), context)

    products = sum(count for op, count in counter.get_flop_counts()["Global"].items() if "mm" in str(op))
    steps = prefix + 17 + max(delays)
    attention = 2 * (3 * 4 * steps * steps * 32 / 2 + 2 * 4 * steps * 5 * 32)
    assert lm.forward_flops(3, 17, 2, 5, prefix) == products + attention


def test_a_codec_without_code_vectors_leaves_the_embeddings_random(lm):
    before = lm.embedding.weight.clone()
    lm.start_from_codes(None)
    assert torch.equal(lm.embedding.weight, before)
