"""Word and character error rates by Whisper."""

import hashlib
import io
import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from itertools import chain, islice
from statistics import fmean
from typing import Any, NamedTuple

import jiwer
import numpy as np
import soxr
import torch

from audiotrain.corpus.clip import Clip
from audiotrain.data.sampler import evenly
from audiotrain.labelling.asr import MAX_TOKENS, RATE, SPARE_TOKENS, Whisper, repeats_itself
from audiotrain.labelling.speakers import RATE as SPEAKER_RATE
from audiotrain.labelling.speakers import SpeakerEncoder
from audiotrain.metrics.base import Metric, plug_in_scores
from audiotrain.models.voice import TTSModel
from audiotrain.text.normalisation import normalise
from audiotrain.utils import console, registry
from audiotrain.utils.errors import UserError, first_line, listing
from audiotrain.utils.pretrained import import_without, transformers_quieted
from audiotrain.utils.randomness import random_state_kept, seeded

BATCH_SIZE = 8
TEMPERATURES = (0.0, 0.2, 0.4, 0.6, 0.8, 1.0)
WORD_CATEGORIES = ("L", "M", "N")  # Unicode's letters, marks and numbers.


class EvaluationASR(Whisper):
    """Whisper, in a fixed language and with no hint of what was meant.

    It decodes greedily. As in its own recipe, a transcript that loops is decoded again at a higher temperature.
    """

    def __init__(self, name: str, language: str, device: torch.device) -> None:
        super().__init__(name, device)
        self.code = self.code_of(language) if self.languages else "en"
        self.options = {"language": self.code, "task": "transcribe"} if self.languages else {}

    @torch.no_grad()
    @transformers_quieted()
    def __call__(self, sounds: Sequence[np.ndarray], rate: int, title: str = "Listening") -> list[str]:
        """Each sound's transcript. `title` names the progress bar."""
        by_sound = self.split_to_fit([soxr.resample(sound, rate, RATE) for sound in sounds], self.code)
        parts = list(chain.from_iterable(by_sound))
        heard: list[str] = []
        with console.progress(title, len(parts)) as advance:
            for start in range(0, len(parts), BATCH_SIZE):
                batch = parts[start : start + BATCH_SIZE]
                heard += self.in_batches(self._transcribe, batch)
                advance(len(batch))
        in_order = iter(heard)
        return [" ".join(islice(in_order, len(its_parts))) for its_parts in by_sound]

    def _transcribe(self, batch: Sequence[np.ndarray]) -> list[str]:
        features = self.features_of(batch)
        seconds = max(map(len, batch)) / RATE
        limit = min(SPARE_TOKENS + round(self.tokens_per_second(self.code) * seconds), MAX_TOKENS)
        texts = [""] * len(batch)
        rows = list(range(len(batch)))
        with seeded(self.device, 0):  # Any temperature above 0 samples.
            for temperature in TEMPERATURES:
                ids = self.model.generate(features[rows], max_new_tokens=limit, temperature=temperature, **self.options)
                for row, text in zip(rows, self.processor.batch_decode(ids, skip_special_tokens=True), strict=True):
                    texts[row] = text.strip()
                rows = [row for row in rows if repeats_itself(texts[row])]
                if not rows:
                    break
        return texts


def comparable(text: str, language: str, digit_by_digit: bool = False) -> str:
    """Spelled out, in lower case and without punctuation."""
    spelled = normalise(text, language, digit_by_digit).replace("'", "")
    spaced = "".join(character if _is_in_words(character) else " " for character in spelled)
    return " ".join(spaced.split())


def _is_in_words(character: str) -> bool:
    return unicodedata.category(character).startswith(WORD_CATEGORIES)


def error_rates(texts: Sequence[str], transcripts: Sequence[str], language: str) -> dict[str, float]:
    """The transcripts' errors over all words of the texts, and over all their characters."""
    references = [comparable(text, language) for text in texts]
    hypotheses = [
        _nearer_reading(transcript, reference, language)
        for transcript, reference in zip(transcripts, references, strict=True)
    ]
    return {"wer": float(jiwer.wer(references, hypotheses)), "cer": float(jiwer.cer(references, hypotheses))}


