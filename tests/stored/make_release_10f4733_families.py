"""Writes release_10f4733_families: a half-finished run of each model family, two label tables, and their data.

Run it once, with that release's package and tests on PYTHONPATH. The files are never written again.
"""

import csv
import ctypes
import json
import shutil
import tempfile
from contextlib import chdir
from pathlib import Path

import espeakng_loader
import numpy as np
import soundfile
import soxr
import torch
from audiotrain.cli.main import main
from helpers import SMALL_CODEC, checkpoint, make_songs, train_command

import audiotrain

RATE = 8000
SENTENCES = [
    "The weather is cold today.",
    "Please close the door.",
    "We are going home now.",
    "She has a small red car.",
    "This is a very good book.",
    "What time is it?",
    "I would like some water.",
    "They live near the river.",
]
SHARED = ("optim.steps=6", "valid.every_steps=2", "cache.path=cache", "cache.variants=1")
MUSIC = (*SMALL_CODEC, *SHARED)
RUNS = {
    "stereo": train_command("songs", "stereo", *MUSIC, "channels=2"),
    "melody": train_command("songs", "melody", *MUSIC, "conditioners.melody.use=true"),
    "prefix": train_command("songs", "prefix", *MUSIC, "conditioners.melody={use:true,place:prefix}"),
    "lora": train_command("songs", "lora", *MUSIC, "init_from=melody_export", "lora.rank=2"),
    "labelled": train_command("music_labels", "labelled", *MUSIC),
    "voice": [
        "solver=tts/voice",
        "dset=speech_labels",
        "run_dir=voice",
        *SHARED,
        "transformer_lm={dim:16,num_layers:1,num_heads:2}",
        "conditioners.description.phones={dim:8,num_layers:1}",
        "codec.codebook_size=16",
        "dataset.batch_size=4",
        "schedule.cosine.warmup=2",
        "generate.every_steps=0",
        "logging.log_tensorboard=false",
        "trainer.accelerator=cpu",
    ],
}


def write_talk(path):
    """eSpeak reads the sentences, with a pause after each."""
    espeak = ctypes.CDLL(espeakng_loader.get_library_path())
    rate = espeak.espeak_Initialize(2, 0, espeakng_loader.get_data_path().encode(), 0)
    blocks = []

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(ctypes.c_short), ctypes.c_int, ctypes.c_void_p)
    def keep(samples, count, events):
        blocks.append(np.array(samples[:count], np.float32) / 65536)
        return 0

    espeak.espeak_SetSynthCallback(keep)
    espeak.espeak_SetVoiceByName(b"en-us")
    espeak.espeak_SetParameter(1, 130, 0)  # Words a minute.
    for sentence in SENTENCES:
        espeak.espeak_Synth(sentence.encode(), len(sentence) + 1, 0, 1, 0, 1, None, None)
        blocks.append(np.zeros(rate * 3 // 2, np.float32))
    path.parent.mkdir()
    soundfile.write(path, soxr.resample(np.concatenate(blocks), rate, RATE), RATE)


def correct_first_row(table, text):
    with open(table, encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    rows[0]["text"] = text
    with open(table, "w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)


def make_data():
    for path in make_songs(Path("songs"), 6).glob("*.wav"):
        samples, rate = soundfile.read(path)
        samples = soxr.resample(samples, rate, RATE)
        soundfile.write(path.with_suffix(".flac"), np.stack([samples, 0.5 * samples[::-1]], 1), RATE, "PCM_S8")
        path.unlink()
    write_talk(Path("talk/talk.flac"))
    assert main(["label", "songs", "music_labels", "--task", "music"]) == 0
    assert main(["label", "talk", "speech_labels", "--asr", "openai/whisper-tiny", "--language", "en"]) == 0
    correct_first_row("music_labels/metadata.csv", "a corrected caption")
    correct_first_row("speech_labels/metadata.csv", "The weather is cold, today!")


def remove_this_machines_paths(out):
    for path in out.rglob("*.json"):
        path.write_text(path.read_text().replace(f"{Path.cwd()}/", ""))
    for path in out.rglob("*.ckpt"):
        stored = torch.load(path, weights_only=True)
        stored["audiotrain"]["folder"] = "."
        if adapter := stored["audiotrain"]["model"]["adapter"]:
            adapter["source"] = "melody_export"
        torch.save(stored, path)


out = Path(__file__).absolute().with_name("release_10f4733_families")
out.mkdir()
expected = {"weights": {}, "tokens": {}}
with tempfile.TemporaryDirectory() as folder, chdir(folder):
    make_data()
    for name, command in RUNS.items():
        assert main([*command, "trainer.max_steps=3"]) == 0
        assert main(["export", name, f"{name}_export", *(["--adapter"] if name == "lora" else [])]) == 0
        shutil.copytree(name, out / name, ignore=shutil.ignore_patterns(".lock"))
        assert main(command) == 0
        expected["weights"][name] = checkpoint(name)["ema"]
        options = {"melody": "songs/5.flac"} if name in ("melody", "prefix", "lora") else {}
        model = audiotrain.load(f"{name}_export")
        expected["tokens"][name] = model.generate_tokens("a flute", temperature=0, **options)
    for name in ("songs", "talk", "music_labels", "speech_labels", "cache", *(f"{name}_export" for name in RUNS)):
        shutil.copytree(name, out / name, ignore=shutil.ignore_patterns("audit", ".lock*"))
    (out / "runs.json").write_text(json.dumps(RUNS, indent=1))
    torch.save(expected, out / "expected.pt")
    remove_this_machines_paths(out)
