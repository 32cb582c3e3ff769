"""Evaluating a music model: perplexity, key and tempo, melody, Fréchet audio distance, CLAP score and copying."""

from collections.abc import Iterable, Mapping, Sequence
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
from audiotrain.labelling.scorer import Scorer
from audiotrain.metrics import musical
from audiotrain.metrics.base import Metric, plug_in_scores
from audiotrain.models.base import AudioLM
from audiotrain.models.melody import melody_of, pitch_classes_of
from audiotrain.nn.conditioners import Prompt
from audiotrain.utils import console
from audiotrain.utils.devices import preserve_random_state
from audiotrain.utils.errors import UserError

LONGEST_SECONDS = 10
BATCH_SIZE = 16

# Each of these is keyed by row: real, codec and model.
Sounds = dict[str, list[np.ndarray]]
Tokens = dict[str, list[Tensor]]
Scores = Mapping[str, Mapping[str, Any]]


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
    starts = _excerpt_starts(held_out, seconds, limit)
    real = _excerpts(starts, seconds, rate, model.channels)
    prompts = [model.prompt_for(clip, offset) for clip, offset in starts]
    captions = [prompt.text for prompt in prompts]

    with preserve_random_state(model.device):
        sounds, tokens = _make_rows(model, real, prompts, seed)
        results: dict[str, Any] = {"clips": len(starts), "seconds": seconds}
        for row in tokens:
            results[row] = {"perplexity": perplexity(model, tokens[row], prompts)}
        results["not_measured"] = []
        if model.channels == 2:
            results["stereo"] = True

        _add_key_and_tempo(results, sounds, captions, rate)
        if melody_of(model.conditioner):
            _add(results, _melody_scores(model, sounds))
        if not trained_on:
            results["not_measured"].append("Copying and distance need the training audio, which was not given.")
        elif training_tokens is None:
            results["not_measured"].append("Copying needs cache.use=true, or the evaluate command.")
        else:
            _add(results, _copying_scores(tokens, training_tokens, window=model.frames(1)))
        if scorer:
            reference = _excerpts(_excerpt_starts(trained_on, seconds, limit), seconds, rate)
            results["scorer"] = scorer.name
            results["reference_clips"] = len(reference)
            _add(results, _embedding_scores(scorer, sounds, reference, captions, rate))
        _add(results, plug_in_scores(metrics, sounds, captions, rate))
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


def _excerpt_starts(clips: Sequence[Clip], seconds: float, limit: int) -> list[tuple[Clip, float]]:
    """Each excerpt's clip and start time. They are spread evenly over the audio, so a long song gives several."""
    starts = []
    for clip in clips:
        count = max(1, int(clip.duration / seconds))
        starts += [(clip, number * seconds) for number in range(count)]
    return evenly(starts, limit) if starts else []


def _excerpts(starts: list[tuple[Clip, float]], seconds: float, rate: int, channels: int = 1) -> list[np.ndarray]:
    return [clip.read(rate, offset, round(min(seconds, clip.duration) * rate), channels) for clip, offset in starts]


def _make_rows(model: AudioLM, real: list[np.ndarray], prompts: list[Prompt], seed: int) -> tuple[Sounds, Tokens]:
    real_tokens = [model.to_tokens(sound) for sound in real]
    round_trips = [model.to_audio(tokens) for tokens in real_tokens]
    round_trip_tokens = [model.to_tokens(sound) for sound in round_trips]
    lengths = [tokens.shape[1] for tokens in real_tokens]
    generated_tokens = _generate(model, prompts, lengths, seed)
    generated = [model.to_audio(tokens) for tokens in generated_tokens]
    sounds = {"real": real, "codec": round_trips, "model": generated}
    mono = {row: [mixed_down(sound) for sound in sounds[row]] for row in sounds}  # All metrics take mono audio.
    return mono, {"real": real_tokens, "codec": round_trip_tokens, "model": generated_tokens}


