"""How tests/stored/format_1 was written. Never write it again.

PYTHONPATH=tests python tests/stored/make_format.py
"""

import os
import shutil
import tempfile
from pathlib import Path

import torch
from audiotrain.cli.main import main
from helpers import SMALL_CODEC, make_songs, make_speech, speech_command, stored_logits, train_command

out = Path(__file__).absolute().parent / "format_1"
out.mkdir()
with tempfile.TemporaryDirectory() as folder:
    os.chdir(folder)
    songs = make_songs(Path("songs"))
    assert main(train_command(songs, "music", *SMALL_CODEC)) == 0
    assert main(speech_command(make_speech(Path("beeps"), 10), "voice", *SMALL_CODEC, "speech.ctc_weight=1")) == 0
    assert main(["export", "voice", str(out / "voice")]) == main(["export", "music", "export"]) == 0
    assert main(train_command(songs, "lora", *SMALL_CODEC, "init_from=export", "lora.rank=2")) == 0
    assert main(["export", "lora", "adapter", "--adapter"]) == 0
    Path("adapter/config.json").write_text(Path("adapter/config.json").read_text().replace(f"{folder}/", ""))
    for name in ("export", "adapter"):
        shutil.copytree(name, out / name)
    for name in ("music", "lora"):  # Without the paths of the machine that made them.
        checkpoint = torch.load(f"{name}/checkpoints/step_000004.ckpt", weights_only=True)
        checkpoint["audiotrain"]["folder"] = "."
        (checkpoint["audiotrain"]["model"]["adapter"] or {})["source"] = "export"
        (out / name / "checkpoints").mkdir(parents=True)
        torch.save(checkpoint, out / name / "checkpoints/step_000004.ckpt")
    shutil.copy("lora/base.safetensors", out / "lora")
    os.chdir(out)
torch.save({name: stored_logits(name) for name in os.listdir()}, "logits.pt")
