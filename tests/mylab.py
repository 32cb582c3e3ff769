"""A researcher's own module, with a class for each seam.

`Gated`, `ZLoss` and `Loudness` are the documented examples.
"""

import math

import torch
from torch import nn
from torch.nn import functional as F

import audiotrain
from audiotrain.nn import LMOutput, sample


class Gated(audiotrain.nn.Attention):
    def __init__(self, *args, start=0.5, **kwargs):
        super().__init__(*args, **kwargs)
        self.gate = torch.nn.Parameter(torch.tensor(start))

    def forward(self, *args, **kwargs):
        return self.gate * super().forward(*args, **kwargs)


class ZLoss(audiotrain.Loss):
    def forward(self, output, batch):
        return (output.logits.logsumexp(-1).square() * output.mask).sum()


class Loudness(audiotrain.FrameConditioner):
    dim = 1

    def extract(self, samples, sample_rate, frames):
        return 5 * samples.view(frames, -1).square().mean(1, keepdim=True).sqrt()


class Position(audiotrain.FrameConditioner):
    """How far through its whole clip a frame is, as a beat grid would say, through a layer of its own."""

    dim = 2
    output_dim = 8

    def __init__(self, cycles=1):
        super().__init__()
        self.cycles = cycles
        self.layer = nn.Linear(self.dim, self.output_dim)

    def extract(self, samples, sample_rate, frames):
        angles = 2 * math.pi * self.cycles * torch.arange(frames) / frames
        return torch.stack([angles.sin(), angles.cos()], 1)

    def forward(self, features):
        return self.layer(features).tanh()


class Bytes(audiotrain.TextEncoder):
    def __init__(self, dim=8):
        super().__init__()
        self.dim = dim
        self.embedding = nn.Embedding(256, dim)

    def forward(self, ids, mask):
        return self.embedding(ids)


class Probe(audiotrain.Loss):
    """A loss with parameters, whose size depends on the model's."""

    def __init__(self, target=1.0):
        super().__init__()
        self.target = target

    def setup(self, model):
        self.head = nn.Linear(model.lm.config.dim, 1)

    def forward(self, output, batch):
        return ((self.head(output.states)[..., 0] - self.target).square() * output.mask[:, 0]).sum()


