"""Evaluating a speech model: word and character error rates, predicted MOS, and speaker similarity."""

import hashlib
import io
import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple

import jiwer
import numpy as np
import soxr
import torch

from audiotrain.corpus.clip import Clip
from audiotrain.data.sampler import evenly
from audiotrain.labelling.asr import MAX_TOKENS, RATE, SPARE_TOKENS, Whisper, repeats_itself
from audiotrain.labelling.speakers import SpeakerEncoder
from audiotrain.metrics.base import Metric, plug_in_scores
from audiotrain.models.tts import TTSModel
from audiotrain.text.normalisation import normalise
from audiotrain.utils import console, registry
from audiotrain.utils.devices import preserve_random_state, seeded
from audiotrain.utils.errors import UserError, first_line, listing
from audiotrain.utils.hub import import_without, transformers_quieted

DIGEST_LENGTH = 8


class TextFile(NamedTuple):
    """Lines for the model to say, in place of the held-out clips' texts."""

    name: str
    lines: list[str]


@dataclass
class Utterance:
    """One clip to score, with its ASR transcript and its scores."""

    text: str
    speaker: str
    clip: Clip | None  # The held-out clip that it corresponds to. None for a line of a text file.
    sound: np.ndarray
    transcript: str = ""
    scores: dict[str, float] = field(default_factory=dict)


Rows = dict[str, list[Utterance]]  # By row: real, codec and model.


def evaluate(
    model: TTSModel,
    held_out: Sequence[Clip],
    asr: "EvaluationASR",
    limit: int,
    seed: int,
    metrics: Sequence[Metric] = (),
    trained_on: Sequence[Clip] = (),
    text_file: TextFile | None = None,
) -> dict[str, Any]:
    """Scores for the rows real, codec and model, every clip's transcript, and why anything is "not_measured".

    The model speaks each text once, with its own defaults: the texts of at most `limit` clips, or as many lines of
    `text_file`. `trained_on` adds reference clips for speaker similarity. Each of `metrics` scores every row.
    """
    clips = evenly(_with_words(held_out), limit)
    lines = evenly(text_file.lines, limit) if text_file else []
    rate = model.sample_rate
    results: dict[str, Any] = {"asr": asr.name, "clips": len(clips), "not_measured": []}

    with preserve_random_state(model.device):
        rows = _make_rows(model, clips, lines, seed)
        for row, utterances in rows.items():
            transcripts = asr([utterance.sound for utterance in utterances], rate, f"Transcribing ({row})")
            for utterance, transcript in zip(utterances, transcripts, strict=True):
                utterance.transcript = transcript
        # A plug-in named "mos" or "speaker_similarity" replaces the built-in measure.
        plug_ins = {registry.kind_of("metric", type(metric)) for metric in metrics}
        if "mos" not in plug_ins:
            results["not_measured"] += _add_mos(model, rows)
        if "speaker_similarity" not in plug_ins:
            results["not_measured"] += _add_speaker_similarity(model, rows, [*held_out, *trained_on])

        for row, utterances in rows.items():
            texts = [utterance.text for utterance in utterances]
            transcripts = [utterance.transcript for utterance in utterances]
            sounds = {row: [utterance.sound for utterance in utterances]}
            plugged_in = plug_in_scores(metrics, sounds, texts, rate)[row]
            results[row] = (
                error_rates(texts, transcripts, model.speaking.language) | _mean_scores(utterances) | plugged_in
            )

    if text_file:
        # Scores are comparable only on the same lines, and a file can be edited without being renamed.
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


# Making the audio.


def _make_rows(model: TTSModel, clips: list[Clip], lines: list[str], seed: int) -> Rows:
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
        speakers = _assign_speakers(speakers, len(lines))
        sources = [None] * len(lines)
    sounds = _speak(model, texts, speakers, seed)
    rows["model"] = list(map(Utterance, texts, speakers, sources, sounds))
    return rows


def _assign_speakers(speakers: list[str], lines: int) -> list[str]:
    """A speaker for each line, in the same proportions as `speakers`, so that the rows are comparable."""
    in_order = sorted(speakers)
    return [in_order[int((line + 0.5) * len(in_order) / lines)] for line in range(lines)]


