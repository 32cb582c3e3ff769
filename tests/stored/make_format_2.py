"""Write tests/stored/format_2, which adds stereo, melody and Parler-TTS. Never write it again.

PYTHONPATH=tests python tests/stored/make_format_2.py
"""

import os
import shutil
import tempfile
from pathlib import Path

import torch
from audiotrain.cli.main import main
from helpers import SMALL_CODEC, STEREO_MELODY, make_songs, make_speech, stored_logits, train_command

stored = Path(__file__).absolute().parent
out = stored / "format_2"
out.mkdir()
with tempfile.TemporaryDirectory() as folder:
    os.chdir(folder)
    songs = make_songs(Path("songs"))
    assert main(train_command(songs, "music", *SMALL_CODEC, *STEREO_MELODY)) == 0
    assert main(train_command(songs, "prefix", *SMALL_CODEC, *STEREO_MELODY, "conditioners.melody.place=prefix")) == 0
    assert main(["export", "prefix", "export"]) == 0
    assert main(train_command(songs, "lora", *SMALL_CODEC, "init_from=export", "lora.rank=2")) == 0
    assert main(["export", "lora", "adapter", "--adapter"]) == 0
    shutil.copytree(stored / "parler", "base")
    assert (
        main(
            ["solver=tts", f"dset={make_speech(Path('beeps'), 10)}", "init_from=base", "optim.steps=2", "run_dir=tuned"]
        )
        == 0
    )
    assert main(["export", "tuned", "voice"]) == 0
    for name in ("export", "adapter", "voice"):  # Without the paths of the machine that made them.
        config = Path(name, "config.json")
        config.write_text(config.read_text().replace(f"{folder}/", ""))
        shutil.copytree(name, out / name)
    for name in ("music", "lora"):
        checkpoint = torch.load(f"{name}/checkpoints/step_000004.ckpt", weights_only=True)
        checkpoint["audiotrain"]["folder"] = "."
        (checkpoint["audiotrain"]["model"]["adapter"] or {})["source"] = "export"
        (out / name / "checkpoints").mkdir(parents=True)
        torch.save(checkpoint, out / name / "checkpoints/step_000004.ckpt")
    shutil.copy("lora/base.safetensors", out / "lora")
    os.chdir(out)
torch.save({name: stored_logits(name) for name in os.listdir()}, "logits.pt")