class SwiGLU(audiotrain.nn.Block):
    """It adds a layer with a bias and its own initialisation, and leaves the stock `down` unused."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.gate = nn.Linear(self.config.dim, self.up.out_features)
        self.narrow = nn.Linear(self.up.out_features, self.config.dim, bias=False)
        nn.init.constant_(self.gate.weight, 0.01)

    def feed_forward(self, x):
        return self.narrow(F.silu(self.gate(x)) * self.up(x))


class Capped(audiotrain.nn.LanguageModel):
    """It overrides `forward`, and has a tensor that no state dict holds."""

    def __init__(self, *args, cap=2.0, **kwargs):
        super().__init__(*args, **kwargs)
        self.register_buffer("cap", torch.tensor(cap), persistent=False)

    def forward(self, *args, **kwargs):
        return self.cap * torch.tanh(super().forward(*args, **kwargs) / self.cap)


class Tied(audiotrain.nn.LanguageModel):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        first, second = self.transformer.blocks
        second.up.weight = first.up.weight


class Windowed(audiotrain.nn.Attention):
    """It overrides only the core, and so gets the cache."""

    def attend(self, queries, keys, values, mask):
        steps = torch.arange(keys.shape[2], device=keys.device)
        is_near = steps[-queries.shape[2] :, None] - steps < 12
        return F.scaled_dot_product_attention(queries, keys, values, mask & is_near)


class IgnoresTheCache(audiotrain.nn.Attention):
    def forward(self, x, mask, rotary, cache):
        attended = F.scaled_dot_product_attention(*self.queries_keys_values(x), is_causal=True)
        return self.out(attended.transpose(1, 2).flatten(2))


class WindowedOnlyInTraining(audiotrain.nn.Attention):
    """Its window forgets that decoding has one query, which shows only in a sequence longer than the window."""

    def attend(self, queries, keys, values, mask):
        is_near = torch.ones_like(mask).triu(-11)
        return F.scaled_dot_product_attention(queries, keys, values, mask & is_near)


class Convolving(audiotrain.nn.Block):
    """It mixes across time, and keeps no state for decoding."""

    def __init__(self, *args, left=2, **kwargs):
        super().__init__(*args, **kwargs)
        self.padding = (left, 2 - left)
        self.convolution = nn.Conv1d(self.config.dim, self.config.dim, 3, groups=self.config.dim)

    def forward(self, x, *args, **kwargs):
        return super().forward(x + self.convolution(F.pad(x.mT, self.padding)).mT, *args, **kwargs)


class Shifting(audiotrain.nn.Block):
    """It mixes across time, and keeps its last input in the cache."""

    def forward(self, x, context, mask, rotary, cache):
        state = {} if cache is None else cache.state
        previous = torch.cat([state.get("last", torch.zeros_like(x[:, :1])), x[:, :-1]], 1)
        state["last"] = x[:, -1:]
        return super().forward(x + previous / 2, context, mask, rotary, cache)


class Masked(audiotrain.nn.LanguageModel):
    """A model like MAGNeT: it learns to fill in masked tokens, and generates in a few parallel passes."""

    def __init__(self, *args, passes=4, **kwargs):
        super().__init__(*args, **kwargs)
        self.passes = passes

    def compute_predictions(self, tokens, context):
        is_real = tokens != self.padding_token
        is_masked = is_real & (torch.rand(tokens.shape) < torch.rand(len(tokens), 1, 1).sqrt()).to(tokens.device)
        states = self.bidirectional_states(tokens.masked_fill(is_masked, self.padding_token), context, is_real[:, 0])
        return LMOutput(self.logits(states).transpose(1, 2), tokens, is_masked, states)

    def generate(self, prefix, frames, context, sampling, generator):
        tokens = F.pad(prefix, (0, frames), value=self.padding_token)
        steps = torch.arange(tokens.shape[2], device=tokens.device)
        for number in range(self.passes):
            conditioned, null = self.logits(self.bidirectional_states(tokens.repeat(2, 1, 1), context)).chunk(2)
            drawn = sample(torch.lerp(null, conditioned, sampling.guidance).transpose(1, 2), sampling, generator)
            tokens = torch.where((tokens == self.padding_token) & (steps % self.passes == number), drawn, tokens)
        yield tokens[..., prefix.shape[2] :]


class Frames(audiotrain.TrainableCodec):
    """A linear codec, which is registered by the test that uses it."""

    sample_rate, hop, codebooks, codebook_size = 8000, 16, 2, 8
    decoder_weights = ("synthesis.",)

    def __init__(self, dim=4):
        super().__init__()
        self.analysis, self.synthesis = torch.nn.Linear(self.hop, dim), torch.nn.Linear(dim, self.hop)
        self.register_buffer("codes", torch.zeros(self.codebooks, self.codebook_size, dim))

    def to_latents(self, features):
        return self.analysis(features.unflatten(1, (-1, self.hop)))

    def from_latents(self, latents):
        return self.synthesis(latents).flatten(1)

    def code_vectors(self):
        return self.codes

    def set_code_vectors(self, vectors):
        self.codes.copy_(vectors)

    def encode(self, audio):
        latents = self.to_latents(audio)
        first = torch.cdist(latents, self.codes[0]).argmin(2)
        return torch.stack([first, torch.cdist(latents - self.codes[0, first], self.codes[1]).argmin(2)], 1)

    def decode(self, tokens):
        return self.from_latents(self.codes[0, tokens[:, 0]] + self.codes[1, tokens[:, 1]])
