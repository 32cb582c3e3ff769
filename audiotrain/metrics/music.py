"""Evaluating a music model: perplexity, key, tempo, beat, melody, Fréchet audio distance, CLAP score and copying."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize

from audiotrain.audio import mixed_down
from audiotrain.codec.chroma import agreement
from audiotrain.corpus.clip import Clip
from audiotrain.data.sampler import evenly
from audiotrain.labelling.embeddings import Scorer
from audiotrain.metrics import musical
from audiotrain.metrics.base import Metric, plug_in_scores
from audiotrain.models.base import AudioLM
from audiotrain.models.beat_grid import BEAT, has_beat_grid
from audiotrain.models.melody import melody_of, pitch_classes_of
from audiotrain.nn.conditioners import Prompt
from audiotrain.utils import console
from audiotrain.utils.devices import preserve_random_state

LONGEST_SECONDS = 10
BATCH_SIZE = 16

# Each of these is keyed by row: real, codec and model.
Sounds = dict[str, list[np.ndarray]]
Tokens = dict[str, list[Tensor]]
Scores = dict[str, dict[str, Any]]


def evaluate(
    model: AudioLM,
    held_out: Sequence[Clip],
    trained_on: Sequence[Clip],
    training_tokens: Iterable[np.ndarray] | None,
    scorer: Scorer | None,
    limit: int,
    seed: int,
    metrics: Sequence[Metric] = (),
) -> dict[str, Any]:
    """The rows real, codec and model on at most `limit` excerpts, and why anything is "not_measured".

    `training_tokens` are [K, T], for each variant of each training clip. Each of `metrics` adds its score to every row.
    """
    frames = min(model.window, model.frames(LONGEST_SECONDS))
    seconds = frames / model.codec.frame_rate
    rate = model.sample_rate
    starts = excerpt_starts(held_out, seconds, limit)
    prompts = [model.prompt_for(clip, offset) for clip, offset in starts]
    captions = [prompt.text for prompt in prompts]
    not_measured: list[str] = []
    results: dict[str, Any] = {"clips": len(starts), "seconds": seconds}

    def read(starts: list[tuple[Clip, float]], channels: int) -> list[np.ndarray]:
        return [clip.read(rate, offset, round(min(seconds, clip.duration) * rate), channels) for clip, offset in starts]

    with preserve_random_state(model.device):
        sounds, tokens = _make_rows(model, read(starts, model.channels), prompts, seed)
        scores: Scores = {row: {"perplexity": perplexity(model, tokens[row], prompts)} for row in tokens}
        results |= scores | {"not_measured": not_measured} | ({"stereo": True} if model.channels == 2 else {})
        for row in sounds:
            scores[row] |= musical.matches(captions, sounds[row], rate)
        if missing := [measure for measure in ("key", "tempo") if measure not in scores["real"]]:
            needs = f"captions that state it, and clips of {musical.SHORTEST_SECONDS} s or more"
            not_measured.append(f"{' or '.join(missing).capitalize()} needs {needs}.")

        if has_beat_grid(model.conditioner):
            grids = [prompt.features[BEAT] for prompt in prompts]
            for row in sounds:
                scores[row] |= musical.keeps_time(grids, model.codec.frame_rate, sounds[row], rate)
            if "beat" not in scores["real"]:
                not_measured.append(f"The beat needs clips of {musical.SHORTEST_SECONDS} s or more with a clear beat.")

        if melody_of(model.conditioner):
            tunes = {row: [pitch_classes_of(sound, rate) for sound in sounds[row]] for row in sounds}
            targets = {"melody": tunes["real"]}
            if half := len(starts) // 2:  # Other excerpts' tunes give the chance level.
                targets["other_melody"] = tunes["real"][half:] + tunes["real"][:half]
            for row, measure in product(sounds, targets):
                scores[row][measure] = float(np.mean(list(map(agreement, targets[measure], tunes[row]))))

        if not trained_on:
            not_measured.append("Copying and distance need the training audio, which was not given.")
        elif training_tokens is None:
            not_measured.append("Copying needs cache.use=true, or the evaluate command.")
        else:  # All rows are checked together, because the training tokens can be iterated only once.
            first_codebooks = [excerpt[0].cpu().numpy() for excerpts in tokens.values() for excerpt in excerpts]
            shares = copied_shares(first_codebooks, (variant[0] for variant in training_tokens), model.frames(1))
            for row, of_row in zip(tokens, np.reshape(shares, (len(tokens), -1)), strict=True):
                scores[row] |= {"copied": float(of_row.mean()), "most_copied": float(of_row.max())}

        if scorer:
            reference = read(excerpt_starts(trained_on, seconds, limit), 1)
            results |= {"scorer": scorer.name, "reference_clips": len(reference)}
            _add_embedding_scores(scores, scorer, sounds, reference, captions, rate)
        for row, plugged_in in plug_in_scores(metrics, sounds, captions, rate).items():
            scores[row] |= plugged_in
    return results


@torch.no_grad()
def perplexity(model: AudioLM, rows: Sequence[Tensor], prompts: Sequence[Prompt]) -> list[float]:
    """For each codebook, over all the [K, T] rows."""
    losses, scored = [], []
    for tokens, prompt in zip(rows, prompts, strict=True):
        output = model.lm.compute_predictions(tokens[None], model.context([prompt]))
        losses.append(cross_entropy(output.logits.movedim(-1, 1), output.targets, reduction="none").sum(2))
        scored.append(output.mask.sum(2))
    return (torch.cat(losses).sum(0) / torch.cat(scored).sum(0).clamp(min=1)).exp().tolist()


def excerpt_starts(clips: Sequence[Clip], seconds: float, limit: int) -> list[tuple[Clip, float]]:
    """Each excerpt's clip and start time. They are spread evenly over the audio, so a long song gives several."""
    starts = []
    for clip in clips:
        count = max(1, int(clip.duration / seconds))
        starts += [(clip, number * seconds) for number in range(count)]
    return evenly(starts, limit) if starts else []


