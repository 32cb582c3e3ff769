"""Render the Nottingham tunes with FluidSynth, as captioned clips: python render.py DATA OUT [CLIPS_OF_EACH]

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

import mido
import numpy as np
import soundfile

INSTRUMENTS = {"piano": 0, "flute": 73, "violin": 40, "guitar": 24}  # General MIDI programs.
KEYS = {"C": 0, "D": 2, "E": 4, "F": 5, "G": 7, "A": 9}
TONICS = KEYS | {"B": 11, "Bb": 10, "Eb": 3}
TEMPOS = (90, 120, 150)
RATE, SECONDS, SLOT = 32000, 6, 8  # Clips are rendered in a row, and each has a slot in which to die away.
SOUNDFONT = os.environ.get("SOUNDFONT", "/usr/share/sounds/sf2/TimGM6mb.sf2")
LEVEL = 0.08  # RMS, so that loudness does not give the instrument away.

Notes = list[tuple[float, float, int]]  # Start and end in beats, and semitones above a tonic.


def held_out(instrument: str, key: str, bpm: int) -> bool:
    return (list(INSTRUMENTS).index(instrument) + list(KEYS).index(key) + 2 * TEMPOS.index(bpm)) % 6 == 0


def melody(path: Path) -> Notes | None:
    file = mido.MidiFile(path)
    track = file.tracks[0]
    keys = {message.key for message in track if message.type == "key_signature"}
    metres = {message.numerator for message in track if message.type == "time_signature"}
    if len(keys) != 1 or not keys <= TONICS.keys() or not metres <= {2, 4}:
        return None
    notes, sounding, beat, tonic = [], {}, 0.0, TONICS[keys.pop()]
    for message in track:
        beat += message.time / file.ticks_per_beat
        if message.type == "note_on" and message.velocity:
            sounding[message.note] = beat
        elif message.type in ("note_on", "note_off") and message.note in sounding:
            notes.append((sounding.pop(message.note), beat, message.note - tonic))
    return notes if beat >= 32 else None


def excerpt(tune: Notes, key: str, bpm: int, rng: np.random.Generator) -> Notes:
    """SECONDS of a tune from some beat on, in seconds and MIDI numbers, in the octave that suits all instruments."""
    beats = SECONDS * bpm / 60
    first = rng.choice([start for start, _, _ in tune if start <= tune[-1][1] - beats and start % 1 == 0])
    notes = [(start - first, end - first, step + KEYS[key]) for start, end, step in tune if 0 <= start - first < beats]
    octaves = round((72 - np.mean([pitch for *_, pitch in notes])) / 12)
    return [(start * 60 / bpm, min(end * 60 / bpm, SECONDS), pitch + 12 * octaves) for start, end, pitch in notes]


def render(excerpts: list[Notes], instrument: str) -> np.ndarray:
    events = []
    for slot, notes in enumerate(excerpts):
        for start, end, pitch in notes:
            events += [(slot * SLOT + start, 90, pitch), (slot * SLOT + start + 0.9 * (end - start), 0, pitch)]
    track, now = mido.MidiTrack([mido.Message("program_change", program=INSTRUMENTS[instrument])]), 0
    for seconds, velocity, pitch in sorted(events):
        track.append(mido.Message("note_on", note=pitch, velocity=velocity, time=round(1000 * seconds) - now))
        now = round(1000 * seconds)
    with tempfile.TemporaryDirectory() as folder:
        mido.MidiFile(ticks_per_beat=500, tracks=[track]).save(f"{folder}/in.mid")  # A tick is then a millisecond.
        options = ["-niq", "-R0", "-C0", "-O", "float", "-r", str(RATE), "-F", f"{folder}/out.wav"]
        subprocess.run(["fluidsynth", *options, SOUNDFONT, f"{folder}/in.mid"], check=True)
        samples = soundfile.read(f"{folder}/out.wav", dtype="float32")[0].mean(1)
    clips = np.pad(samples, (0, SLOT * RATE))[: len(excerpts) * SLOT * RATE].reshape(len(excerpts), -1)
    return clips[:, : SECONDS * RATE]


def main(data: Path, out: Path, clips_of_each: int = 60) -> None:
    if not shutil.which("fluidsynth") or not os.path.exists(SOUNDFONT):
        sys.exit("This needs FluidSynth and a sound font: apt install fluidsynth timgm6mb-soundfont, or set SOUNDFONT.")
    if len(tunes := list(filter(None, map(melody, sorted(data.glob("MIDI/*.mid")))))) < 10:
        sys.exit(f"{data} has too few tunes under MIDI/. Give a copy of the Nottingham dataset.")
    pools = {"test": tunes[::10], "valid": tunes[1::10], "train": [t for n, t in enumerate(tunes) if n % 10 > 1]}
    rng, rows = np.random.default_rng(0), ["file_name,instrument,key,bpm,split"]
    (out / "audio").mkdir(parents=True, exist_ok=True)
    for instrument in INSTRUMENTS:
        plan = []
        for key, bpm in itertools.product(KEYS, TEMPOS):
            splits = ["test"] * 2 + ([] if held_out(instrument, key, bpm) else ["valid"] + ["train"] * clips_of_each)
            plan += [(key, bpm, split) for split in splits]
        excerpts = [excerpt(pools[split][rng.integers(len(pools[split]))], key, bpm, rng) for key, bpm, split in plan]
        for number, ((key, bpm, split), clip) in enumerate(zip(plan, render(excerpts, instrument), strict=True)):
            name = f"audio/{instrument}_{number:04d}.flac"
            soundfile.write(out / name, clip * min(LEVEL / clip.std(), 0.9 / abs(clip).max()), RATE)
            rows.append(f"{name},{instrument},{key} major,{bpm},{split}")
    (out / "metadata.csv").write_text("\n".join(rows) + "\n")
    print(f"Wrote {len(rows) - 1:,} clips from {len(tunes)} tunes to {out}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), *map(int, sys.argv[3:]))
