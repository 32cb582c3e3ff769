"""Write tests/stored/format_3_codecs: a run and an export of a codec by itself. Never write it again.

PYTHONPATH=tests python tests/stored/make_format_3_codecs.py
"""

import os
import shutil
import tempfile
from pathlib import Path

import torch
from helpers import make_songs, stored_round_trip, tiny_codec_command

from audiotrain.commands.main import main

out = Path(__file__).absolute().with_name("format_3_codecs")
out.mkdir()
with tempfile.TemporaryDirectory() as folder:
    os.chdir(folder)
    songs = make_songs(Path("songs"))
    assert main(tiny_codec_command("encodec", songs, "encodec")) == 0
    assert main(tiny_codec_command("mini", songs, "mini")) == 0
    assert main(["export", "encodec", str(out / "export")]) == 0
    checkpoint = torch.load("mini/checkpoints/step_000004.ckpt", weights_only=True)
    checkpoint["audiotrain"]["folder"] = "."  # Without the paths of the machine that made it.
    (out / "run/checkpoints").mkdir(parents=True)
    torch.save(checkpoint, out / "run/checkpoints/step_000004.ckpt")
    shutil.copy("mini/config.yaml", out / "run")
    os.chdir(out)
torch.save({name: stored_round_trip(name) for name in ("run", "export")}, "expected.pt")
