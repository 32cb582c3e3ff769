"""AudioCraft's habits. Its own config folder is used where `make test-peers` has fetched it, beside a sketch of it."""

from pathlib import Path

import pytest
from helpers import ROOT, save_dac, small

import audiotrain
from audiotrain.config.compose import compose_settings
from audiotrain.utils.errors import UserError

BASE = "solver=musicgen/musicgen_base_32khz"
ENCODEC = "solver=compression/encodec_musicgen_32khz"
ON_ENCODEC = "defaults: [compression/default, {/model: encodec/encodec_large_nq4_s640}, _self_]\n"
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
    "solver/compression/default": "defaults: [/solver/default, _self_]\nsolver: compression\n"
    "losses: {adv: 4.0, feat: 4.0, msspec: 2.0}\nmsspec: {sample_rate: '${sample_rate}', n_mels: 64}\n"
    "adversarial: {adversaries: [msstftd]}\nmpd: {filters: 8}\nmsstftd: {n_ffts: [1024, 2048, 512, 256, 128], "
    "win_lengths: [1024, 2048, 512, 256, 128], activation_params: {negative_slope: 0.3}}\n"
    "optim: {optimizer: adam, updates_per_epoch: 2000, ema: {updates: 1}}",
    "solver/compression/encodec_musicgen_32khz": f"{ON_ENCODEC}channels: 1\nsample_rate: 32000",
    "model/encodec/encodec_large_nq4_s640": "encodec: {causal: false, renormalize: false, channels: '${channels}'}\n"
    "seanet: {n_filters: 64, causal: '${encodec.causal}'}\nrvq: {n_q: 4, q_dropout: false, threshold_ema_dead_code: 2}",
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


def test_its_encodec_recipe_is_the_built_in_one(folder):
    theirs, ours = (compose_settings([ENCODEC, "dset=demo"], config_dir) for config_dir in (folder, None))
    for section in ("solver", "model", "augment", "autocast", "run_dir"):
        assert theirs[section] == ours[section]
    assert {name: loss["weight"] for name, loss in theirs.losses.items()} == {
        name: loss["weight"] for name, loss in ours.losses.items()
    }
    assert (theirs.optim.optimizer, theirs.optim.lr, theirs.optim.adam) == ("adamw", ours.optim.lr, ours.optim.adam)


def test_its_spellings_reach_the_codec_and_the_losses(folder, songs):
    overrides = ["losses.adv=2", "+losses.l2=0.5", "msspec.n_mels=80", "rvq.n_q=8", "rvq.threshold_ema_dead_code=0"]
    overrides += ["seanet.n_filters=2", "encodec.causal=true", "msstftd.activation_params.negative_slope=0.1"]
    solver = audiotrain.build(overrides=[ENCODEC, f"dset={songs}", *overrides], config_dir=folder).solver
    codec = solver.model.settings()
    assert (solver.model.codebooks, codec["num_filters"], codec["use_causal_conv"]) == (8, 2, True)
    assert (solver.loss_weights["adv"], solver.loss_weights["l2"], solver.rvq.dead_code_share) == (2, 0.5, 0)
    assert (len(solver.losses["msspec"].scales[0].filters), solver.msstftd.negative_slope) == (80, 0.1)


def test_no_adversaries_turn_the_adversarial_losses_off(folder):
    losses = compose_settings([ENCODEC, "adversarial.adversaries=[]"], folder).losses
    assert (losses["adv"]["weight"], losses["feat"]["weight"]) == (0, 0)


@pytest.mark.parametrize(
    "override",
    ["adversarial.adversaries=[mpd]", "rvq.q_dropout=true", "channels=2", "msstftd.win_lengths=[512]"],
)
def test_a_codec_that_is_not_built_here_is_refused_by_its_key(folder, override):
    with pytest.raises(UserError, match=f"has {override.partition('=')[0]}=.* does not build"):
        compose_settings([ENCODEC, override], folder)


def test_a_users_solver_on_its_encodec_files_works_without_its_folder():
    Path("conf/solver").mkdir(parents=True)
    own = "sample_rate: 16000\nlosses: {l1: 1}"
    Path("conf/solver/mine.yaml").write_text(f"# @package __global__\n{ON_ENCODEC.replace('s640', 's320')}{own}")
    settings = compose_settings(["solver=mine", "losses.msspec=1e-1"], "conf")
    assert (settings.model["sample_rate"], settings.model["seanet"]["ratios"]) == (16000, [8, 5, 4, 2])
    assert settings.losses["l1"] == {"_target_": "torch.nn.L1Loss", "weight": 1}
    assert settings.losses["msspec"]["weight"] == 0.1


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
