"""AudioCraft's habits. Its own config folder is used where `make test-peers` has fetched it, beside a sketch of it."""

from pathlib import Path

import pytest
from helpers import ROOT, save_dac, small

import audiotrain
from audiotrain.config.compose import compose_settings
from audiotrain.utils.errors import UserError

BASE = "solver=musicgen/musicgen_base_32khz"
SKETCH = {
    "config": "defaults: [_self_, {dset: default}, {solver: default}]\ndevice: cuda\ncontinue_from:\n"
    "slurm: {gpus: 4}\ndora: {dir: '${oc.env:NOT_SET_ANYWHERE}'}",
    "dset/default": "datasource: {train: '???'}",
    "dset/audio/example": "datasource: {max_channels: 2, train: egs/example}",
    "solver/default": "solver: '???'\noptim: {lr: '???', ema: {updates: '${optim.updates_per_epoch}', device: cuda}}",
    "solver/musicgen/default": "defaults: [/solver/default, {/conditioner: none}, _self_]\nsolver: musicgen\n"
    "optim: {updates_per_epoch: 2000, adam: {weight_decay: 0.1}}\ngenerate: {every: 25}\n"
    "interleave_stereo_codebooks: {use: false}\ntransformer_lm: {norm_first: true}\n"
    "codebooks_pattern: {modeling: delay, delay: {delays: [0, 1, 2, 3]}}",
    "solver/musicgen/musicgen_base_32khz": "defaults: [musicgen/default, {/model/lm/model_scale: small}, "
    "{override /conditioner: text2music}, _self_]\noptim: {optimizer: dadam, lr: 1}",
    "model/lm/model_scale/small": "transformer_lm: {dim: 1024, num_heads: 16}",
    "model/lm/model_scale/xsmall": "transformer_lm: {dim: 64, num_heads: 2}",
    "conditioner/none": "conditioners: null",
    "conditioner/text2music": "conditioners: {description: {model: t5}}\ndataset: {train: {drop_other_p: 0.5}}",
    "conditioner/chroma2music": "conditioners: {self_wav: {model: chroma_stem}, description: {model: t5}}\n"
    "attribute_dropout: {wav: {self_wav: 0.5}}",
}


@pytest.fixture(params=["sketch", pytest.param("real", marks=pytest.mark.slow)])
def folder(request):
    if request.param == "real":
        real = ROOT / ".venv-peers/audiocraft/config"
        if not real.is_dir():
            pytest.skip(".venv-peers is not installed")
        return real
    for name, text in SKETCH.items():
        path = Path("config", f"{name}.yaml")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text if name == "config" else f"# @package __global__\n{text}")
    return "config"


def test_its_whole_folder_gives_its_own_values(folder):
    overrides = [
        BASE,
        "dset=audio/example",
        "model/lm/model_scale=xsmall",
        "optim.updates_per_epoch=10",
        "slurm.gpus=8",
    ]
    settings = compose_settings([*overrides, "conditioner=text2music", "generate.every=3", "lora.alpha=2"], folder)
    assert (settings.transformer_lm.dim, settings.optim.optimizer, settings.lora.alpha) == (64, "dadam", 2)
    assert (settings.datasource.train, settings.run_dir) == ("egs/example", "runs/musicgen-musicgen_base_32khz-example")
    assert (settings.valid.every_steps, settings.generate.every_steps) == (10, 30)
    assert settings.dataset.train.other_p_keeps
    assert settings.codebooks_pattern.delay.delays is None  # So that a codec may have any number of codebooks.


def test_its_stereo_and_melody_settings_become_ours(folder):
    stereo = ["interleave_stereo_codebooks.use=true", "codebooks_pattern.delay.delays=[0,0,1,1,2,2,3,3]"]
    settings = compose_settings([BASE, "dset=demo", "conditioner=chroma2music", *stereo], folder)
    assert (settings.channels, settings.conditioners.melody.use, settings.conditioners.melody.dropout) == (2, True, 0.5)


def test_its_other_patterns_pass_through(folder):
    parallel = compose_settings([BASE, "codebooks_pattern.modeling=parallel"], folder).codebooks_pattern
    assert (parallel.modeling, parallel.delay.delays) == ("parallel", None)
    delayed = compose_settings([BASE, "codebooks_pattern.delay.delays=[0,1,1,1]"], folder).codebooks_pattern
    assert delayed.delay.delays == [0, 1, 1, 1]


def test_our_solvers_take_its_datasets(folder):
    settings = compose_settings(["solver=musicgen/mini", "dset=audio/example"], folder)
    assert (settings.datasource.train, settings.optim.optimizer) == ("egs/example", "muon")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("transformer_lm.norm_first=false", "norm_first=False"),
        ("optim.lrr=1", "no key optim.lrr"),
    ],
)
def test_what_cannot_be_followed_is_refused(folder, override, message):
    with pytest.raises(UserError, match=message):
        compose_settings([BASE, "dset=demo", override], folder)


def test_continue_from_changes_neither_the_epoch_nor_the_weight_decay(folder):
    for config_dir in (None, folder):
        optim = compose_settings(
            [BASE, "dset=demo", "continue_from=//pretrained/facebook/musicgen-small"], config_dir
        ).optim
        assert (optim.updates_per_epoch, optim.adam.weight_decay) == (2000, 0.1)


def test_its_conditioners_work_without_its_folder():
    solver = "solver=musicgen/mini"
    assert compose_settings([solver, "conditioner=text2music"]).conditioners.description.model == "t5"
    assert compose_settings([BASE, "conditioner=chroma2music"]).conditioners.melody.use
    with pytest.raises(UserError, match="text2music"):
        compose_settings([solver, "conditioner=text2musik"])


def test_a_users_own_conditioner_comes_before_ours():
    Path("conf/conditioner").mkdir(parents=True)
    Path("conf/solver").mkdir()
    Path("conf/conditioner/text2music.yaml").write_text("# @package _global_\nseed: 7")
    Path("conf/solver/mine.yaml").write_text(
        "# @package _global_\ndefaults: [musicgen/musicgen_base_32khz, {/conditioner: text2music}]"
    )
    assert compose_settings(["solver=mine"], "conf").seed == 7
    assert compose_settings(["+conditioner=text2music"], "conf").seed == 7


@pytest.mark.slow
def test_its_name_for_dac_chooses_that_codec(songs):
    save_dac("descript/dac_44khz")  # A folder stands in for the hub.
    size = ["model=tiny", "conditioners.description.model=builtin", "dataset.segment_duration=0.2"]
    job = audiotrain.build(
        overrides=[BASE, f"dset={songs}", *size, "compression_model_checkpoint=//pretrained/dac_44khz"]
    )
    assert (job.model.codec.kind, job.model.codec.codebooks) == ("dac", 9)


def test_drop_other_p_is_the_chance_of_keeping_a_tag_only_in_its_configs(songs):
    assert compose_settings([BASE]).dataset.train.other_p_keeps
    assert not compose_settings(["solver=musicgen"]).dataset.train.other_p_keeps
    job = audiotrain.build(**small(songs, dataset__train__other_p_keeps="true"))
    assert job.datamodule.batches.dropout.caption.drop_other_p == pytest.approx(0.9)
