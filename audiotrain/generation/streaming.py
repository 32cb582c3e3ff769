"""From tokens to sound, in pieces of bounded size."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from audiotrain.codec.base import Codec

LOOKAHEAD = 8  # Frames. Every codec's decoder reaches less far than this.


def decode_stream(codec: Codec, pieces: Iterable[Tensor], frames: int) -> Iterator[tuple[Tensor, np.ndarray]]:
    """Regroup [K, any] tokens, and yield each run of `frames` with its samples. The last run may be longer.

    Each run is decoded with its neighbours' edges, and faded into from the one before so that no seam clicks.
    """
    hop, held, count, past = codec.hop, [], 0, 0  # `past` of the `count` held frames have been yielded.
    overlap = np.zeros(0, np.float32)

    def cut(tokens: Tensor, stop: int) -> tuple[Tensor, np.ndarray]:
        nonlocal overlap
        samples = codec.decode(tokens[None, :, : stop + LOOKAHEAD])[0, past * hop :].cpu().numpy()
        fade = np.linspace(0, 1, len(overlap), dtype=np.float32)
        samples[: len(overlap)] = overlap + fade * (samples[: len(overlap)] - overlap)
        samples, overlap = samples[: (stop - past) * hop], samples[(stop - past) * hop :][:hop]
        return tokens[:, past:stop], samples

    for piece in pieces:
        held.append(piece)
        count += piece.shape[1]
        while count > past + frames + LOOKAHEAD:
            tokens, stop = torch.cat(held, 1), past + frames
            yield cut(tokens, stop)
            past = min(stop, max(codec.context, LOOKAHEAD))
            held, count = [tokens[:, stop - past :]], count - stop + past
    if count > past:
        yield cut(torch.cat(held, 1), count)
