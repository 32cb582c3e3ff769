import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from helpers import ROOT, SMALLEST

pytestmark = pytest.mark.slow


def test_a_built_wheel_trains_the_demo_from_any_folder_with_no_download():
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", Path.cwd()], cwd=ROOT, check=True)
    zipfile.ZipFile(next(Path().glob("*.whl"))).extractall("site")
    weights = [path.relative_to(ROOT) for path in ROOT.glob("audiotrain/weights/**/*.*")]
    assert len(weights) >= 5
    assert all(("site" / path).exists() for path in weights)
    script = "import sys, audiotrain.commands.main as m; assert '/site/' in m.__file__; sys.exit(m.main(sys.argv[1:]))"
    env = os.environ | {"PYTHONPATH": str(Path("site").absolute()), "HF_HUB_OFFLINE": "1", "HF_HOME": "empty"}
    command = [sys.executable, "-c", script, *SMALLEST, "dset=demo", "cache.variants=1"]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "tags (instrument, key, bpm)" in done.stdout
    assert Path("runs/musicgen-mini-demo/checkpoints/step_000004.ckpt").exists()
