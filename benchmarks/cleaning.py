"""What `datasource.clean=auto` does to one speaker's clips, heard through the vocoder as a voice hears them.

python benchmarks/cleaning.py DATA [--speaker NAME] [--dry FOLDER] [--asr MODEL] [--clips N]
"""

import argparse
from dataclasses import replace

import numpy as np
import torch

from audiotrain.codec.source_filter import analyse, bandwidth_of, synthesise
from audiotrain.corpus.clip import Clip
from audiotrain.corpus.clip_table import Corpus, as_heard
from audiotrain.corpus.load import load_corpus
from audiotrain.corpus.rooms import with_room
from audiotrain.corpus.summary import room_lines
from audiotrain.labelling.embeddings import SpeakerEncoder
from audiotrain.metrics.speech import EvaluationASR, MosPredictor, SpeakerReferences, error_rates
from audiotrain.text.transcripts import language_of
from audiotrain.utils.cache_store import cache_folder

RATE = 32000
STEP = 320
CPU = torch.device("cpu")


def speakers_corpus(folder: str, speaker: str | None) -> Corpus:
    corpus = load_corpus({"train": [folder]}, cache_folder(), valid_fraction=0)
    return replace(corpus, clips=[clip for clip in corpus.clips if speaker in (None, clip.speaker)])


def through_vocoder(clips: list[Clip]) -> list[np.ndarray]:
    """Analysis and synthesis, without quantisation."""
    sounds = [torch.from_numpy(clip.read(RATE, samples=int(clip.duration * RATE) // STEP * STEP)) for clip in clips]
    top = bandwidth_of(sounds, RATE)
    return [synthesise(analyse(sound, RATE, STEP, top), RATE, STEP, top).numpy() for sound in sounds]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--speaker")
    parser.add_argument("--dry", help="the same speaker without a room, for speaker similarity")
    parser.add_argument("--asr", help="a Whisper model, for error rates")
    parser.add_argument("--clips", type=int, default=16, help="how many clips of 2 to 6 s are scored")
    options = parser.parse_args()
    corpus = with_room(speakers_corpus(options.data, options.speaker), "auto", cache_folder())
    print(*room_lines(corpus), sep="\n")
    sentences = [clip for clip in corpus.clips if 2 < clip.duration < 6]
    clips = sentences[:: max(len(sentences) // options.clips, 1)][: options.clips]
    language = language_of(clips)

    mos = MosPredictor(CPU)
    asr = EvaluationASR(options.asr, language, CPU) if options.asr else None
    dry = speakers_corpus(options.dry or options.data, options.speaker).clips
    references = SpeakerReferences(SpeakerEncoder(CPU), [clip for clip in dry if clip.duration > 2])
    for name, row in {"as recorded": clips, "cleaned": as_heard(clips)}.items():
        sounds = through_vocoder(row)
        scores = {
            "mos": np.mean([mos(sound, RATE) for sound in sounds]),
            "similarity": np.mean([references.similarity(sound, RATE, row[0].speaker) for sound in sounds]),
        }
        if asr:
            scores |= error_rates([clip.text for clip in row], asr(sounds, RATE), language)
        print(f"{name}:", ", ".join(f"{measure} {score:.3f}" for measure, score in scores.items()), flush=True)


if __name__ == "__main__":
    main()
