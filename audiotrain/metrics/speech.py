"""Judging a speech model, always beside real audio and its codec round trip."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from audiotrain.corpus.clip import Clip
from audiotrain.data.sampler import evenly
from audiotrain.metrics.base import Metric, plug_in_scores
from audiotrain.metrics.intelligibility import Listener, error_rates
from audiotrain.metrics.naturalness import MosPredictor
from audiotrain.metrics.speakers import References, SpeakerEncoder
from audiotrain.models.voice import TTSModel
from audiotrain.utils import console, registry
from audiotrain.utils.errors import UserError, listing
from audiotrain.utils.randomness import random_state_kept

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
    listener: Listener,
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


def _listen(listener: Listener, utterances: list[Utterance], rate: int, row: str) -> None:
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
