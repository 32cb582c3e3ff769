import pytest
import torch
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

from audiotrain.checkpoints.musicgen import load_musicgen_decoder
from audiotrain.nn.config import TransformerConfig
from audiotrain.nn.context import Context
from audiotrain.nn.flops import forward_flops
from audiotrain.nn.lm import LanguageModel

SIZE = 24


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


def test_the_kv_cache_gives_the_logits_of_a_whole_pass(lm):
    tokens = torch.randint(SIZE, (2, 4, 12))
    context = Context(torch.randn(2, 3, 32), torch.ones(2, 3, dtype=torch.bool))
    cache = lm.transformer.new_cache(12)
    with torch.no_grad():
        steps = [lm(part, context, cache) for part in tokens.tensor_split(list(range(5, 12)), 2)]
    torch.testing.assert_close(torch.cat(steps, 1), lm(tokens, context), atol=1e-5, rtol=0)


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
    assert forward_flops(lm, 3, 17, 2, 5, prefix) == products + attention


def test_a_codec_without_code_vectors_leaves_the_embeddings_random(lm):
    before = lm.embedding.weight.clone()
    lm.start_from_codes(None)
    assert torch.equal(lm.embedding.weight, before)