def _make_rows(model: AudioLM, real: list[np.ndarray], prompts: list[Prompt], seed: int) -> tuple[Sounds, Tokens]:
    """The mono audio and the [K, T] tokens of each row. Every generated clip is as long as its real excerpt."""
    tokens: Tokens = {"real": list(map(model.to_tokens, real))}
    sounds = {"real": real, "codec": list(map(model.to_audio, tokens["real"]))}
    tokens |= {"codec": list(map(model.to_tokens, sounds["codec"])), "model": []}
    with console.progress("Generating", len(prompts)) as advance:
        for start in range(0, len(prompts), BATCH_SIZE):
            lengths = [excerpt.shape[1] for excerpt in tokens["real"][start : start + BATCH_SIZE]]
            seconds = max(lengths) / model.codec.frame_rate
            samples = model.sample_previews(prompts[start : start + BATCH_SIZE], seconds, seed + start)
            tokens["model"] += [sample[:, :length] for sample, length in zip(samples, lengths, strict=True)]
            advance(len(samples))
    sounds["model"] = list(map(model.to_audio, tokens["model"]))
    return {row: list(map(mixed_down, sounds[row])) for row in sounds}, tokens


def _add_embedding_scores(
    scores: Scores, scorer: Scorer, sounds: Sounds, reference: list[np.ndarray], captions: list[str], rate: int
) -> None:
    has_covariance = len(reference) > 1 and len(captions) > 1
    references = scorer.audio(reference, rate) if has_covariance else None
    captioned = [index for index, caption in enumerate(captions) if caption and scorer.embeds_text]
    texts = normalize(scorer.text([captions[index] for index in captioned])) if captioned else None
    with console.progress("Scoring", len(sounds)) as advance:
        for row in sounds:
            embeddings = scorer.audio(sounds[row], rate)
            if references is not None:
                scores[row]["fad"] = frechet(embeddings, references)
            if texts is not None:
                scores[row]["text_similarity"] = float((normalize(embeddings[captioned]) * texts).sum(1).mean())
            advance(1)


# Copying is detected in the first codebook's tokens. A frame is copied if it lies in a one-second window that agrees
# with a window of one training clip. Silence and held notes would match anything, so the tokens must also vary.
AGREEMENT = 0.8
MIN_DISTINCT_TOKENS = 8
NGRAM_FRAMES = 4  # At that agreement some run this long matches exactly, so only shared n-grams are followed up.
TOKEN_BITS = 16
ALIGNMENTS_PER_BATCH = 2048  # Repetitive music has millions.
# These differ from each other and from every token, so padding never agrees with anything.
SAMPLE_PADDING = -1
CLIP_PADDING = -2


