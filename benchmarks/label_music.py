"""Measure `label` on music whose key and tempo are known.

python benchmarks/label_music.py folk CLIPS OUT     # the folk recipe's renders; OUT then trains on their labels
python benchmarks/label_music.py follows RUN CLIPS  # whether a model of those labels plays what it is asked for
python benchmarks/label_music.py tunes DATA OUT     # whole Nottingham tunes with their chords, in every metre
python benchmarks/label_music.py vocals MUSIC SPEECH OUT   # excerpts of real tracks, alone and under a voice
"""

import csv
import sys
from pathlib import Path

import mido
import numpy as np

import audiotrain
from audiotrain import audio
from audiotrain.metrics.musical import TEMPO_TOLERANCE, matches, scale_in_caption

sys.path.append(str(Path(__file__).parents[1] / "egs/folk"))
from render import RATE, SECONDS, synthesise

TUNES = 120
TUNE_SECONDS = 30
TEMPOS = (84, 156)
VOICE_DECIBELS = (None, 0, -6)  # Over the music.

Rows = dict[str, dict[str, str]]  # By file name.


def labels_of(recordings: Path, out: Path) -> Rows:
    rows = audiotrain.label(recordings, out, task="music", clap="none").rows
    return {Path(row["file_name"]).name: row for row in rows}


def is_right(name: str, label: str, truth: str) -> bool:
    if name == "bpm":
        return abs(float(label) / float(truth) - 1) <= TEMPO_TOLERANCE
    return scale_in_caption(label) == scale_in_caption(truth) and label.split()[1] == truth.split()[1]


def say_accuracy(title: str, labels: Rows, truths: Rows) -> None:
    line = f"{title:16}{len(truths):5} clips"
    for name in ("key", "bpm"):
        given = [is_right(name, labels[file][name], truths[file][name]) for file in truths if labels[file].get(name)]
        line += f"   {name}: given for {len(given) / len(truths):4.0%}, of which right {np.mean(given):4.0%}"
    print(line, f"  flagged: {sum(bool(labels[file]['flag']) for file in truths)}")


def folk(clips: Path, out: Path) -> None:
    """OUT gets a table of the labels, with the recipe's splits."""
    with open(clips / "metadata.csv") as file:
        truths = {Path(row["file_name"]).name: row for row in csv.DictReader(file)}
    labels = labels_of(clips / "audio", out / "labels")
    for split in ("train", "test"):
        say_accuracy(split, labels, {file: row for file, row in truths.items() if row["split"] == split})

    with open(out / "metadata.csv", "w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["file_name", "key", "bpm", "keywords", "split"])
        for name, truth in truths.items():
            row = labels[name]
            table.writerow([clips.absolute() / "audio" / name, row["key"], row["bpm"], row["keywords"], truth["split"]])


def follows(run: Path, clips: Path) -> None:
    """It is asked for the true key and tempo of each test clip. The judge shares no estimator with the labeller."""
    with open(clips / "metadata.csv") as file:
        captions = [f"{row['key']}, {row['bpm']} bpm" for row in csv.DictReader(file) if row["split"] == "test"]
    model = audiotrain.load(run)
    sounds = model.generate(captions, duration=SECONDS, seed=0)
    shuffled = np.random.default_rng(0).permutation(captions).tolist()
    for title, asked in (("generated", captions), ("against shuffled captions", shuffled)):
        shares = matches(asked, sounds, model.sample_rate)
        print(f"{title:28}{len(asked)} clips   key {shares['key']:.0%}   tempo {shares['tempo']:.0%}")


def tunes(data: Path, out: Path) -> None:
    rng = np.random.default_rng(0)
    paths = sorted(data.glob("MIDI/*.mid"))
    groups: dict[str, Rows] = {}
    for path in paths[:: len(paths) // TUNES]:
        midi = mido.MidiFile(path)
        keys = {message.key for message in midi.tracks[0] if message.type == "key_signature"}
        metres = {f"{m.numerator}/{m.denominator}" for m in midi.tracks[0] if m.type == "time_signature"}
        if len(keys) != 1 or len(metres) != 1:
            continue
        key = keys.pop()
        metre = metres.pop()
        bpm = int(rng.integers(*TEMPOS))
        quarters_in_a_beat = 1.5 if metre.endswith("/8") else 1
        midi.tracks[0].insert(0, mido.MetaMessage("set_tempo", tempo=mido.bpm2tempo(bpm * quarters_in_a_beat)))
        name = f"{path.stem}.flac"
        audio.write(out / "audio" / name, synthesise(midi)[: TUNE_SECONDS * RATE], RATE)
        mode = "minor" if key.endswith("m") else "major"
        for group in ("all", mode, metre):
            groups.setdefault(group, {})[name] = {"key": f"{key.removesuffix('m')} {mode}", "bpm": str(bpm)}

    labels = labels_of(out / "audio", out / "labels")
    for group, truths in sorted(groups.items()):
        say_accuracy(group, labels, truths)


def vocals(music: Path, speech: Path, out: Path) -> None:
    voices = iter(clip for clip in audiotrain.check(speech).clips if clip.duration > 3)
    for number, track in enumerate(audiotrain.check(music).clips):
        backing = track.read(RATE, track.duration / 3, TUNE_SECONDS * RATE)
        voice = np.resize(np.concatenate([next(voices).read(RATE) for _ in range(5)]), len(backing))
        for decibels in VOICE_DECIBELS:
            gain = 0 if decibels is None else backing.std() / voice.std() * 10 ** (decibels / 20)
            audio.write(out / "audio" / f"{decibels}_{number}.flac", backing + gain * voice, RATE)

    labels = labels_of(out / "audio", out / "labels")
    for decibels in VOICE_DECIBELS:
        flags = [bool(row["flag"]) for name, row in labels.items() if name.startswith(f"{decibels}_")]
        title = "no voice" if decibels is None else f"a voice at {decibels} dB"
        print(f"{title:20}flagged: {sum(flags)} of {len(flags)}")


if __name__ == "__main__":
    {"folk": folk, "follows": follows, "tunes": tunes, "vocals": vocals}[sys.argv[1]](*map(Path, sys.argv[2:]))
