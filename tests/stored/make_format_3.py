"""Write tests/stored/format_3, which names the model family and custom classes. Never write it again.

PYTHONPATH=tests python tests/stored/make_format_3.py
"""

import os
import shutil
import tempfile
from pathlib import Path

import torch
from helpers import SMALL_CODEC, STEREO_MELODY, family_command, make_songs, stored_logits, train_command

from audiotrain.commands.main import main

CUSTOM = [
    "model._target_=mylab.Capped",
    "model.block._target_=mylab.SwiGLU",
    "model.attention={_target_:mylab.Gated,start:0.3}",
    "conditioners.loudness._target_=mylab.Loudness",
    "codebooks_pattern.modeling=parallel",
]

out = Path(__file__).absolute().with_name("format_3")
out.mkdir()
with tempfile.TemporaryDirectory() as folder:
    os.chdir(folder)
    songs = make_songs(Path("songs"))
    assert main(train_command(songs, "music", *SMALL_CODEC, *STEREO_MELODY)) == 0
    assert main(train_command(songs, "custom", *SMALL_CODEC, *CUSTOM)) == 0
    assert main(["export", "custom", "export", "--plugin", "mylab"]) == 0
    assert main(train_command(songs, "lora", *SMALL_CODEC, "init_from=export", "lora.rank=2", "plugins=[mylab]")) == 0
    assert main(["export", "lora", "adapter", "--adapter", "--plugin", "mylab"]) == 0
    assert main([*family_command("voice", songs), "run_dir=speech"]) == 0
    assert main(["export", "speech", "voice"]) == 0
    for name in ("export", "adapter", "voice"):
        shutil.copytree(name, out / name)
    for name in ("music", "lora"):
        checkpoint = torch.load(f"{name}/checkpoints/step_000004.ckpt", weights_only=True)
        checkpoint["audiotrain"]["folder"] = "."  # Without the paths of the machine that made it.
        (checkpoint["audiotrain"]["model"]["adapter"] or {})["source"] = "export"
        (out / name / "checkpoints").mkdir(parents=True)
        torch.save(checkpoint, out / name / "checkpoints/step_000004.ckpt")
    shutil.copy("lora/base.safetensors", out / "lora")
    os.chdir(out)
torch.save({name: stored_logits(name) for name in os.listdir()}, "logits.pt")
