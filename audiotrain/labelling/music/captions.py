"""From tracks to rows of caption tags. What a file says of itself wins over what is measured."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from audiotrain.corpus.clip import CAPTION_TAGS, Clip
from audiotrain.labelling.memory import identity_of_model, once_each
from audiotrain.labelling.music.measuring import Measures, import_librosa, measure
from audiotrain.labelling.music.tagging import SINGING, Tagger
from audiotrain.labelling.rows import Row, model_labelled
from audiotrain.text.captions import caption
from audiotrain.utils import console
from audiotrain.utils.errors import UserError
from audiotrain.utils.pretrained import public_name

DEFAULT_CLAP = "laion/clap-htsat-unfused"
ESTIMATORS = "audiotrain's signal analysis and Silero VAD"
LOUD_LUFS = -12
QUIET_LUFS = -24
# A track has vocals if a voice is heard for this long, or in this share of a short one.
VOCAL_SECONDS = 3.0
VOCAL_SHARE = 0.15
VOCALS = "vocals"


def label_music(tracks: Sequence[Clip], clap: str | None, device: torch.device, cache: Path) -> list[Row]:
    import_librosa()  # Before any model is downloaded.
    tagger = _tagger(clap, device)
    all_tags = _tags_of(tracks, tagger, cache) if tagger else [{} for _ in tracks]
    maker = f"{ESTIMATORS}, and {public_name(tagger.name)}" if tagger else ESTIMATORS
    rows = [
        Row(track, _fields(track, measures, tags) | model_labelled(maker))
        for track, measures, tags in zip(tracks, _measures_of(tracks, cache), all_tags, strict=True)
    ]

    for name, noun in (("key", "key"), ("bpm", "tempo")):
        in_doubt = sum(not row.fields[name] for row in rows)
        if in_doubt:
            console.info(
                f"The {noun} is in doubt, and left out, for {in_doubt:,} of {console.count(len(rows), 'track')}."
            )
    fullest = max((caption(row.fields["text"], row.fields) for row in rows), key=len)
    console.info(f"The columns make captions such as: {fullest}")
    return rows


def _tagger(name: str | None, device: torch.device) -> Tagger | None:
    if name == "none":
        return None
    try:
        return Tagger(name or DEFAULT_CLAP, device)
    except UserError as error:
        if name:
            raise
        console.warn(f"genre, instrument and mood come only from the files' own tags. {error}")
        return None


def _measures_of(tracks: Sequence[Clip], cache: Path) -> list[Measures]:
    def work(missing: list[Clip]) -> Iterator[list[Any]]:
        with console.progress("Measuring", sum(track.duration for track in missing)) as advance:
            for track in missing:
                yield [measure(track, advance)]

    return [Measures(*fields) for fields in once_each(tracks, lambda track: ("measures", track.recording), work, cache)]


def _tags_of(tracks: Sequence[Clip], tagger: Tagger, cache: Path) -> list[dict[str, str]]:
    def work(missing: list[Clip]) -> Iterator[list[Any]]:
        with console.progress("Tagging", len(missing)) as advance:
            for track in missing:
                yield [tagger(track)]
                advance(1)

    model = identity_of_model(tagger.name)
    return once_each(tracks, lambda track: ("tags", model, track.recording), work, cache)


def _fields(track: Clip, measures: Measures, heard: dict[str, str]) -> dict[str, str]:
    found = heard | {"key": measures.key, "bpm": str(measures.bpm or "")}
    fields = {"text": track.text} | {name: track.tags.get(name) or found.get(name, "") for name in CAPTION_TAGS}
    fields["keywords"] = ", ".join(filter(None, [fields["keywords"], _loudness_in_words(measures.lufs)]))
    has_vocals = measures.voice_seconds >= min(VOCAL_SECONDS, VOCAL_SHARE * track.duration)
    fields["flag"] = VOCALS if has_vocals or heard.get("voice") == SINGING else ""
    fields["lufs"] = "" if measures.lufs is None else str(measures.lufs)
    fields["split"] = track.split if track.split != "train" else ""
    return fields | {name: value for name, value in track.tags.items() if name not in fields}


def _loudness_in_words(lufs: float | None) -> str:
    if lufs is None:
        return ""
    if lufs >= LOUD_LUFS:
        return "loud"
    return "quiet" if lufs <= QUIET_LUFS else "medium volume"
