"""On one corpus of speech: the spectral codec's cost in word errors, the padding, and a phoneme run's step time.

    python benchmarks/speech_figures.py DATA FOLDER [codec|steps]

`codec` measures only the first two, and `steps` only the last.
"""

import statistics
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import audiotrain
from audiotrain import audio
from audiotrain.commands.held_out import evaluation_data
from audiotrain.data.sampler import BucketSampler, Sampler
from audiotrain.metrics.speech import EvaluationASR, error_rates
from audiotrain.models.tts import TTSModel

TIMED_RUN_STEPS = 30
WARM_UP_STEPS = 5
CODEC_RUN_STEPS = 6  # Only that run's fitted codec and its split are used.

# The batches whose padding is measured.
BATCHES = 2000
BATCH_SIZE = 16
FRAME_RATE = 50
SPEEDS = (0.9, 1, 1.1)


def train(data: str, run_dir: Path, steps: int, *overrides: str) -> audiotrain.Run:
    """Through the real command, whose steps are the ones to time."""
    audiotrain.run(
        "solver=tts/mini",
        f"dset={data}",
        f"run_dir={run_dir}",
        f"optim.steps={steps}",
        "datasource.valid_fraction=0.1",
        "cache.variants=1",
        "logging.every_steps=1",
        "generate.every_steps=0",
        *overrides,
    )
    return audiotrain.Run(run_dir)


def seconds_per_step(run: audiotrain.Run) -> float:
    return statistics.mean(record["time/step"] for record in run.metrics[WARM_UP_STEPS:])


def print_step_times(data: str, folder: Path) -> None:
    characters = train(data, folder / "characters", TIMED_RUN_STEPS, "speech.phonemes=false")
    phonemes = train(data, folder / "phonemes", TIMED_RUN_STEPS, "speech.phonemes=true")
    seconds = {"characters": seconds_per_step(characters), "phonemes": seconds_per_step(phonemes)}
    print("seconds a step:", seconds)


def padding_share(clips: Sequence[audiotrain.Clip]) -> float:
    """Of the frames in bucketed batches, where each clip has a variant at each speed."""
    durations = np.array([clip.duration for clip in clips])
    frames = np.ceil(FRAME_RATE * durations[:, None] / SPEEDS)  # [clips, variants]
    sampler = BucketSampler(Sampler(clips, BATCH_SIZE, seed=0, on_duration=False), frames)
    batches = []
    for step in range(BATCHES):
        batches.append([frames[clip, variant] for clip, variant in sampler(step)])
    lengths = np.array(batches)
    padded_lengths = lengths.max(axis=1)
    return 1 - lengths.mean() / padded_lengths.mean()


def print_codec_errors(model: TTSModel, held_out: Sequence[audiotrain.Clip]) -> None:
    language = model.speaking.language
    listener = EvaluationASR("openai/whisper-base", language, model.device)
    texts = [clip.text for clip in held_out]
    words = sum(len(text.split()) for text in texts)
    print(f"{len(held_out)} prompts that the codec was not fitted on, {words} words")

    real = [audio.read(clip.path, model.sample_rate) for clip in held_out]
    round_trips = [model.to_audio(model.to_tokens(waveform)) for waveform in real]
    for title, waveforms in {"real": real, "round trip": round_trips}.items():
        transcripts = listener(waveforms, model.sample_rate)
        print(title, error_rates(texts, transcripts, language), flush=True)


def main(data: str, folder: Path, only: str = "") -> None:
    if only != "codec":
        print_step_times(data, folder)
    if only != "steps":
        model = train(data, folder / "codec", CODEC_RUN_STEPS).load()
        clips = evaluation_data(model)
        print(f"padding: {padding_share(clips.trained_on):.1%}")
        print_codec_errors(model, clips.held_out)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), *sys.argv[3:])
