"""AudioCraft's whole config folder as `--config-dir`: it is composed as AudioCraft would, and then translated."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import InterpolationToMissingValueError, MissingMandatoryValue

from audiotrain.config import files
from audiotrain.config.keys import ConfigData, is_within, nested
from audiotrain.config.layers import apply_overrides, parsed, private_hydra
from audiotrain.config.overrides import Override, escaped, is_text_key
from audiotrain.config.settings import known_keys
from audiotrain.utils import console
from audiotrain.utils.errors import UserError
from audiotrain.utils.files import StrPath

# AudioCraft's solvers that can be translated, and a recipe for each.
EXAMPLES = {"musicgen": "musicgen/musicgen_base_32khz", "compression": "compression/encodec_musicgen_32khz"}
DELAYS = "codebooks_pattern.delay.delays"

# These keys of AudioCraft's change the model or its training, and audiotrain builds only MusicGen's value.
REQUIRED: ConfigData = {
    "lm_model": "transformer_lm",
    "codebooks_pattern.delay.flatten_first": 0,
    "codebooks_pattern.delay.empty_initial": 0,
    "interleave_stereo_codebooks.per_timestep": False,
    "transformer_lm.activation": "gelu",
    "transformer_lm.norm": "layer_norm",
    "transformer_lm.norm_first": True,
    "transformer_lm.causal": True,
    "transformer_lm.positional_embedding": "sin",
    "transformer_lm.kv_repeat": 1,
    **{f"transformer_lm.{name}": False for name in ("bias_ff", "bias_attn", "bias_proj", "xpos")},
    **{f"transformer_lm.{name}": False for name in ("qk_layer_norm", "qk_layer_norm_cross")},
    **{f"transformer_lm.{name}": None for name in ("emb_lr", "past_context", "layer_scale", "attention_dropout")},
    "conditioners.description.t5.finetune": False,
    "conditioners.description.t5.normalize_text": False,
    "conditioners.self_wav.model": "chroma_stem",
    "conditioners.self_wav.chroma_stem.n_chroma": 12,
    "conditioners.self_wav.chroma_stem.radix2_exp": 14,
    "conditioners.self_wav.chroma_stem.argmax": True,
    "fuser.sum": [],
    "fuser.input_interpolate": [],
    "fuser.cross_attention_pos_emb": False,
    "execute_only": None,
    # The rest are the compression solver's.
    "compression_model": "encodec",
    "encodec.autoencoder": "seanet",
    "encodec.quantizer": "rvq",
    "encodec.channels": 1,
    "encodec.renormalize": False,
    "seanet.channels": 1,
    "seanet.activation": "ELU",
    "seanet.activation_params.alpha": 1,
    "seanet.norm": "weight_norm",
    "seanet.disable_norm_outer_blocks": 0,
    "seanet.decoder.trim_right_ratio": 1,
    "seanet.decoder.final_activation": None,
    "rvq.q_dropout": False,
    "rvq.kmeans_init": True,
    "rvq.orthogonal_reg_weight": 0,
    "balancer.per_batch_item": True,
    "adversarial.adversaries": ["msstftd"],
    "adversarial.adv_loss": "hinge",
    "adversarial.feat_loss": "l1",
    "msstftd.in_channels": 1,
    "msstftd.out_channels": 1,
    "msstftd.norm": "weight_norm",
    "msstftd.activation": "LeakyReLU",
    "mrstft.normalized": False,
}
# Each of these must equal another key, which alone carries over.
SAME_AS = {
    "encodec.sample_rate": "sample_rate",
    "encodec.causal": "seanet.causal",
    "msstftd.win_lengths": "msstftd.n_ffts",
    "mel.win_length": "mel.n_fft",
    **{f"{loss}.sample_rate": "sample_rate" for loss in ("mel", "msspec", "sisnr")},
}
RENAMED = {"msstftd.activation_params.negative_slope": "msstftd.negative_slope"}
LOSS_SECTIONS = ("mel", "msspec", "mrstft", "sisnr")  # Here, a loss's arguments are under `losses`.
# Within these, a key that audiotrain lacks is dropped. It configures AudioCraft's own machinery, follows from the
# codec, or is translated below.
WITHOUT_EFFECT = (
    "device", "dtype", "show", "label", "execute_inplace", "benchmark_no_load", "efficient_attention_backend",
    "num_threads", "mp_start_method", "logging", "tensorboard", "wandb", "slurm", "dora", "fsdp", "profiler",
    "metrics", "evaluate", "tokens", "cache", "checkpoint", "schedule", "fuser", "attribute_dropout",
    "codebooks_pattern", "interleave_stereo_codebooks", "compression_model_n_q", "conditioners.self_wav",
    "optim.eager_sync", "generate.every", "generate.num_workers", "generate.path", "generate.audio",
    "generate.lm.prompted_samples", "generate.lm.unprompted_samples", "generate.lm.gen_gt_samples",
    "generate.lm.prompt_duration", "generate.lm.remove_prompts",
    "dataset.num_samples", "dataset.return_info", "dataset.shuffle", "dataset.min_segment_ratio",
    "dataset.max_audio_duration", "dataset.evaluate", "dataset.generate", "dataset.train.num_samples",
    "dataset.train.shuffle", "dataset.train.shuffle_seed", "dataset.train.permutation_on_files",
    "transformer_lm.n_q", "transformer_lm.card", "transformer_lm.custom", "transformer_lm.memory_efficient",
    "transformer_lm.attention_as_float32", "transformer_lm.weight_init", "transformer_lm.depthwise_init",
    "transformer_lm.zero_bias_init", "transformer_lm.cross_attention", "transformer_lm.two_step_cfg",
    "solver", "msd", "mpd", "rvq.threshold_ema_dead_code", "rvq.orthogonal_reg_active_codes_only",
    "seanet.decoder.final_activation_params",
)  # fmt: skip
# audiotrain has these keys too, but AudioCraft's values suit Meta's cluster and its own kind of cache.
LEFT_TO_OURS = ("cache.path", "dataset.num_workers", "optim.ema.device", "checkpoint.keep_last")


class Translation(NamedTuple):
    primary: files.Primary
    taken: list[Override]  # The overrides that only AudioCraft's config knows. `primary` already reflects them.
    choices: dict[str, str]  # AudioCraft's solver and dset, which name the run.


def translate(config_dir: StrPath | None, config_name: str | None, overrides: Sequence[Override]) -> Translation | None:
    """The folder as one primary config in audiotrain's keys, or None if the folder is not AudioCraft's.

    With an audiotrain solver, only the folder's dset is used.
    """
    folder = files.audiocraft_folder(config_dir)
    if folder is None:
        return None
    if config_name not in (None, files.ROOT):
        raise UserError(f"{config_dir} is AudioCraft's config folder, which has one primary. Leave out --config-name.")
    choices = [item for item in overrides if item.value.removesuffix(".yaml") in files.options_of(item.key, [folder])]
    has_solver = any(item.key == "solver" for item in choices)
    if not has_solver:
        choices = [item for item in choices if item.key == "dset"]
    with private_hydra(None, folder, ConfigLoaderImpl) as hydra:
        theirs = hydra.compose_config("config", list(map(str, choices)), RunMode.RUN)
    OmegaConf.set_struct(theirs, False)
    for name in ("hydra", "dora"):  # Dora's keys read the environment of Meta's cluster.
        theirs.pop(name, None)

    values = [item for item in overrides if has_solver and _is_their_key(item.key, theirs)]
    apply_overrides(theirs, [parsed(item) for item in values])
    if has_solver:
        ours = _translated(dict(_leaves(theirs)))
        console.warn_once("AudioCraft's settings for Dora, SLURM, logging and its metrics have no effect here.")
    else:
        ours = dict(_leaves(theirs.datasource, "datasource."))
    base = [{"override solver": "compression/default"}] if theirs.get("solver") == "compression" else []
    content = {"defaults": [files.ROOT, "_self_", *base], **escaped(nested(ours))}
    taken = [*choices, *(item for item in values if item.key not in (*known_keys(), *ours))]
    names = {item.key: item.value for item in choices if item.key in ("solver", "dset")}
    return Translation(files.Primary(folder / "config.yaml", content, files.Origin.AUDIOCRAFT), taken, names)


def _is_their_key(key: str, theirs: DictConfig) -> bool:
    """Paths must not go through Hydra's grammar, so they are left to audiotrain's own composition."""
    if is_text_key(key) or key in files.GROUPS:
        return False
    section, _, name = key.rpartition(".")
    node = OmegaConf.select(theirs, section) if section else theirs
    return isinstance(node, DictConfig) and name in list(node)


def _leaves(node: DictConfig, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The flat keys with their resolved values, without those that are still ???."""
    for name in map(str, node):
        try:
            value = node[name]
        except (MissingMandatoryValue, InterpolationToMissingValueError):
            continue
        if isinstance(value, DictConfig):
            yield from _leaves(value, f"{prefix}{name}.")
        elif OmegaConf.is_list(value):
            yield f"{prefix}{name}", OmegaConf.to_container(value, resolve=True)
        else:
            yield f"{prefix}{name}", value