def _nearer_reading(transcript: str, reference: str, language: str) -> str:
    """Whisper writes "1234" for both "one two three four" and the number, so the nearer of the two readings counts."""
    as_numbers = comparable(transcript, language)
    as_digits = comparable(re.sub("[.,:-]", " ", transcript), language, digit_by_digit=True)
    return min(as_numbers, as_digits, key=lambda reading: jiwer.wer(reference, reading))


MOS_RATE = 16000
# It scores a window for each second of a clip, all in one batch, which for a minute would take gigabytes.
LONGEST_SECONDS = 10


class MosPredictor:
    """Microsoft's Distill-MOS, whose package carries its weights."""

    def __init__(self, device: torch.device) -> None:
        try:
            distillmos = import_without("distillmos", unused="torchaudio")
        except ImportError as error:
            raise UserError(f"MOS needs Distill-MOS ({first_line(error)}): pip install distillmos") from error
        with random_state_kept(device), redirect_stdout(io.StringIO()):  # It prints where its weights are.
            self._model = distillmos.ConvTransformerSQAModel().eval().to(device)
        self._device = device

    @torch.no_grad()
    def __call__(self, sound: np.ndarray, rate: int) -> float:
        """From 1 to 5. A long sound gets the mean of its equal parts."""
        samples = torch.from_numpy(soxr.resample(sound, rate, MOS_RATE)).to(self._device)
        parts = max(1, math.ceil(len(samples) / (LONGEST_SECONDS * MOS_RATE)))
        scores = [self._model(part[None]).item() for part in samples.tensor_split(parts)]
        return float(np.mean(scores))


REFERENCE_CLIPS = 10


class References:
    """What each speaker really sounds like, from a few clips spread through theirs. Unnamed speakers count as one."""

    def __init__(self, encoder: SpeakerEncoder, clips: Sequence[Clip]) -> None:
        self._encoder = encoder
        self._clips: dict[str, list[Clip]] = defaultdict(list)
        for clip in clips:
            self._clips[clip.speaker].append(clip)
        self._embeddings: dict[tuple[str, float, float], np.ndarray] = {}

    def others(self, speaker: str, without: Clip | None) -> list[Clip]:
        """The speaker's clips to compare with. None of them shares any audio with `without`."""
        chosen = evenly(self._clips[speaker], REFERENCE_CLIPS + 1)  # One is spare, for when it is being scored.
        others = [clip for clip in chosen if without is None or not _share_audio(clip, without)]
        return others[:REFERENCE_CLIPS]

    def similarity(self, sound: np.ndarray, rate: int, speaker: str, without: Clip | None = None) -> float:
        """The cosine between a sound and the mean of those `others`."""
        centroid = np.mean([self._embedding(clip) for clip in self.others(speaker, without)], axis=0)
        length = np.linalg.norm(centroid) or 1
        return float(self._encoder(sound, rate) @ centroid / length)

    def _embedding(self, clip: Clip) -> np.ndarray:
        key = (clip.path, clip.start, clip.duration)
        if key not in self._embeddings:
            sound = clip.read(SPEAKER_RATE)
            self._embeddings[key] = self._encoder(sound, SPEAKER_RATE)
        return self._embeddings[key]


def _share_audio(a: Clip, b: Clip) -> bool:
    """Whether they overlap in one file, or in copies of it."""
    same_file = a.path == b.path or (bool(a.digest) and a.digest == b.digest)
    return same_file and a.start < b.start + b.duration and b.start < a.start + a.duration


DIGEST_LENGTH = 8


class TextFile(NamedTuple):
    """Lines for the model to say, in place of the held-out clips' texts."""

    name: str
    lines: list[str]