def _generate(model: AudioLM, prompts: list[Prompt], lengths: list[int], seed: int) -> list[Tensor]:
    """[K, T] tokens for each prompt, of its length in frames."""
    generated = []
    with console.progress("Generating", len(prompts)) as advance:
        for start in range(0, len(prompts), BATCH_SIZE):
            batch = slice(start, start + BATCH_SIZE)
            seconds = max(lengths[batch]) / model.codec.frame_rate
            samples = model.sample_previews(prompts[batch], seconds, seed + start)
            generated += [tokens[:, :length] for tokens, length in zip(samples, lengths[batch], strict=True)]
            advance(len(samples))
    return generated


def _add(results: dict[str, Any], scores: Scores) -> None:
    for row, measures in scores.items():
        results[row].update(measures)


def _add_key_and_tempo(results: dict[str, Any], sounds: Sounds, captions: list[str], rate: int) -> None:
    try:
        scores = {row: musical.matches(captions, sounds[row], rate) for row in sounds}
    except UserError as error:  # librosa is not installed.
        results["not_measured"].append(str(error))
        return
    _add(results, scores)
    missing = [measure for measure in ("key", "tempo") if measure not in scores["real"]]
    if missing:
        needs = f"captions that state it, and clips of {musical.SHORTEST_SECONDS} s or more"
        results["not_measured"].append(f"{' or '.join(missing).capitalize()} needs {needs}.")


def _melody_scores(model: AudioLM, sounds: Sounds) -> Scores:
    """Each row's chroma agreement with the real excerpts and, as a chance level, with other real excerpts."""
    tunes = [pitch_classes_of(sound, model.sample_rate) for sound in sounds["real"]]
    half = len(tunes) // 2
    others = tunes[half:] + tunes[:half]
    scores = {}
    for row in sounds:
        found = [pitch_classes_of(sound, model.sample_rate) for sound in sounds[row]]
        scores[row] = {"melody": float(np.mean(list(map(agreement, tunes, found))))}
        if half:
            scores[row]["other_melody"] = float(np.mean(list(map(agreement, others, found))))
    return scores


def _copying_scores(tokens: Tokens, training_tokens: Iterable[np.ndarray], window: int) -> Scores:
    # All rows are checked together, because the training tokens can be iterated only once.
    first_codebooks = []
    for excerpts in tokens.values():
        first_codebooks += [excerpt[0].cpu().numpy() for excerpt in excerpts]
    training = (variant[0] for variant in training_tokens)
    shares_by_row = np.reshape(copied_shares(first_codebooks, training, window), (len(tokens), -1))

    scores = {}
    for row, shares in zip(tokens, shares_by_row, strict=True):
        scores[row] = {"copied": float(shares.mean()), "most_copied": float(shares.max())}
    return scores


def _embedding_scores(
    scorer: Scorer, sounds: Sounds, reference: list[np.ndarray], captions: list[str], rate: int
) -> Scores:
    reference_embeddings = None
    if len(reference) > 1 and len(captions) > 1:  # A covariance needs two clips.
        reference_embeddings = scorer.audio(reference, rate)
    captioned = [index for index, caption in enumerate(captions) if caption]
    text_embeddings = None
    if captioned and scorer.embeds_text:
        text_embeddings = scorer.text([captions[index] for index in captioned])

    scores: dict[str, dict[str, float]] = {row: {} for row in sounds}
    with console.progress("Scoring", len(sounds)) as advance:
        for row in sounds:
            embeddings = scorer.audio(sounds[row], rate)
            if reference_embeddings is not None:
                scores[row]["fad"] = frechet(embeddings, reference_embeddings)
            if text_embeddings is not None:
                scores[row]["text_similarity"] = similarity(embeddings[captioned], text_embeddings)
            advance(1)
    return scores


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

    index = _NgramIndex(samples)
    matched = np.zeros((len(samples), longest - window + 1), bool)  # By each window's first frame.
    for clip in training:
        _mark_matches(matched, padded, clip, index, window)
    return [_covered_share(sample, starts, window) for sample, starts in zip(samples, matched, strict=True)]