def _translated(theirs: ConfigData) -> ConfigData:
    """Flat keys to flat keys. A key that neither program knows is kept, so that the usual check refuses it."""
    if theirs.get("adversarial.adversaries") == []:  # Here, these weights turn the discriminator off.
        theirs = theirs | {"adversarial.adversaries": ["msstftd"], "losses.adv": 0.0, "losses.feat": 0.0}
    _check_required(theirs)
    ours = {key: value for key, value in theirs.items() if _carries_over(key)}
    ours = _for_compression(ours, theirs) if theirs.get("solver") == "compression" else _for_musicgen(ours, theirs)
    if theirs.get("checkpoint.keep_last"):
        ours["checkpoint.keep_last"] = theirs["checkpoint.keep_last"]
    if theirs.get("device") == "cpu":
        ours["trainer.accelerator"] = "cpu"
    epoch = theirs.get("optim.updates_per_epoch")
    if isinstance(epoch, int):
        ours["valid.every_steps"] = epoch
        ours["generate.every_steps"] = epoch * (theirs.get("generate.every") or 0)
    return ours


def _for_compression(carried: ConfigData, theirs: ConfigData) -> ConfigData:
    ours = {}
    for key, value in carried.items():
        if is_within(key, *LOSS_SECTIONS):
            ours[f"losses.{key}"] = value
        else:
            ours[f"{key}.weight" if is_within(key, "losses") else RENAMED.get(key, key)] = value
    if theirs.get("rvq.threshold_ema_dead_code") == 0:
        ours["rvq.dead_code_share"] = 0
    if theirs.get("optim.optimizer") == "adam" and not theirs.get("optim.adam.weight_decay"):
        ours["optim.optimizer"] = "adamw"  # The two differ only in their weight decay.
    return ours


