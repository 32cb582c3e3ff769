import csv
import importlib
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import (
    ROOT,
    make_songs,
    make_speech,
    save_clap,
    save_encodec,
    save_musicgen,
    speech_command,
    tiny_codec_command,
    tiny_t5,
    train_command,
)
from hypothesis import settings

from audiotrain.commands.main import main
from audiotrain.utils import registry

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
os.environ["OMP_NUM_THREADS"] = "1"  # Tests run side by side, and so do their ranks.
torch.set_num_threads(1)
# For the processes that tests start: this checkout, and the test doubles.
import_paths = [str(ROOT), str(ROOT / "tests"), os.environ.get("PYTHONPATH")]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, import_paths))


def pytest_configure(config):
    if config.option.markexpr != "gpu":  # The other tests compare bits, and count CPU ranks.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif not torch.cuda.is_available():
        raise pytest.UsageError("These tests need a CUDA device, and torch sees none.")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if {"data", "clap_folder"} & set(item.fixturenames):  # Real recordings, or a downloaded tokenizer.
            item.add_marker(pytest.mark.slow)
    # The longest tests go first, so that neither worker is left with one after the other has finished.
    items.sort(key=lambda item: item.path.parent.name != "training")


@pytest.fixture(scope="session", autouse=True)
def shared_cache(tmp_path_factory):
    os.environ["AUDIOTRAIN_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def tracebacks(tmp_path_factory):
    """Where the product, in this process or any other, writes the errors that it carries on past."""
    path = tmp_path_factory.mktemp("errors") / "tracebacks.txt"
    path.touch()
    os.environ["AUDIOTRAIN_TRACEBACKS"] = str(path)
    return path


@pytest.fixture(autouse=True)
def no_error_is_swallowed(request, tracebacks):
    yield
    swallowed = tracebacks.read_text()
    tracebacks.write_text("")
    if request.node.get_closest_marker("survives_errors"):
        assert swallowed, "This test is marked survives_errors, and the product met none."
    else:
        assert not swallowed, f"The product carried on past an error:\n{swallowed}"


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def own_registry(monkeypatch):
    """What a test registers is forgotten after it."""
    for group in registry.REGISTERED:
        monkeypatch.setitem(registry.REGISTERED, group, {})


@pytest.fixture(scope="session")
def example_package(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    options = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--target", folder]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, ROOT / "egs/plugin"], check=True)
    return folder


@pytest.fixture
def uninstall(example_package, own_registry, monkeypatch):
    """The example is installed until this is called."""

    def forget_it():
        sys.path.remove(str(example_package))
        for classes in registry.REGISTERED.values():
            classes.clear()

    monkeypatch.syspath_prepend(example_package)
    importlib.invalidate_caches()
    return forget_it


@pytest.fixture(scope="session")
def data():
    if not os.environ.get("AUDIOTRAIN_TEST_DATA"):
        pytest.skip("AUDIOTRAIN_TEST_DATA does not name the folder of real recordings")
    return Path(os.environ["AUDIOTRAIN_TEST_DATA"])


@pytest.fixture(scope="session")
def songs(tmp_path_factory):
    """Eight captioned tunes of different lengths, by two artists. Tests must not change them."""
    return make_songs(tmp_path_factory.mktemp("data") / "songs")


@pytest.fixture(scope="session")
def encodec_folder(tmp_path_factory):
    return save_encodec(tmp_path_factory.mktemp("encodec"), num_filters=4)


@pytest.fixture(scope="session")
def t5_folder(tmp_path_factory):
    """Stands in for a T5 on the hub, as `conditioners.description.t5.name`."""
    folder = tmp_path_factory.mktemp("t5")
    for part in tiny_t5():
        part.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def trained(songs, tmp_path_factory, shared_cache):
    """A finished run. Tests must not change it."""
    run = tmp_path_factory.mktemp("trained") / "run"
    assert (
        main(train_command(songs, run, "optim.steps=6", "generate.every_steps=3", "logging.log_tensorboard=true")) == 0
    )
    return run


@pytest.fixture(scope="session")
def codec_run(songs, tmp_path_factory, shared_cache):
    """A finished run that trained a codec, with samples and evaluations at steps 2 and 4. Tests must not change it."""
    run = tmp_path_factory.mktemp("codec") / "mini"
    every = [f"{key}.every_steps=2" for key in ("checkpoint", "valid", "generate", "evaluate")]
    assert main(tiny_codec_command("mini", songs, run, *every)) == 0
    return run


@pytest.fixture
def cli(capfd):
    """Run a command in this process, check its exit code, and return what it printed."""

    def run(*arguments, code=0):
        capfd.readouterr()
        returned = main([str(argument) for argument in arguments])
        printed = capfd.readouterr()
        assert returned == code, printed.out + printed.err
        return printed.out if "--json" in arguments else printed.out + printed.err

    return run


@pytest.fixture
def train(cli, songs):
    def run(*overrides, run="run", dset=songs, code=0):
        return cli(*train_command(dset, run, *overrides), code=code)

    return run


@pytest.fixture(scope="session")
def recordings(tmp_path_factory):
    """Transcribed strings of beeps, by a quick speaker and a slow one. Tests must not change them."""
    return make_speech(tmp_path_factory.mktemp("data") / "beeps")


@pytest.fixture(scope="session")
def voice_run(recordings, tmp_path_factory, shared_cache):
    """A run that has learnt to say beeps. Tests must not change it."""
    run = tmp_path_factory.mktemp("voice") / "run"
    settings = ("optim.steps=500", "optim.lr=1e-2", "dataset.batch_size=8", "generate.every_steps=500")
    size = "transformer_lm={num_layers:2,num_heads:2}"
    assert main(speech_command(recordings, run, *settings, size, "logging.log_tensorboard=true")) == 0
    return run


@pytest.fixture(scope="session")
def prompts(data, tmp_path_factory):
    """A table of a minute and a half of real English prompts, shared out between two speakers' names."""
    with open(data / "asterisk-en/metadata.csv", encoding="utf-8") as file:
        rows = [row for row in csv.DictReader(file) if 15 < len(row["text"]) < 45][:40]
    path = tmp_path_factory.mktemp("prompts") / "metadata.csv"
    with open(path, "w", encoding="utf-8", newline="") as file:
        table = csv.writer(file)
        table.writerow(["file_name", "text", "speaker"])
        for number, row in enumerate(rows):
            table.writerow([data / "asterisk-en" / row["file_name"], row["text"], "bo" if number % 3 else "ana"])
    return path


@pytest.fixture(scope="session")
def small_voice(prompts, tmp_path_factory, shared_cache):
    """A tts/voice run with two speakers and two checkpoints, which has learnt little. Tests must not change it."""
    run = tmp_path_factory.mktemp("small_voice") / "voice"
    size = ("transformer_lm={dim:32,num_layers:1}", "conditioners.description.phones={dim:32,num_layers:1}")
    steps = ("optim.steps=8", "schedule.cosine.warmup=2", "logging.every_steps=1", "dataset.batch_size=6")
    every = [f"{section}.every_steps=4" for section in ("valid", "checkpoint", "generate")]
    rest = ("dataset.generate.num_samples=1", "logging.log_tensorboard=false", "trainer.accelerator=cpu")
    assert main(["solver=tts/voice", f"dset={prompts}", f"run_dir={run}", *size, *steps, *every, *rest]) == 0
    return run


@pytest.fixture
def train_voice(cli, recordings):
    def run(*overrides, run="run", dset=recordings, code=0):
        return cli(*speech_command(dset, run, *overrides), code=code)

    return run


@pytest.fixture(scope="session")
def musicgen_folder(encodec_folder, tmp_path_factory):
    return save_musicgen(tmp_path_factory.mktemp("musicgen"), encodec_folder)


@pytest.fixture(scope="session")
def clap_folder(tmp_path_factory):
    """CLAP's real architecture, narrow and with random weights."""
    return save_clap(tmp_path_factory.mktemp("clap"))


@pytest.fixture(scope="session")
def stereo_folder(encodec_folder, tmp_path_factory):
    return save_musicgen(tmp_path_factory.mktemp("stereo"), encodec_folder, channels=2)


@pytest.fixture(scope="session")
def melody_folder(encodec_folder, tmp_path_factory):
    return save_musicgen(tmp_path_factory.mktemp("melody"), encodec_folder, melody=True)


@pytest.fixture(scope="session")
def stereo_melody_folder(encodec_folder, tmp_path_factory):
    return save_musicgen(tmp_path_factory.mktemp("stereo_melody"), encodec_folder, channels=2, melody=True)
