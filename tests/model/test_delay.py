import json
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from audiotrain.nn.config import TransformerConfig
from audiotrain.nn.decoding import continue_tokens
from audiotrain.nn.delay import DelayPattern
from audiotrain.nn.lm import LanguageModel
from audiotrain.nn.sampling import Sampling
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


def decode(lm, prefix, frames, sampling=GREEDY, **options):
    return continue_tokens(lm, prefix, frames, None, sampling, torch.Generator(), **options)


@given(delays=st.lists(st.integers(0, 9), min_size=1, max_size=9), frames=st.integers(1, 12))
def test_undoing_a_pattern_gives_the_frames_back(delays, frames):
    pattern = DelayPattern(delays)
    tokens = torch.arange(2 * len(delays) * frames).view(2, len(delays), frames)
    assert torch.equal(pattern.undo(pattern.apply(tokens, -1)), tokens)


def test_by_default_codebook_k_is_k_frames_late():
    pattern = LanguageModel(TransformerConfig(32, 1, 4), 3, 9, False).delay_pattern
    delayed = pattern.apply(torch.tensor([[[1, 2], [3, 4], [5, 6]]]), 9)
    assert delayed.tolist() == [[[1, 2, 9, 9], [9, 3, 4, 9], [9, 9, 5, 6]]]
    assert pattern.inputs(delayed, 9).tolist() == [[[9, 1, 2, 9], [9, 9, 3, 4], [9, 9, 9, 5]]]


@pytest.mark.parametrize("delays", [(), (0, -1), (0, 0.5), (0, 1, 2)])
def test_a_pattern_that_cannot_work_is_refused(delays):
    with pytest.raises(UserError, match="delay pattern"):
        LanguageModel(TransformerConfig(32, 1, 4), 2, SIZE, False, delay_pattern=delays)


def test_only_a_pattern_other_than_the_default_is_stored():
    assert model_with(DelayPattern.staggered(4).delays).settings() == {"end_token": False, "ctc_symbols": 0}
    stored = json.loads(json.dumps(model_with(PATTERNS["stereo"]).settings()))
    rebuilt = LanguageModel(TransformerConfig(32, 2, 4), 8, SIZE, False, **stored)
    assert rebuilt.delay_pattern == DelayPattern(PATTERNS["stereo"])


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


def test_teacher_forced_logits_give_the_loss(delays):
    lm = model_with(delays)
    tokens = torch.randint(SIZE, (2, len(delays), 9))
    logits = lm.teacher_forced_logits(tokens, None)
    expected = F.cross_entropy(logits.flatten(0, 2), tokens.flatten(), reduction="sum")
    torch.testing.assert_close(lm.loss(tokens, None), expected)


@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize("known", [0, 1, 7])
def test_greedy_decoding_with_a_cache_equals_teacher_forcing_without_one(delays, known, fast):
    lm = model_with(delays)
    prefix = torch.randint(SIZE, (2, len(delays), known))
    new = decode(lm, prefix, 9, fast=fast)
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
    tokens = decode(lm, nothing, 8, Sampling(), min_frames=torch.tensor([0, 4]))
    is_real = torch.arange(8) < torch.tensor([1, 4])[:, None, None]
    assert torch.equal(tokens != lm.padding_token, is_real.expand_as(tokens))