def copied_shares(samples: Sequence[np.ndarray], training: Iterable[np.ndarray], window: int) -> list[float]:
    """For each [T] sample, the share of its frames that are copied. `window` is the frames in a second."""
    longest = max(map(len, samples), default=0)
    if longest < window:
        return [0.0 for _ in samples]
    padded = np.full((len(samples), longest), SAMPLE_PADDING, np.int32)
    for number, sample in enumerate(samples):
        padded[number, : len(sample)] = sample

    matched = np.zeros((len(samples), longest - window + 1), bool)  # By each window's first frame.
    for clip, numbers, shifts in _alignments(samples, training):
        padded_clip = np.pad(clip.astype(np.int32), longest, constant_values=CLIP_PADDING)
        agrees = padded[numbers] == sliding_window_view(padded_clip, longest)[longest + shifts]
        running = np.pad(agrees, ((0, 0), (1, 0))).cumsum(1, dtype=np.int32)
        rows, starts = np.nonzero(running[:, window:] - running[:, :-window] >= AGREEMENT * window)
        starts_in_clip = starts + shifts[rows]
        inside = (starts_in_clip >= 0) & (starts_in_clip + window <= len(clip))
        matched[numbers[rows[inside]], starts[inside]] = True

    copied = np.zeros(padded.shape, bool)
    for number, start in np.argwhere(matched):
        tokens = samples[number][start : start + window]
        if len(tokens) == window and len(set(tokens)) >= MIN_DISTINCT_TOKENS:
            copied[number, start : start + window] = True
    return [float(frames.sum() / max(len(sample), 1)) for frames, sample in zip(copied, samples, strict=True)]


def _alignments(samples: Sequence[np.ndarray], training: Iterable[np.ndarray]) -> Iterator[tuple[np.ndarray, ...]]:
    """Batches of a training clip, [N] numbers of samples, and [N] offsets into the clip where they share an n-gram."""
    starts_by_sample, ngrams_by_sample = zip(*map(_ngrams, samples), strict=True)
    numbers = np.repeat(np.arange(len(samples)), list(map(len, ngrams_by_sample)))
    ngrams = np.concatenate(ngrams_by_sample)
    order = np.argsort(ngrams)  # For binary search.
    ngrams, starts, numbers = ngrams[order], np.concatenate(starts_by_sample)[order], numbers[order]
    for clip in training:
        clip_starts, clip_ngrams = _ngrams(clip)
        first = np.searchsorted(ngrams, clip_ngrams, "left")
        counts = np.searchsorted(ngrams, clip_ngrams, "right") - first
        # Concatenate each n-gram's range of hits, from `first` to `first + count`.
        hits = np.arange(counts.sum()) + np.repeat(first - (counts.cumsum() - counts), counts)
        # Packing each pair into one integer makes removing duplicates fast.
        pairs = np.unique((np.repeat(clip_starts, counts) - starts[hits]) * len(samples) + numbers[hits])
        for at in range(0, len(pairs), ALIGNMENTS_PER_BATCH):
            shifts, batch_numbers = np.divmod(pairs[at : at + ALIGNMENTS_PER_BATCH], len(samples))
            yield clip, batch_numbers, shifts


def _ngrams(tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where each n-gram starts, and the n-gram packed into one number. Those that repeat one token are left out."""
    if len(tokens) < NGRAM_FRAMES:
        return np.zeros(0, int), np.zeros(0, np.uint64)
    ngrams = sliding_window_view(tokens.astype(np.uint64), NGRAM_FRAMES)
    starts = np.flatnonzero((ngrams != ngrams[:, :1]).any(1))
    bit_offsets = np.arange(0, TOKEN_BITS * NGRAM_FRAMES, TOKEN_BITS, dtype=np.uint64)
    return starts, (ngrams[starts] << bit_offsets).sum(1, dtype=np.uint64)


def frechet(a: Tensor, b: Tensor) -> float:
    """The Fréchet distance between Gaussians fitted to two sets of [N, D] vectors. Compare only at equal N."""
    factor_a, factor_b = ((rows - rows.mean(0)) / (len(rows) - 1) ** 0.5 for rows in (a, b))  # F.T @ F is a covariance.
    between_means = (a.mean(0) - b.mean(0)).square().sum()
    # The trace of sqrt(cov_a @ cov_b). This form stays exact with fewer rows than dimensions.
    trace_of_root = torch.linalg.svdvals(factor_a @ factor_b.T).sum()
    return max(float(between_means + factor_a.square().sum() + factor_b.square().sum() - 2 * trace_of_root), 0.0)
