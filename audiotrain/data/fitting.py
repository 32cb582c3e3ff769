"""Fitting a codec to the training audio, once for all runs on that audio."""

import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from audiotrain import audio
from audiotrain.codec.base import Codec
from audiotrain.corpus.clip import Clip
from audiotrain.corpus.clip_table import as_heard, disk_cached
from audiotrain.data.windows import Framing, Variant
from audiotrain.utils import console
from audiotrain.utils.cache_store import Store, key_of, locked, plug_in_code
from audiotrain.utils.devices import seeded

METHOD = 1  # Raise it when fitting changes its result.
TOTAL_FRAMES = 60_000  # 20 minutes at 50 Hz. More does not improve a few thousand codes.
MIN_CLIP_FRAMES = 10
MAX_EXCERPT_FRAMES = 1500
MAX_CLIPS = 3000
MAX_LOG10_GAIN = 0.2  # 4 dB, up or down.


def fit_codec(
    codec: Codec, clips: Sequence[Clip], cache: Path, check: Callable[[Codec], None] | None = None, channels: int = 1
) -> None:
    """Call `codec.fit` on excerpts of the clips, or load the weights that this gave before.

    The result is cached by the codec's kind, code and settings, and the clips' content. A codec with no `fit` is left
    alone. `check` is called on a new fit before it is cached, so that a faulty fit is not kept.
    """
    if not codec.needs_fitting:
        return
    chosen = [clips[row] for row in _rows_to_fit_on(clips)]
    key = _key(codec, as_heard(chosen))
    if channels > 1:
        key = key_of(key, "stereo")
    as_stored = as_heard(sorted(chosen, key=lambda clip: clip.place_in_shard))

    store = Store(cache / "codecs")
    with locked(store.folder):
        place = store.locate([key])[0]
        if place["shard"] >= 0:
            codec.load_state_dict(safetensors.torch.load(bytes(store.read(place))))
            return
        # A run must draw the same numbers afterwards whether it fitted the codec or found it.
        with seeded(torch.device("cpu"), 0):
            codec.fit(_excerpts(as_stored, Framing(codec.sample_rate, codec.hop, context=0, channels=channels)))
        codec.freeze()
        if check:
            check(codec)
        # Copies, because safetensors refuses views and tied weights.
        weights = {name: tensor.contiguous().clone() for name, tensor in codec.state_dict().items()}
        with store.appending() as put:
            put({key: safetensors.torch.save(weights)})


@disk_cached
def _rows_to_fit_on(clips: Sequence[Clip]) -> list[int]:
    """The indices of at most MAX_CLIPS clips, chosen by content so that neither names nor order matter."""
    contents = [(clip.digest, clip.start) for clip in clips]
    return sorted(range(len(clips)), key=contents.__getitem__)[:: math.ceil(len(clips) / MAX_CLIPS)]


def _key(codec: Codec, clips: Sequence[Clip]) -> bytes:
    settings = sorted(codec.settings().items())
    content = [(clip.digest, clip.start, clip.duration) for clip in clips]
    if codec.kind == "spectral":  # Existing caches hold its fits under keys without a kind.
        return key_of(METHOD, settings, content)
    shapes = {name: list(tensor.shape) for name, tensor in codec.state_dict().items()}
    return key_of(METHOD, codec.kind + plug_in_code(codec), settings, sorted(shapes.items()), content)


def _excerpts(clips: Sequence[Clip], framing: Framing) -> Iterator[Tensor]:
    """Mono excerpts that cover the same fraction of every clip, spread evenly over its length and its channels."""
    lengths = [framing.frames(Variant(clip)) for clip in clips]
    fraction = min(1.0, TOTAL_FRAMES / framing.channels / sum(lengths))
    rng = np.random.default_rng(0)
    with console.progress("Fitting the codec", len(clips)) as advance, audio.reading_forward():
        for clip, length in zip(clips, lengths, strict=True):
            wanted_frames = max(round(fraction * length), min(length, MIN_CLIP_FRAMES))
            sections = math.ceil(wanted_frames / MAX_EXCERPT_FRAMES)
            section_frames = length // sections
            frames = wanted_frames // sections
            for section in range(sections):
                first = section * section_frames + int(rng.integers(section_frames - frames + 1))
                samples = framing.read(Variant(clip), first, frames).samples
                # Off the frame grid and at another level, as augmented variants will be.
                shift = int(rng.integers(framing.hop))
                gain = 10 ** rng.uniform(-MAX_LOG10_GAIN, MAX_LOG10_GAIN)
                yield from torch.atleast_2d(samples).roll(shift, 1) * gain
            advance(1)