class _NgramIndex:
    """The positions of the samples' n-grams, sorted by n-gram for binary search."""

    def __init__(self, samples: Sequence[np.ndarray]) -> None:
        starts, ngrams = zip(*map(_ngrams, samples), strict=True)
        numbers = np.repeat(np.arange(len(samples)), list(map(len, ngrams)))
        all_ngrams = np.concatenate(ngrams)
        order = np.argsort(all_ngrams)
        self._ngrams = all_ngrams[order]
        self._starts = np.concatenate(starts)[order]
        self._numbers = numbers[order]
        self._sample_count = len(samples)

    def alignments(self, clip: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Two [N] arrays: a sample's number, and an offset into `clip` at which the two share an n-gram."""
        clip_starts, ngrams = _ngrams(clip)
        first = np.searchsorted(self._ngrams, ngrams, "left")
        counts = np.searchsorted(self._ngrams, ngrams, "right") - first
        # Concatenate each n-gram's range of hits, from `first` to `first + count`.
        range_offsets = counts.cumsum() - counts
        hits = np.arange(counts.sum()) + np.repeat(first - range_offsets, counts)
        shifts = np.repeat(clip_starts, counts) - self._starts[hits]
        # Packing each pair into one integer makes removing duplicates fast.
        pairs = np.unique(shifts * self._sample_count + self._numbers[hits])
        shifts, numbers = np.divmod(pairs, self._sample_count)
        return numbers, shifts


def _mark_matches(matched: np.ndarray, samples: np.ndarray, clip: np.ndarray, index: _NgramIndex, window: int) -> None:
    """Set `matched` at the start of each window of the [N, T] samples that agrees with a window of the clip."""
    length = samples.shape[1]
    padded_clip = np.pad(clip.astype(np.int32), length, constant_values=CLIP_PADDING)
    shifted_clips = sliding_window_view(padded_clip, length)
    all_numbers, all_shifts = index.alignments(clip)
    for first in range(0, len(all_numbers), ALIGNMENTS_PER_BATCH):
        numbers = all_numbers[first : first + ALIGNMENTS_PER_BATCH]
        shifts = all_shifts[first : first + ALIGNMENTS_PER_BATCH]
        agreeing = _window_sums(samples[numbers] == shifted_clips[length + shifts], window)
        rows, starts = np.nonzero(agreeing >= AGREEMENT * window)
        starts_in_clip = starts + shifts[rows]
        inside = (starts_in_clip >= 0) & (starts_in_clip + window <= len(clip))
        matched[numbers[rows[inside]], starts[inside]] = True


def _window_sums(flags: np.ndarray, window: int) -> np.ndarray:
    """[N, T] to [N, T - window + 1]: how many flags are set in the window that starts at each frame."""
    running = np.pad(flags, ((0, 0), (1, 0))).cumsum(1, dtype=np.int32)
    return running[:, window:] - running[:, :-window]


def _covered_share(sample: np.ndarray, matched: np.ndarray, window: int) -> float:
    """The share of a sample's frames that lie in a matched window with enough different tokens."""
    copied = np.zeros(len(sample), bool)
    for start in np.flatnonzero(matched):
        tokens = sample[start : start + window]
        if len(tokens) == window and len(set(tokens)) >= MIN_DISTINCT_TOKENS:
            copied[start : start + window] = True
    return float(copied.sum() / max(len(sample), 1))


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
    factor_a = _covariance_factor(a)
    factor_b = _covariance_factor(b)
    between_means = (a.mean(0) - b.mean(0)).square().sum()
    trace_a = factor_a.square().sum()
    trace_b = factor_b.square().sum()
    # The trace of sqrt(cov_a @ cov_b). This form stays exact with fewer rows than dimensions.
    trace_of_root = torch.linalg.svdvals(factor_a @ factor_b.T).sum()
    return max(float(between_means + trace_a + trace_b - 2 * trace_of_root), 0.0)


def _covariance_factor(vectors: Tensor) -> Tensor:
    """[N, D] rows F such that F.T @ F is the vectors' covariance."""
    return (vectors - vectors.mean(0)) / (len(vectors) - 1) ** 0.5


def similarity(audio: Tensor, text: Tensor) -> float:
    """The mean cosine between matching rows of two [N, D] tensors."""
    return float((normalize(audio) * normalize(text)).sum(1).mean())
