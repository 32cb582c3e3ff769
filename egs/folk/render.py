"""Render the Nottingham tunes with FluidSynth, as captioned clips.

    python render.py DATA OUT [CLIPS_OF_EACH]

Only melodies in duple time and one major key are used. Test and validation clips come from tunes of their own, and
one combination of instrument, key and tempo in six is kept out of training altogether.
"""

import itertools
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import mido
import numpy as np
import soundfile

INSTRUMENTS = {"piano": 0, "flute": 73, "violin": 40, "guitar": 24}  # General MIDI programs.
KEYS = {"C": 0, "D": 2, "E": 4, "F": 5, "G": 7, "A": 9}  # Those that clips are transposed to, in semitones above C.
SOURCE_KEYS = KEYS | {"B": 11, "Bb": 10, "Eb": 3}
TEMPOS = (90, 120, 150)

MIN_TUNES = 10
MIN_BEATS = 32
TEST_CLIPS_OF_EACH = 2

SOUNDFONT = os.environ.get("SOUNDFONT", "/usr/share/sounds/sf2/TimGM6mb.sf2")
RATE = 32000
SECONDS = 6
SLOT_SECONDS = 8  # Clips are rendered in a row, and each has a slot in which to die away.
CENTRE_PITCH = 72  # C5, which suits all the instruments.
VELOCITY = 90
ARTICULATION = 0.9  # The share of a note's length for which it sounds.
TARGET_RMS = 0.08  # So that loudness does not give the instrument away.
MAX_PEAK = 0.9


class Note(NamedTuple):
    start: float
    end: float
    pitch: int


Tune = list[Note]  # In beats, and transposed to C.
Excerpt = list[Note]  # In seconds and MIDI numbers.


class PlannedClip(NamedTuple):
    key: str
    bpm: int
    split: str


def is_held_out(instrument: str, key: str, bpm: int) -> bool:
    """True for one key in six, a different one for each tempo of an instrument."""
    instrument_index = list(INSTRUMENTS).index(instrument)
    key_index = list(KEYS).index(key)
    tempo_index = TEMPOS.index(bpm)
    return (instrument_index + key_index + 2 * tempo_index) % len(KEYS) == 0


def read_melody(path: Path) -> Tune:
    """A file's first track. It is empty unless that is long enough, in duple time and in one major key."""
    file = mido.MidiFile(path)
    track = file.tracks[0]
    keys = {message.key for message in track if message.type == "key_signature"}
    metres = {message.numerator for message in track if message.type == "time_signature"}
    in_one_major_key = len(keys) == 1 and keys.issubset(SOURCE_KEYS)
    in_duple_time = metres.issubset({2, 4})
    if not (in_one_major_key and in_duple_time):
        return []

    tonic = SOURCE_KEYS[keys.pop()]
    notes = []
    onsets = {}  # Of the notes that are sounding, by MIDI number.
    beat = 0.0
    for message in track:
        beat += message.time / file.ticks_per_beat
        if message.type == "note_on" and message.velocity:
            onsets[message.note] = beat
        elif message.type in ("note_on", "note_off") and message.note in onsets:
            notes.append(Note(onsets.pop(message.note), beat, message.note - tonic))
    return notes if beat >= MIN_BEATS else []


def split_tunes(tunes: list[Tune]) -> dict[str, list[Tune]]:
    return {
        "test": tunes[::10],
        "valid": tunes[1::10],
        "train": [tune for number, tune in enumerate(tunes) if number % 10 > 1],
    }


def plan_clips(instrument: str, clips_of_each: int) -> list[PlannedClip]:
    plan = []
    for key, bpm in itertools.product(KEYS, TEMPOS):
        plan += [PlannedClip(key, bpm, "test")] * TEST_CLIPS_OF_EACH
        if not is_held_out(instrument, key, bpm):
            plan.append(PlannedClip(key, bpm, "valid"))
            plan += [PlannedClip(key, bpm, "train")] * clips_of_each
    return plan


