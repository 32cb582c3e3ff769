import subprocess
import sys
from pathlib import Path

import pytest
from helpers import assert_same_weights, train_command

WITHOUT_A_GUARD = """
import multiprocessing, sys
import audiotrain
from audiotrain.codec.spectral import Spectral

@audiotrain.register("codec", "in_main")
class InMain(Spectral):
    pass

print("the script has started")
multiprocessing.set_start_method(sys.argv[1], force=True)
audiotrain.train(overrides=sys.argv[2:])
"""


@pytest.mark.parametrize("start_method", ["spawn", "forkserver"])
def test_a_script_without_a_main_guard_trains_with_loader_workers(train, songs, start_method):
    Path("script.py").write_text(WITHOUT_A_GUARD)
    settings = train_command(songs, "workers", "dataset.num_workers=1", "codec._target_=__main__.InMain")
    done = subprocess.run([sys.executable, "script.py", start_method, *settings], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("the script has started") == 1
    assert "Warning" not in done.stderr
    train()
    assert_same_weights("run", "workers")
