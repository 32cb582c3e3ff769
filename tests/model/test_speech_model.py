import itertools

import numpy as np
import pytest
import torch
from helpers import corpus_at
from torch.nn.functional import pad

from audiotrain.corpus.audit import Limits
from audiotrain.data.sampler import BucketSampler, Sampler
from audiotrain.nn.config import TransformerConfig
from audiotrain.nn.context import Context
from audiotrain.nn.decoding import continue_tokens
from audiotrain.nn.lm import LanguageModel
from audiotrain.nn.positions import rotate, rotations_at
from audiotrain.nn.sampling import Sampling

SIZE = 12
SYMBOLS = 3


@pytest.fixture
def lm():
    return LanguageModel(TransformerConfig(32, 2, 4, rotary=True, progress=True), 4, SIZE, True, True, SYMBOLS)


def context_for(rows, text_per_frame=0.5):
    states = torch.randn(1, 5, 32, generator=torch.manual_seed(1)).expand(rows, -1, -1)
    return Context(states, torch.ones(rows, 5, dtype=torch.bool), states[:, 0], torch.full((rows,), text_per_frame))


def test_rotary_scores_depend_only_on_distance():
    q, k = torch.randn(2, 1, 8)

    def score(query_position, key_position):
        query = rotate(q, rotations_at(torch.tensor([query_position]), 8))
        key = rotate(k, rotations_at(torch.tensor([key_position]), 8))
        return (query * key).sum().item()

    assert score(3, 1) == pytest.approx(score(40, 38), abs=1e-4)
    assert score(3, 1) != pytest.approx(score(3, 2), abs=1e-3)


def test_the_kv_cache_gives_the_logits_of_a_whole_pass_with_progress_positions(lm):
    tokens = torch.randint(SIZE, (1, 4, 9))
    cache = lm.transformer.new_cache(9)
    with torch.no_grad():
        steps = torch.cat([lm(part, context_for(1), cache) for part in tokens.split([4, 1, 1, 1, 1, 1], 2)], 1)
    torch.testing.assert_close(steps, lm(tokens, context_for(1)), atol=1e-5, rtol=0)
    assert not torch.allclose(steps, lm(tokens, context_for(1, text_per_frame=0.25)), atol=1e-3)


def test_overfitted_clips_of_different_lengths_each_end_where_they_should(lm, overfit):
    clips = torch.randint(SIZE, (2, 4, 11))
    clips[1, :, 6:] = lm.padding_token
    context = context_for(2)._replace(bias=torch.randn(2, 32))
    overfit(lambda: lm.loss(clips, context), lm)
    decoded = continue_tokens(lm, clips[..., :0], 20, context, Sampling(temperature=0, guidance=1), torch.Generator())
    assert torch.equal(decoded, pad(clips, (0, 9), value=lm.padding_token))


def paths_that_spell(text, frames):
    blank = SYMBOLS
    count = 0
    for path in itertools.product(range(SYMBOLS + 1), repeat=frames):
        spelled = [symbol for symbol, _ in itertools.groupby(path) if symbol != blank]
        count += spelled == text
    return count


@pytest.mark.parametrize(
    "rows",
    [[([0, 1], 4), ([2, 2], 4)], [([1], 3)], [([0, 1, 2, 0], 2), ([1, 0], 5)], [([0], 2), ([], 0), ([1, 2, 1], 5)]],
    ids=["equal lengths", "one row", "text longer than its audio", "padding"],
)
def test_ctc_equals_a_count_of_alignments(lm, rows):
    for weight in lm.ctc.parameters():  # All paths are then equally likely.
        torch.nn.init.zeros_(weight)
    tokens = torch.stack([pad(torch.randint(SIZE, (4, n)), (0, 5 - n), value=lm.padding_token) for _, n in rows])
    texts = torch.tensor([text + [-1] * (4 - len(text)) for text, _ in rows])
    loss = lm.losses(tokens, context_for(len(rows)), texts)[1]
    probabilities = [paths_that_spell(text, n) / (SYMBOLS + 1) ** n for text, n in rows]
    assert loss.item() == pytest.approx(-sum(np.log(p) for p in probabilities if p), rel=1e-5)
    loss.backward()
    assert lm.ctc.weight.grad.isfinite().all()


def test_buckets_pad_real_prompts_by_under_a_tenth_and_draw_each_clip_fairly(data):
    clips = corpus_at(data / "asterisk-en", Limits(max_duration=20, transcripts=True)).clips
    frames = np.array([[np.ceil(50 * clip.duration / speed) for speed in (0.9, 1, 1.1)] for clip in clips])
    sampler = BucketSampler(Sampler(clips, 32, 0, on_duration=False), frames)
    batches = np.array([[frames[variant] for variant in sampler(step)] for step in range(2000)])
    assert 1 - batches.mean() / batches.max(1).mean() < 0.1
    assert batches.mean() == pytest.approx(frames.mean(), rel=0.06)
    assert sampler(7) == BucketSampler(Sampler(clips, 32, 0, on_duration=False), frames)(7)