def _speak(model: TTSModel, texts: list[str], speakers: list[str], seed: int) -> list[np.ndarray]:
    """Generate each text with its speaker's voice, or with the default voice if the model lacks that speaker."""
    unknown = sorted(set(speakers) - {"", *model.speakers})
    if unknown and model.speakers:
        console.warn(f"the model has no voice for {listing(unknown)}, and says their texts in its default one.")
    indices_by_voice: dict[str | None, list[int]] = defaultdict(list)
    for index, speaker in enumerate(speakers):
        voice = speaker if speaker in model.speakers else None
        indices_by_voice[voice].append(index)

    speech: dict[int, np.ndarray] = {}
    for number, (voice, indices) in enumerate(indices_by_voice.items()):
        sounds = model.generate([texts[index] for index in indices], speaker=voice, seed=seed + number)
        speech.update(zip(indices, sounds, strict=True))
    return [speech[index] for index in range(len(texts))]


# Scoring the audio. Each `_add_*` function returns the reasons for what it could not measure.


def _add_mos(model: TTSModel, rows: Rows) -> list[str]:
    try:
        predictor = MosPredictor(model.device)
    except UserError as error:  # Distill-MOS is not installed.
        return [str(error)]
    _score(rows, "mos", "Predicting MOS", lambda utterance: predictor(utterance.sound, model.sample_rate))
    return []


def _add_speaker_similarity(model: TTSModel, rows: Rows, real_clips: list[Clip]) -> list[str]:
    try:
        references = SpeakerReferences(SpeakerEncoder(model.device), real_clips)
    except UserError as error:  # The encoder's weights cannot be downloaded.
        return [str(error)]

    # Speakers are chosen by the real audio, so that every row is a mean over the same speakers.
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


def _score(rows: Rows, measure: str, title: str, metric: Callable[[Utterance], float]) -> None:
    with console.progress(title, sum(map(len, rows.values()))) as advance:
        for utterances in rows.values():
            for utterance in utterances:
                utterance.scores[measure] = metric(utterance)
                advance(1)


# Collecting the results.


def _mean_scores(utterances: list[Utterance]) -> dict[str, float]:
    by_measure = defaultdict(list)
    for utterance in utterances:
        for measure, score in utterance.scores.items():
            by_measure[measure].append(score)
    return {measure: fmean(scores) for measure, scores in by_measure.items()}


def _transcripts(rows: Rows) -> list[dict[str, Any]]:
    """For each text, the transcript and the scores in each of these rows."""
    records = []
    for utterances in zip(*rows.values(), strict=True):
        first = utterances[0]
        record: dict[str, Any] = {"path": first.clip.path} if first.clip else {}
        record |= {"speaker": first.speaker, "text": first.text}
        record |= {row: utterance.transcript for row, utterance in zip(rows, utterances, strict=True)}
        record["scores"] = {row: utterance.scores for row, utterance in zip(rows, utterances, strict=True)}
        records.append(record)
    return records


# Intelligibility: error rates of Whisper's transcripts.

ASR_BATCH_SIZE = 8  # On every device, since sampling at a higher temperature depends on the batch.
TEMPERATURES = (0.0, 0.2, 0.4, 0.6, 0.8, 1.0)
WORD_CATEGORIES = ("L", "M", "N")  # Unicode's letters, marks and numbers.


class EvaluationASR(Whisper):
    """Whisper in a fixed language, with no hint of the expected text.

    Decoding is greedy. As in Whisper's own recipe, a transcript that loops is decoded again at higher temperatures.
    """

    def __init__(self, name: str, language: str, device: torch.device) -> None:
        super().__init__(name, device)
        self.batch_size = ASR_BATCH_SIZE
        self.code = self.code_of(language) if self.languages else "en"
        self.options = {"language": self.code, "task": "transcribe"} if self.languages else {}

    @torch.no_grad()
    @transformers_quieted()
    def __call__(self, sounds: Sequence[np.ndarray], rate: int, title: str = "Transcribing") -> list[str]:
        """Each 1-D clip's transcript. `title` names the progress bar."""
        chunks = self.split_to_fit([soxr.resample(sound, rate, RATE) for sound in sounds], self.code)
        with console.progress(title, sum(map(len, chunks))) as advance:
            return [" ".join(texts) for texts in self.map_chunks(partial(self._transcribe, advance=advance), chunks)]

    def _transcribe(self, batch: Sequence[np.ndarray], advance: Callable[[int], None]) -> list[str]:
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
        advance(len(batch))
        return texts


