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
from audiotrain.labelling.embeddings import SpeakerEncoder
from audiotrain.metrics.base import Metric, plug_in_scores
from audiotrain.models.tts import TTSModel
from audiotrain.text.documents import without_markup
from audiotrain.text.normalisation import normalise
from audiotrain.utils import console, registry
from audiotrain.utils.devices import preserve_random_state, seeded
from audiotrain.utils.errors import UserError, first_line, listing
from audiotrain.utils.hub import import_without, transformers_quieted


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
    sound: np.ndarray = field(default_factory=lambda: np.zeros(0))
    transcript: str = ""
    scores: dict[str, float] = field(default_factory=dict)

    def words(self, language: str) -> str:
        """What should be heard. A line may have markup, and a clip's transcript has none."""
        return self.text if self.clip else without_markup(self.text, language)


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
    clips = [clip for clip in held_out if any(map(str.isalnum, clip.text))]
    if not clips:
        raise UserError("There is no held-out clip with a transcript. Give some with --dset PATH.")
    if len(clips) < len(held_out):
        console.warn(f"clips without words are left out: {len(held_out) - len(clips)}.")
    clips = evenly(clips, limit)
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
            try:
                predictor = MosPredictor(model.device)
                _score(rows, "mos", "Predicting MOS", lambda utterance: predictor(utterance.sound, rate))
            except UserError as error:  # Distill-MOS is not installed.
                results["not_measured"].append(str(error))
        if "speaker_similarity" not in plug_ins:
            results["not_measured"] += _add_speaker_similarity(model, rows, [*held_out, *trained_on])

        for row, utterances in rows.items():
            texts = [utterance.words(model.speaking.language) for utterance in utterances]
            transcripts = [utterance.transcript for utterance in utterances]
            results[row] = error_rates(texts, transcripts, model.speaking.language)
            for measure in ("mos", "speaker_similarity"):
                if scores := [utterance.scores[measure] for utterance in utterances if measure in utterance.scores]:
                    results[row][measure] = fmean(scores)
            sounds = {row: [utterance.sound for utterance in utterances]}
            results[row] |= plug_in_scores(metrics, sounds, texts, rate)[row]

    if text_file:
        # Scores are comparable only on the same lines, and a file can be edited without being renamed.
        digest = hashlib.sha256("\n".join(lines).encode()).hexdigest()[:8]
        results["text_file"] = {"name": text_file.name, "lines": len(lines), "digest": digest}
        results["line_transcripts"] = _transcripts({"model": rows.pop("model")})
    results["transcripts"] = _transcripts(rows)
    return results


def _make_rows(model: TTSModel, clips: list[Clip], lines: list[str], seed: int) -> Rows:
    rows: Rows = {"real": [Utterance(clip.text, clip.speaker, clip, clip.read(model.sample_rate)) for clip in clips]}
    round_trips = (model.to_audio(model.to_tokens(real.sound)) for real in rows["real"])
    rows["codec"] = [Utterance(clip.text, clip.speaker, clip, next(round_trips)) for clip in clips]
    rows["model"] = [Utterance(clip.text, clip.speaker, clip) for clip in clips]
    if lines:  # The speakers keep their proportions, so that the rows are comparable.
        speakers = sorted(clip.speaker for clip in clips)
        places = (int((number + 0.5) * len(speakers) / len(lines)) for number in range(len(lines)))
        rows["model"] = [Utterance(line, speakers[place], None) for line, place in zip(lines, places, strict=True)]

    by_voice = defaultdict(list)
    for utterance in rows["model"]:
        by_voice[utterance.speaker if utterance.speaker in model.speakers else None].append(utterance)
    unknown = sorted({utterance.speaker for utterance in rows["model"]} - {"", *model.speakers})
    if unknown and model.speakers:
        console.warn(f"the model has no voice for {listing(unknown)}, and says their texts in its default one.")
    for number, (voice, utterances) in enumerate(by_voice.items()):
        texts = [utterance.text for utterance in utterances]
        sounds = model.generate(texts, speaker=voice, seed=seed + number, markup=bool(lines))
        for utterance, sound in zip(utterances, sounds, strict=True):
            utterance.sound = sound
    return rows


def _add_speaker_similarity(model: TTSModel, rows: Rows, real_clips: list[Clip]) -> list[str]:
    """Score every utterance, and return the reasons for what could not be measured."""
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
    words = normalise(text, language, digit_by_digit).lower().replace("'", "")
    kept = (letter if unicodedata.category(letter).startswith(WORD_CATEGORIES) else " " for letter in words)
    return " ".join("".join(kept).split())


def error_rates(texts: Sequence[str], transcripts: Sequence[str], language: str) -> dict[str, float]:
    """The corpus-level word error rate ("wer") and character error rate ("cer") of the transcripts."""
    references = [comparable(text, language) for text in texts]
    hypotheses = []
    for transcript, reference in zip(transcripts, references, strict=True):
        # Whisper writes "1234" for both "one two three four" and the number, so the closer reading is used.
        as_digits = comparable(re.sub("[.,:-]", " ", transcript), language, digit_by_digit=True)
        hypotheses.append(min(comparable(transcript, language), as_digits, key=partial(jiwer.wer, reference)))
    return {"wer": float(jiwer.wer(references, hypotheses)), "cer": float(jiwer.cer(references, hypotheses))}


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
        return [clip for clip in chosen if without is None or not share_audio(clip, without)][:REFERENCE_CLIPS]

    def similarity(self, sound: np.ndarray, rate: int, speaker: str, without: Clip | None = None) -> float:
        """The cosine between a clip's embedding and the mean embedding of the speaker's `others`."""
        centroid = np.mean([self._embedding(clip) for clip in self.others(speaker, without)], axis=0)
        length = np.linalg.norm(centroid) or 1
        return float(self._encoder(sound, rate) @ centroid / length)

    def _embedding(self, clip: Clip) -> np.ndarray:
        key = (clip.path, clip.start, clip.duration)
        if key not in self._embeddings:
            self._embeddings[key] = self._encoder(clip.read(RATE), RATE)
        return self._embeddings[key]


def share_audio(a: Clip, b: Clip) -> bool:
    """Whether two clips overlap in the same file, or in copies of one file."""
    same_file = a.path == b.path or (bool(a.digest) and a.digest == b.digest)
    return same_file and a.start < b.start + b.duration and b.start < a.start + a.duration