def _for_musicgen(ours: ConfigData, theirs: ConfigData) -> ConfigData:
    ours["dataset.train.other_p_keeps"] = True
    if ours.get("codebooks_pattern.modeling") == "parallel" or _has_default_delays(theirs):
        ours.pop(DELAYS, None)
    if ours.get("codebooks_pattern.modeling") == "delay":  # Left unset, it also suits a base model with another.
        del ours["codebooks_pattern.modeling"]
    if "conditioners.description.model" not in theirs:
        ours["conditioners.description.model"] = None
    if "conditioners.self_wav.model" in theirs:
        ours["conditioners.melody.use"] = True
        ours["conditioners.melody.dropout"] = theirs.get("attribute_dropout.wav.self_wav", 0.0)
    if theirs.get("interleave_stereo_codebooks.use"):
        ours["channels"] = 2
    if theirs.get("compression_model_n_q"):
        ours["codec.codebooks"] = theirs["compression_model_n_q"]
    return ours


def _carries_over(key: str) -> bool:
    if key in LEFT_TO_OURS or key in REQUIRED or key in SAME_AS or key == "conditioners":
        return False
    return key in known_keys() or not is_within(key, *WITHOUT_EFFECT)


def _has_default_delays(theirs: ConfigData) -> bool:
    """Whether codebook k is k steps late. Such a list is dropped, so that a codec may have any number of codebooks."""
    delays = theirs.get(DELAYS)
    channels = 2 if theirs.get("interleave_stereo_codebooks.use") else 1
    return isinstance(delays, list) and delays == [stream // channels for stream in range(len(delays))]


def _check_required(theirs: ConfigData) -> None:
    solver = theirs.get("solver", "musicgen")
    if solver == "magnet":
        raise UserError("AudioCraft's MAGNeT configs are not translated. Give solver=magnet, which builds that model.")
    if solver not in EXAMPLES:
        raise UserError(
            f"This is a config for AudioCraft's {solver} solver. Only MusicGen's and EnCodec's can be used, "
            f"such as solver={' and solver='.join(EXAMPLES.values())}."
        )
    required = REQUIRED | {key: theirs[other] for key, other in SAME_AS.items() if other in theirs}
    if solver == "compression":  # It is named before the keys that are copies of it.
        required = {"channels": 1} | required
    for key, wanted in required.items():
        if theirs.get(key, wanted) != wanted:
            raise UserError(
                f"This AudioCraft config has {key}={theirs[key]}, which audiotrain does not build. Set "
                f"{key}={json.dumps(wanted, separators=(',', ':'))}, or choose another solver, "
                f"such as solver={EXAMPLES[solver]}."
            )