@dataclass
class Utterance:
    """One sound to judge, and what the judges made of it."""

    text: str
    speaker: str
    clip: Clip | None  # The held-out clip that it is, or stands for. None for a line of a text file.
    sound: np.ndarray
    heard: str = ""
    scores: dict[str, float] = field(default_factory=dict)


Rows = dict[str, list[Utterance]]  # By row: real, codec and model.


def evaluate(
    model: TTSModel,
    held_out: Sequence[Clip],
    listener: EvaluationASR,
    limit: int,
    seed: int,
    metrics: Sequence[Metric] = (),
    trained_on: Sequence[Clip] = (),
    text_file: TextFile | None = None,
) -> dict[str, Any]:
    """The rows real, codec and model, what was heard in each sound, and why anything is "not_measured".

    The model says each text once, with its own defaults: those of at most `limit` clips, or as many lines of
    `text_file`. `trained_on` adds to the clips that show each speaker's voice. Each of `metrics` scores every row.
    """
    clips = evenly(_with_words(held_out), limit)
    lines = evenly(text_file.lines, limit) if text_file else []
    rate = model.sample_rate
    results: dict[str, Any] = {"asr": listener.name, "clips": len(clips), "not_measured": []}

    with random_state_kept(model.device):
        rows = _three_rows(model, clips, lines, seed)
        for row, utterances in rows.items():
            _listen(listener, utterances, rate, row)
        # A plug-in that has one of these measures' names takes its place.
        plug_ins = {registry.kind_of("metric", type(metric)) for metric in metrics}
        if "mos" not in plug_ins:
            results["not_measured"] += _add_mos(model, rows)
        if "speaker_similarity" not in plug_ins:
            results["not_measured"] += _add_speaker_similarity(model, rows, [*held_out, *trained_on])

        for row, utterances in rows.items():
            texts = [utterance.text for utterance in utterances]
            heard = [utterance.heard for utterance in utterances]
            sounds = {row: [utterance.sound for utterance in utterances]}
            plugged_in = plug_in_scores(metrics, sounds, texts, rate)[row]
            results[row] = error_rates(texts, heard, model.speaking.language) | _mean_scores(utterances) | plugged_in

    if text_file:
        # Scores compare only on the same lines, and a file may be edited under its name.
        digest = hashlib.sha256("\n".join(lines).encode()).hexdigest()[:DIGEST_LENGTH]
        results["text_file"] = {"name": text_file.name, "lines": len(lines), "digest": digest}
        results["line_transcripts"] = _transcripts({"model": rows.pop("model")})
    results["transcripts"] = _transcripts(rows)
    return results


def _with_words(held_out: Sequence[Clip]) -> list[Clip]:
    clips = [clip for clip in held_out if any(map(str.isalnum, clip.text))]
    if not clips:
        raise UserError("There is no held-out clip with a transcript. Give some with --dset PATH.")
    if len(clips) < len(held_out):
        console.warn(f"clips without words are left out: {len(held_out) - len(clips)}.")
    return clips


# Making the sounds.


def _three_rows(model: TTSModel, clips: list[Clip], lines: list[str], seed: int) -> Rows:
    rate = model.sample_rate
    rows: Rows = {"real": [], "codec": []}
    for clip in clips:
        real = clip.read(rate)
        round_trip = model.to_audio(model.to_tokens(real))
        rows["real"].append(Utterance(clip.text, clip.speaker, clip, real))
        rows["codec"].append(Utterance(clip.text, clip.speaker, clip, round_trip))

    texts = [clip.text for clip in clips]
    speakers = [clip.speaker for clip in clips]
    sources: Sequence[Clip | None] = clips
    if lines:
        texts = lines
        speakers = _share_out(speakers, len(lines))
        sources = [None] * len(lines)
    sounds = _speak(model, texts, speakers, seed)
    rows["model"] = list(map(Utterance, texts, speakers, sources, sounds))
    return rows


def _share_out(speakers: list[str], lines: int) -> list[str]:
    """A speaker for each line. Each has the share of the lines that they have of the clips, as in the other rows."""
    in_order = sorted(speakers)
    return [in_order[int((line + 0.5) * len(in_order) / lines)] for line in range(lines)]


