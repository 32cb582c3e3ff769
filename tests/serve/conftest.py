import pytest
import soundfile
from helpers import train_command
from serving import drums

from audiotrain.commands.main import main


@pytest.fixture(scope="session")
def masked_run(tmp_path_factory, shared_cache):
    """A masked model that has a beat grid and follows a melody. Tests must not change it."""
    folder = tmp_path_factory.mktemp("masked")
    (folder / "songs").mkdir()
    for bpm in (100, 120):
        soundfile.write(folder / f"songs/{bpm}.wav", drums(8, 32000, bpm), 32000)
    settings = ("solver=magnet/mini", "conditioners.melody.use=true")
    assert main(train_command(folder / "songs", folder / "masked", *settings)) == 0
    return folder / "masked"
