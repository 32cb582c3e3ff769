"""No export names a path on the machine that made it."""

import json
import shutil
from pathlib import Path

import pytest
import transformers
from helpers import ROOT, save_musicgen

import audiotrain
from audiotrain.checkpoints.loading import open_model
from audiotrain.codec.spectral import Spectral
from audiotrain.commands.main import main

PRIVATE = "private folder"
BRIEFLY = ("dataset.batch_size=2", "dataset.segment_duration=1", "optim.steps=1", "generate.every_steps=0")


def files_that_name_a_path(folder):
    words = (PRIVATE.encode(), str(Path.cwd().parent).encode(), str(ROOT).encode())
    return [path.name for path in Path(folder).iterdir() if any(word in path.read_bytes() for word in words)]


@pytest.fixture(scope="module")
def runs(songs, encodec_folder, tmp_path_factory):
    """One from a local codec and T5, and a LoRA of a local MusicGen. Those folders are gone by the time of export."""
    folder = tmp_path_factory.mktemp("home")
    models = folder / PRIVATE
    shutil.copytree(encodec_folder, models / "codec")
    t5 = transformers.T5EncoderModel(transformers.T5Config(num_layers=1))  # As wide as one that AudioCraft knows.
    t5.save_pretrained(models / "t5")
    transformers.AutoTokenizer.from_pretrained("google-t5/t5-small").save_pretrained(models / "t5")
    save_musicgen(models / "musicgen", encodec_folder, t5)
    parts = (f"compression_model_checkpoint={models}/codec", f"conditioners.description.t5.name={models}/t5")
    size = ("transformer_lm={dim:32,num_layers:1,num_heads:2}", "conditioners.labels.names=[]")
    lora = (f"init_from={models}/musicgen", "lora.rank=2")
    for name, settings in {"parts": (*parts, *size), "lora": lora}.items():
        command = ["solver=musicgen", f"dset={songs}", f"run_dir={folder / name}", "cache.variants=1", *BRIEFLY]
        assert main([*command, *settings]) == 0
    shutil.rmtree(models)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("run", ["parts", "lora"])
@pytest.mark.parametrize("format", ["audiotrain", "transformers", "audiocraft"])
def test_an_export_of_local_parts_names_no_path(cli, runs, run, format):
    cli("export", runs / run, Path(PRIVATE, "out").absolute(), "--format", format)
    assert files_that_name_a_path(f"{PRIVATE}/out") == []


@pytest.mark.slow
def test_an_adapter_of_a_local_model_names_no_path(cli, runs):
    cli("export", runs / "lora", "out", "--adapter")
    assert files_that_name_a_path("out") == []


@pytest.mark.slow
def test_an_adapter_of_a_model_on_the_hub_names_it_and_holds_no_copy(runs):
    model = open_model(runs / "lora")
    model.adapter["source"] = "facebook/musicgen-small"
    audiotrain.export(model, "out", adapter=True)
    assert json.loads(Path("out/config.json").read_text())["adapter"]["source"] == "facebook/musicgen-small"
    assert not Path("out/base.safetensors").exists()


def test_an_export_of_a_local_parler_names_no_path(cli):
    shutil.copytree(ROOT / "tests/stored/parler", f"{PRIVATE}/parler")
    for format in ("audiotrain", "transformers"):
        cli("export", Path(PRIVATE, "parler").absolute(), format, "--format", format)
        assert files_that_name_a_path(format) == []


class FromAFolder(Spectral):
    def settings(self):
        return super().settings() | {"folder": "/home/ann/codec"}


def test_a_plug_in_whose_settings_hold_a_path_is_not_exported(trained, own_registry):
    model = audiotrain.load(trained)
    model.codec.__class__ = audiotrain.register("codec", "from_a_folder")(FromAFolder)
    with pytest.raises(audiotrain.UserError, match="folder=/home/ann/codec"):
        audiotrain.export(model, "out")
    assert not list(Path().iterdir())