def _speak(model: TTSModel, texts: list[str], speakers: list[str], seed: int) -> list[np.ndarray]:
    """Each text, in its speaker's voice where the model has that voice."""
    strangers = sorted(set(speakers) - {"", *model.speakers})
    if strangers and model.speakers:
        console.warn(f"the model has no voice for {listing(strangers)}, and says their texts in its default one.")
    indices_by_voice: dict[str | None, list[int]] = defaultdict(list)
    for index, speaker in enumerate(speakers):
        voice = speaker if speaker in model.speakers else None
        indices_by_voice[voice].append(index)

    speech: dict[int, np.ndarray] = {}
    for number, (voice, indices) in enumerate(indices_by_voice.items()):
        sounds = model.generate([texts[index] for index in indices], speaker=voice, seed=seed + number)
        speech.update(zip(indices, sounds, strict=True))
    return [speech[index] for index in range(len(texts))]


# Judging them. Each `_add` returns the reasons for what it could not measure.


def _listen(listener: EvaluationASR, utterances: list[Utterance], rate: int, row: str) -> None:
    transcripts = listener([utterance.sound for utterance in utterances], rate, f"Listening ({row})")
    for utterance, transcript in zip(utterances, transcripts, strict=True):
        utterance.heard = transcript


def _add_mos(model: TTSModel, rows: Rows) -> list[str]:
    try:
        predictor = MosPredictor(model.device)
    except UserError as error:  # It is not installed.
        return [str(error)]
    _score(rows, "mos", "Predicting MOS", lambda utterance: predictor(utterance.sound, model.sample_rate))
    return []


def _add_speaker_similarity(model: TTSModel, rows: Rows, real_clips: list[Clip]) -> list[str]:
    try:
        references = References(SpeakerEncoder(model.device), real_clips)
    except UserError as error:  # Its weights cannot be downloaded.
        return [str(error)]

    # The real audio decides who counts, so that every row is a mean over the same speakers.
    lone = {utterance.speaker for utterance in rows["real"] if not references.others(utterance.speaker, utterance.clip)}
    scorable = {row: [utterance for utterance in rows[row] if utterance.speaker not in lone] for row in rows}
    if not all(scorable.values()):
        return ["Speaker similarity needs two real clips of a speaker. Give more with --dset PATH."]

    def similarity(utterance: Utterance) -> float:
        return references.similarity(utterance.sound, model.sample_rate, utterance.speaker, without=utterance.clip)

    _score(scorable, "speaker_similarity", "Comparing voices", similarity)
    if lone:
        return [f"Speaker similarity leaves out {listing(sorted(lone))}: it needs two real clips of a speaker."]
    return []


def _score(rows: Rows, measure: str, title: str, judge: Callable[[Utterance], float]) -> None:
    with console.progress(title, sum(map(len, rows.values()))) as advance:
        for utterances in rows.values():
            for utterance in utterances:
                utterance.scores[measure] = judge(utterance)
                advance(1)


# Results.


def _mean_scores(utterances: list[Utterance]) -> dict[str, float]:
    by_measure = defaultdict(list)
    for utterance in utterances:
        for measure, score in utterance.scores.items():
            by_measure[measure].append(score)
    return {measure: fmean(scores) for measure, scores in by_measure.items()}


def _transcripts(rows: Rows) -> list[dict[str, Any]]:
    """For each text, what was heard in each of these rows, and their scores."""
    records = []
    for utterances in zip(*rows.values(), strict=True):
        first = utterances[0]
        record: dict[str, Any] = {"path": first.clip.path} if first.clip else {}
        record |= {"speaker": first.speaker, "text": first.text}
        record |= {row: utterance.heard for row, utterance in zip(rows, utterances, strict=True)}
        record["scores"] = {row: utterance.scores for row, utterance in zip(rows, utterances, strict=True)}
        records.append(record)
    return records
