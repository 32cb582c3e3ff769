"""Fitting the spectral codec to the training audio, once for all runs on that audio."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from audiotrain import console
from audiotrain.cache_store import Store, key_of, locked
from audiotrain.codec.spectral import Spectral
from audiotrain.corpus.clip import Clip
from audiotrain.data.takes import Framing, Take

METHOD = 1  # Raise it when fitting changes its result.
FRAMES = 60_000  # 20 minutes at 50 Hz; more does not improve a few thousand codes.
LONGEST_EXCERPT = 1500
MOST_CLIPS = 3000


def fit_spectral(codec: Spectral, clips: Sequence[Clip], cache: Path) -> None:
    # By content, so that neither names nor order matter.
    chosen = sorted(clips, key=lambda clip: (clip.digest, clip.start))[:: -(-len(clips) // MOST_CLIPS)]
    key = key_of(METHOD, sorted(codec.settings().items()), [(c.digest, c.start, c.duration) for c in chosen])
    store = Store(cache / "codecs")
    with locked(store.folder):
        (place,) = store.locate([key])
        if place["shard"] >= 0:
            codec.load_state_dict(safetensors.torch.load(bytes(store.read(place))))
            return
        codec.fit(_excerpts(chosen, Framing(codec.sample_rate, codec.hop, context=0)))
        with store.appending() as put:
            put({key: safetensors.torch.save(codec.state_dict())})


def _excerpts(clips: Sequence[Clip], framing: Framing) -> Iterator[Tensor]:
    """The same share of every clip, spread along it."""
    lengths = [framing.frames(Take(clip)) for clip in clips]
    share = min(1.0, FRAMES / sum(lengths))
    rng = np.random.default_rng(0)
    with console.progress("Fitting the codec", len(clips)) as advance:
        for clip, length in zip(clips, lengths, strict=True):
            wanted = max(round(share * length), min(length, 10))
            parts = -(-wanted // LONGEST_EXCERPT)
            frames = wanted // parts
            for part in range(parts):
                first = part * (length // parts) + int(rng.integers(length // parts - frames + 1))
                samples = framing.read(Take(clip), first, frames).samples
                # Off the frame grid and at another level, as augmented takes will be.
                yield torch.roll(samples, int(rng.integers(framing.hop))) * 10 ** rng.uniform(-0.2, 0.2)
            advance(1)