def comparable(text: str, language: str, digit_by_digit: bool = False) -> str:
    """A text as WER compares it: normalised, in lower case and without punctuation."""
    words = normalise(text, language, digit_by_digit).replace("'", "")
    kept = (letter if unicodedata.category(letter).startswith(WORD_CATEGORIES) else " " for letter in words)
    return " ".join("".join(kept).split())


def error_rates(texts: Sequence[str], transcripts: Sequence[str], language: str) -> dict[str, float]:
    """The corpus-level word error rate ("wer") and character error rate ("cer") of the transcripts."""
    references = [comparable(text, language) for text in texts]
    hypotheses = [
        _closer_reading(transcript, reference, language)
        for transcript, reference in zip(transcripts, references, strict=True)
    ]
    return {"wer": float(jiwer.wer(references, hypotheses)), "cer": float(jiwer.cer(references, hypotheses))}


def _closer_reading(transcript: str, reference: str, language: str) -> str:
    """Whisper writes "1234" for both "one two three four" and the number, so the closer reading is used."""
    as_numbers = comparable(transcript, language)
    as_digits = comparable(re.sub("[.,:-]", " ", transcript), language, digit_by_digit=True)
    return min(as_numbers, as_digits, key=lambda reading: jiwer.wer(reference, reading))


# Naturalness.

MOS_RATE = 16000
# Distill-MOS batches a window for each second of a clip, which for a minute would take gigabytes.
LONGEST_SECONDS = 10


class MosPredictor:
    """Predicts the mean opinion score (MOS) of speech with Microsoft's Distill-MOS, whose package has the weights."""

    def __init__(self, device: torch.device) -> None:
        try:
            distillmos = import_without("distillmos", unused="torchaudio")
        except ImportError as error:
            raise UserError(f"MOS needs Distill-MOS ({first_line(error)}): pip install distillmos") from error
        with preserve_random_state(device), redirect_stdout(io.StringIO()):  # The model prints its weights' path.
            self._model = distillmos.ConvTransformerSQAModel().eval().to(device)
        self._device = device

    @torch.no_grad()
    def __call__(self, sound: np.ndarray, rate: int) -> float:
        """From 1 to 5. Long audio is scored in equal parts, which are averaged."""
        samples = torch.from_numpy(soxr.resample(sound, rate, MOS_RATE)).to(self._device)
        parts = max(1, math.ceil(len(samples) / (LONGEST_SECONDS * MOS_RATE)))
        scores = [self._model(part[None]).item() for part in samples.tensor_split(parts)]
        return float(np.mean(scores))


# Speaker similarity.

REFERENCE_CLIPS = 10


class SpeakerReferences:
    """Speaker embeddings of a few real clips of each speaker. Clips without a speaker count as one speaker."""

    def __init__(self, encoder: SpeakerEncoder, clips: Sequence[Clip]) -> None:
        self._encoder = encoder
        self._clips: dict[str, list[Clip]] = defaultdict(list)
        for clip in clips:
            self._clips[clip.speaker].append(clip)
        self._embeddings: dict[tuple[str, float, float], np.ndarray] = {}

    def others(self, speaker: str, without: Clip | None) -> list[Clip]:
        """The speaker's reference clips. None of them shares any audio with `without`."""
        chosen = evenly(self._clips[speaker], REFERENCE_CLIPS + 1)  # One extra, in case it is `without`.
        others = [clip for clip in chosen if without is None or not _share_audio(clip, without)]
        return others[:REFERENCE_CLIPS]

    def similarity(self, sound: np.ndarray, rate: int, speaker: str, without: Clip | None = None) -> float:
        """The cosine between a clip's embedding and the mean embedding of the speaker's `others`."""
        centroid = np.mean([self._embedding(clip) for clip in self.others(speaker, without)], axis=0)
        length = np.linalg.norm(centroid) or 1
        return float(self._encoder(sound, rate) @ centroid / length)

    def _embedding(self, clip: Clip) -> np.ndarray:
        key = (clip.path, clip.start, clip.duration)
        if key not in self._embeddings:
            sound = clip.read(RATE)
            self._embeddings[key] = self._encoder(sound, RATE)
        return self._embeddings[key]


def _share_audio(a: Clip, b: Clip) -> bool:
    """Whether two clips overlap in the same file, or in copies of one file."""
    same_file = a.path == b.path or (bool(a.digest) and a.digest == b.digest)
    return same_file and a.start < b.start + b.duration and b.start < a.start + a.duration