def draw_excerpt(tunes: list[Tune], key: str, bpm: int, rng: np.random.Generator) -> Excerpt:
    """SECONDS of a random tune, from a random note that falls on a beat."""
    tune = tunes[rng.integers(len(tunes))]
    beats = SECONDS * bpm / 60
    latest_start = tune[-1].end - beats
    first_beat = rng.choice([note.start for note in tune if note.start <= latest_start and note.start % 1 == 0])
    notes = [note for note in tune if 0 <= note.start - first_beat < beats]

    mean_pitch = np.mean([note.pitch + KEYS[key] for note in notes])
    octaves = round((CENTRE_PITCH - mean_pitch) / 12)
    transposition = KEYS[key] + 12 * octaves

    excerpt = []
    for note in notes:
        start = (note.start - first_beat) * 60 / bpm
        end = (note.end - first_beat) * 60 / bpm
        excerpt.append(Note(start, min(end, SECONDS), note.pitch + transposition))
    return excerpt


def to_midi(excerpts: list[Excerpt], instrument: str) -> mido.MidiFile:
    """The excerpts in a row, each in its slot."""
    events = []
    for slot, excerpt in enumerate(excerpts):
        for note in excerpt:
            onset = slot * SLOT_SECONDS + note.start
            release = onset + ARTICULATION * (note.end - note.start)
            events.append((onset, VELOCITY, note.pitch))
            events.append((release, 0, note.pitch))  # A velocity of 0 ends a note.

    track = mido.MidiTrack([mido.Message("program_change", program=INSTRUMENTS[instrument])])
    previous_tick = 0
    for seconds, velocity, pitch in sorted(events):
        tick = round(1000 * seconds)
        track.append(mido.Message("note_on", note=pitch, velocity=velocity, time=tick - previous_tick))
        previous_tick = tick
    # At MIDI's default of 120 bpm, this makes a tick a millisecond.
    return mido.MidiFile(ticks_per_beat=500, tracks=[track])


def synthesise(midi: mido.MidiFile) -> np.ndarray:
    """Mono samples, without reverb or chorus."""
    with tempfile.TemporaryDirectory() as folder:
        midi_path = f"{folder}/in.mid"
        wav_path = f"{folder}/out.wav"
        midi.save(midi_path)
        options = ["-niq", "-R0", "-C0", "-O", "float", "-r", str(RATE), "-F", wav_path]
        subprocess.run(["fluidsynth", *options, SOUNDFONT, midi_path], check=True)
        stereo, _ = soundfile.read(wav_path, dtype="float32")
    return stereo.mean(axis=1)


def render(excerpts: list[Excerpt], instrument: str) -> np.ndarray:
    """[excerpts, samples]"""
    samples = synthesise(to_midi(excerpts, instrument))
    slot_samples = SLOT_SECONDS * RATE
    padded = np.pad(samples, (0, slot_samples))  # FluidSynth may stop before the last slot ends.
    slots = padded[: len(excerpts) * slot_samples].reshape(len(excerpts), -1)
    return slots[:, : SECONDS * RATE]


def normalize(samples: np.ndarray) -> np.ndarray:
    gain = min(TARGET_RMS / samples.std(), MAX_PEAK / abs(samples).max())
    return samples * gain


def main(data: Path, out: Path, clips_of_each: int = 60) -> None:
    if not shutil.which("fluidsynth") or not os.path.exists(SOUNDFONT):
        sys.exit("This needs FluidSynth and a sound font: apt install fluidsynth timgm6mb-soundfont, or set SOUNDFONT.")
    melodies = [read_melody(path) for path in sorted(data.glob("MIDI/*.mid"))]
    tunes = [melody for melody in melodies if melody]
    if len(tunes) < MIN_TUNES:
        sys.exit(f"{data} has too few tunes under MIDI/. Give a copy of the Nottingham dataset.")

    tunes_of_split = split_tunes(tunes)
    rng = np.random.default_rng(0)
    (out / "audio").mkdir(parents=True, exist_ok=True)
    rows = []
    for instrument in INSTRUMENTS:
        plan = plan_clips(instrument, clips_of_each)
        excerpts = [draw_excerpt(tunes_of_split[clip.split], clip.key, clip.bpm, rng) for clip in plan]
        rendered = render(excerpts, instrument)
        for number, clip in enumerate(plan):
            name = f"audio/{instrument}_{number:04d}.flac"
            soundfile.write(out / name, normalize(rendered[number]), RATE)
            rows.append(f"{name},{instrument},{clip.key} major,{clip.bpm},{clip.split}\n")

    (out / "metadata.csv").write_text("file_name,instrument,key,bpm,split\n" + "".join(rows))
    print(f"Wrote {len(rows):,} clips from {len(tunes)} tunes to {out}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), *map(int, sys.argv[3:]))
