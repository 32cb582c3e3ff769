"""Judging a music model, always beside real audio and its codec round trip."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from audiotrain import audio, console
from audiotrain.bundle.base import Bundle
from audiotrain.corpus.clip import Clip
from audiotrain.data.batches import full_prompt
from audiotrain.data.sampler import evenly
from audiotrain.errors import UserError
from audiotrain.metrics import musical
from audiotrain.metrics.copying import copied_shares
from audiotrain.metrics.embeddings import Scorer, frechet, similarity
from audiotrain.model.conditioner import Prompt
from audiotrain.model.delay import delay, inputs_for

LONGEST_SECONDS = 10
AT_ONCE = 16


def evaluate(
    model: Bundle,
    held_out: Sequence[Clip],
    trained_on: Sequence[Clip],
    training_tokens: Iterable[np.ndarray] | None,
    scorer: Scorer | None,
    most: int,
    seed: int,
) -> dict[str, Any]:
    """The rows real, codec and model, on at most `most` excerpts. `training_tokens` are [K, T] for each take."""
    frames, rate = min(model.window, model.frames(LONGEST_SECONDS)), model.sample_rate
    clips, real = _excerpts(model, held_out, frames, most)
    prompts = [full_prompt(clip, list(model.labels)) for clip in clips]
    tokens = {"real": [model.to_tokens(sound) for sound in real]}
    sounds = {"real": real, "codec": [model.to_audio(row) for row in tokens["real"]]}
    tokens |= {"codec": [model.to_tokens(sound) for sound in sounds["codec"]], "model": []}
    with console.progress("Generating", len(prompts)) as advance:
        for start in range(0, len(prompts), AT_ONCE):
            some = tokens["real"][start : start + AT_ONCE]
            seconds = max(row.shape[1] for row in some) / model.codec.frame_rate
            made = model.demonstrate(prompts[start : start + AT_ONCE], seconds, seed + start)
            tokens["model"] += [row[:, : like.shape[1]] for row, like in zip(made, some, strict=True)]
            advance(len(some))
    sounds["model"] = [model.to_audio(row) for row in tokens["model"]]

    rows: dict[str, dict[str, Any]] = {
        name: {"perplexity": perplexity(model, own, prompts)} for name, own in tokens.items()
    }
    results: dict[str, Any] = {
        "clips": len(clips),
        "seconds": frames / model.codec.frame_rate,
        **rows,
        "not_measured": [],
    }
    captions = [prompt.text for prompt in prompts]
    try:
        for name in rows:
            rows[name] |= musical.matches(captions, sounds[name], rate)
        if lacking := [name for name in ("key", "tempo") if name not in rows["real"]]:
            needs = f"captions that state it, and clips of {musical.SHORTEST_SECONDS} s or more"
            results["not_measured"].append(f"{' or '.join(lacking).capitalize()} needs {needs}.")
    except UserError as error:
        results["not_measured"].append(str(error))
    if not trained_on:
        results["not_measured"].append("Copying and distance need the training audio, which was not given.")
    elif training_tokens is None:
        results["not_measured"].append("Copying needs cache.use=true, or the evaluate command.")
    else:
        firsts = [row[0].cpu().numpy() for own in tokens.values() for row in own]
        shares = copied_shares(firsts, (take[0] for take in training_tokens), model.frames(1))
        for name, own in zip(tokens, np.reshape(shares, (3, -1)), strict=True):
            rows[name] |= {"copied": float(own.mean()), "most_copied": float(own.max())}
    if scorer:
        reference = _excerpts(model, trained_on, frames, most)[1] if trained_on else []
        results |= {"scorer": scorer.name, "reference_clips": len(reference)}
        for name, scores in _scores(scorer, sounds, reference, captions, rate).items():
            rows[name] |= scores
    return results


@torch.no_grad()
def perplexity(model: Bundle, rows: Sequence[Tensor], prompts: Sequence[Prompt]) -> list[float]:
    """For each codebook, over all the [K, T] rows."""
    lm, losses = model.lm, []
    for row, prompt in zip(rows, prompts, strict=True):
        delayed = delay(row[None], lm.filler)
        logits = lm(inputs_for(delayed, lm.filler), model.context([prompt])).float()
        losses.append(
            cross_entropy(logits.permute(0, 3, 2, 1), delayed, ignore_index=lm.filler, reduction="none").sum(2)
        )
    return (torch.cat(losses).sum(0) / sum(row.shape[1] for row in rows)).exp().tolist()


def _excerpts(model: Bundle, clips: Sequence[Clip], frames: int, most: int) -> tuple[list[Clip], list[np.ndarray]]:
    """Spread evenly over all the audio, so that one long song gives several."""
    seconds, rate = frames / model.codec.frame_rate, model.sample_rate
    places = [(clip, n * seconds) for clip in clips for n in range(max(1, int(clip.duration / seconds)))]
    places = evenly(places, most)
    sounds = [audio.read(c.path, rate, c.start + at, round(min(seconds, c.duration) * rate)) for c, at in places]
    return [clip for clip, _ in places], sounds


def _scores(
    scorer: Scorer, sounds: dict[str, list[np.ndarray]], reference: list[np.ndarray], captions: list[str], rate: int
) -> dict[str, dict[str, float]]:
    scores: dict[str, dict[str, float]] = defaultdict(dict)
    target = scorer.audio(reference, rate) if min(len(reference), len(captions)) > 1 else None
    told = [row for row, caption in enumerate(captions) if caption and scorer.kind == "clap"]
    texts = scorer.text([captions[row] for row in told]) if told else None
    with console.progress("Scoring", len(sounds)) as advance:
        for name, own in sounds.items():
            embedded = scorer.audio(own, rate)
            if target is not None:
                scores[name]["fad"] = frechet(embedded, target)
            if texts is not None:
                scores[name]["text_similarity"] = similarity(embedded[told], texts)
            advance(1)
    return scores
