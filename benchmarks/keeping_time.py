"""Whether a music model keeps the time that it is asked for: in clips, after a minute, in continuations and loops.

python benchmarks/keeping_time.py RUN [CONTROL]

CONTROL is the same training with conditioners.beat.use=false, to which the tempo is only a word in the text. The
reference is the codec's round trip of excerpts of the run's own songs that have a clear beat.
"""

import sys
import tempfile
from pathlib import Path

import librosa
import numpy as np

import audiotrain
from audiotrain import audio
from audiotrain.corpus.clip import Clip
from audiotrain.data.beats import beats_of
from audiotrain.metrics import musical
from audiotrain.models.base import AudioLM
from audiotrain.utils import console
from audiotrain.utils.cache_store import cache_folder

SECONDS = 8
TEMPOS = list(range(80, 151, 2))
EXCERPTS_OF_EACH_SONG = 3
LONG_TEMPOS = TEMPOS[::5]
LONG_SECONDS = 60
CONTINUED_SECONDS = 20
LOOP_TEMPOS = TEMPOS[::2]
LOOP_BARS = 4

Judged = tuple[np.ndarray, np.ndarray]  # Samples, and the times at which their beats should fall.


def report(title: str, clips: list[Judged], rate: int, reference: float | None = None) -> float:
    """Print a row, and return its pulse."""
    periods = [float(np.median(np.diff(beats))) for _, beats in clips]
    estimates = [musical.estimate_tempo(samples, rate) for samples, _ in clips]
    at_tempo = np.mean([musical.same_tempo(60 / period, bpm) for period, bpm in zip(periods, estimates, strict=True)])
    on_beat = np.mean([musical.is_on_the_beat(samples, rate, beats) for samples, beats in clips])
    pulse = float(
        np.mean([musical.pulse_at(clip[0], rate, period) for clip, period in zip(clips, periods, strict=True)])
    )
    share = f"{pulse / reference:.0%}" if reference else ""
    print(f"{title:34}{len(clips):6}{at_tempo:10.0%}{on_beat:13.0%}{pulse:7.2f}{share:>15}", flush=True)
    return pulse


def last_seconds(samples: np.ndarray, rate: int, period: float, first_beat: float = 0.0) -> Judged:
    start = len(samples) / rate - SECONDS
    return samples[-SECONDS * rate :], np.arange((first_beat - start) % period, SECONDS, period)


def excerpts(songs: list[Clip], rate: int) -> list[Judged]:
    """From across each song, where its beat is clear throughout."""
    found = []
    for song, beats in zip(songs, beats_of(songs, cache_folder()), strict=True):
        for start in np.linspace(0, song.duration - SECONDS, EXCERPTS_OF_EACH_SONG + 2)[1:-1]:
            inside = beats[(beats["time"] >= start) & (beats["time"] < start + SECONDS)]
            if inside["period"].sum() > SECONDS - 1:
                found.append((song.read(rate, start, SECONDS * rate), inside["time"] - start))
    return found


def at_tempos(model: AudioLM, tempos: list[int], seconds: int) -> list[Judged]:
    clips = model.generate([f"{bpm} bpm" for bpm in tempos], duration=seconds, seed=0)
    return [last_seconds(clip, model.sample_rate, 60 / bpm) for clip, bpm in zip(clips, tempos, strict=True)]


def continuations(model: AudioLM, prompts: list[Judged]) -> list[Judged]:
    """The beats are those of the whole song, carried on. The model is given only the excerpt."""
    rate, continued = model.sample_rate, []
    with tempfile.TemporaryDirectory() as folder:
        for seed, (samples, beats) in enumerate(prompts):
            path = Path(folder, f"{seed}.wav")
            audio.write(path, samples, rate)
            period, first_beat = np.polyfit(np.arange(len(beats)), beats - SECONDS, 1)
            clip = model.generate(prompt_audio=path, duration=CONTINUED_SECONDS, seed=seed)
            continued.append(last_seconds(clip, rate, period, first_beat))
    return continued


def changes_across_bar_lines(samples: np.ndarray, rate: int, beats: float) -> np.ndarray:
    """The distance in dB between the mean mel spectra of so many beats before and after each bar line, seam first."""
    bar = len(samples) / LOOP_BARS
    span = round(beats * bar / 4)
    repeated = np.tile(samples, 3)[len(samples) - span :]

    def spectrum(start: int) -> np.ndarray:
        mel = librosa.feature.melspectrogram(y=repeated[start : start + span], sr=rate, n_fft=1024, n_mels=64)
        return librosa.power_to_db(mel.mean(1), top_db=None)

    lines = [round(number * bar) for number in range(LOOP_BARS)]
    return np.array([np.abs(spectrum(line) - spectrum(line + span)).mean() for line in lines])


def main(path: str, control_path: str | None = None) -> None:
    run = audiotrain.Run(path)
    model = run.load(device="cpu")
    control = audiotrain.load(control_path, device="cpu") if control_path else None
    rate = model.sample_rate
    real = excerpts(list(audiotrain.check(run.config["datasource"]["train"]).clips), rate)

    print(f"{'':34}{'clips':>6}{'at tempo':>10}{'on the beat':>13}{'pulse':>7}{'of round trip':>15}")
    report("real", real, rate)
    reference = report("round trip", [(model.to_audio(model.to_tokens(x)), beats) for x, beats in real], rate)
    for name, one in (("grid", model), ("no grid", control)):
        if one:
            report(f"{name}: {SECONDS} s", at_tempos(one, TEMPOS, SECONDS), rate, reference)
            report(f"{name}: the end of a minute", at_tempos(one, LONG_TEMPOS, LONG_SECONDS), rate, reference)
            report(f"{name}: the end of a continuation", continuations(one, real[::2]), rate, reference)

    for title, is_loop in (("loop", True), ("repeated without --loop", False)):
        clips = [model.generate(bpm=bpm, bars=LOOP_BARS, loop=is_loop, seed=bpm) for bpm in LOOP_TEMPOS]
        for beats in (0.25, 1, 4):
            changes = np.array([changes_across_bar_lines(clip, rate, beats) for clip in clips])
            seam, others = changes[:, 0].mean(), changes[:, 1:].mean()
            print(f"{title}, over {beats:g} beats: {seam:.2f} dB at the seam, {others:.2f} dB at other bar lines")


if __name__ == "__main__":
    with console.muted():
        main(*sys.argv[1:])
