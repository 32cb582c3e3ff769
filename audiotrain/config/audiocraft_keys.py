"""AudioCraft's settings as ours. Most keys have one name in both."""

import json
from typing import Any

from audiotrain.config.checks import known_keys
from audiotrain.config.keys import Config, is_within
from audiotrain.utils.errors import UserError

EXAMPLE = "such as solver=musicgen/musicgen_base_32khz"
_CAPTIONS = {"merge_text_p": 0.25, "drop_desc_p": 0.5, "drop_other_p": 0.5, "other_p_keeps": True}
# What its group `conditioner` sets, in our keys, for those who do not bring its folder.
CONDITIONERS: dict[str, Config] = {
    "text2music": {
        "conditioners": {"description": {"model": "t5", "t5": {"word_dropout": 0.3}}},
        "classifier_free_guidance": {"training_dropout": 0.3, "inference_coef": 3.0},
        "dataset": {"train": _CAPTIONS},
    },
    "chroma2music": {
        "conditioners": {
            "description": {"model": "t5", "t5": {"word_dropout": 0.2}},
            "melody": {"use": True, "dropout": 0.5},
        },
        "classifier_free_guidance": {"training_dropout": 0.2, "inference_coef": 3.0},
        "dataset": {"train": _CAPTIONS},
    },
    "none": {
        "conditioners": {"description": {"model": None}},
        "classifier_free_guidance": {"training_dropout": 0.0, "inference_coef": 1.0},
    },
}

# These change the model or its training, and MusicGen's value is the only one that is built here.
REQUIRED: Config = {
    "solver": "musicgen",
    "lm_model": "transformer_lm",
    "codebooks_pattern.modeling": "delay",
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
}
# Keys within these that we lack are about its own machinery, follow from the codec, or are translated below.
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
)  # fmt: skip
# They have our names, but suit its cluster and its own kind of cache.
LEFT_TO_OURS = ("cache.path", "dataset.num_workers", "optim.ema.device", "checkpoint.keep_last")


def translated(theirs: Config) -> Config:
    """Flat keys to flat keys. Any that neither program knows are kept, to be refused with our own."""
    _check_required(theirs)
    ours = {key: value for key, value in theirs.items() if _carries_over(key)}
    ours["dataset.train.other_p_keeps"] = True
    if "conditioners.description.model" not in theirs:
        ours["conditioners.description.model"] = None
    if "conditioners.self_wav.model" in theirs:
        ours["conditioners.melody.use"] = True
        ours["conditioners.melody.dropout"] = theirs.get("attribute_dropout.wav.self_wav", 0.0)
    if theirs.get("interleave_stereo_codebooks.use"):
        ours["channels"] = 2
    if theirs.get("compression_model_n_q"):
        ours["codec.codebooks"] = theirs["compression_model_n_q"]
    if theirs.get("checkpoint.keep_last"):
        ours["checkpoint.keep_last"] = theirs["checkpoint.keep_last"]
    if theirs.get("device") == "cpu":
        ours["trainer.accelerator"] = "cpu"
    epoch = theirs.get("optim.updates_per_epoch")
    if isinstance(epoch, int):
        ours["valid.every_steps"] = epoch
        ours["generate.every_steps"] = epoch * (theirs.get("generate.every") or 0)
    return ours


def _carries_over(key: str) -> bool:
    if key in LEFT_TO_OURS or key in REQUIRED or key == "conditioners":
        return False
    return key in known_keys() or not any(is_within(key, section) for section in WITHOUT_EFFECT)


def _check_required(theirs: Config) -> None:
    if theirs.get("solver", "musicgen") != "musicgen":
        raise UserError(
            f"This is a config for AudioCraft's {theirs['solver']} solver. Only MusicGen's can be used, {EXAMPLE}."
        )
    required: dict[str, Any] = dict(REQUIRED)
    delays = theirs.get("codebooks_pattern.delay.delays")
    if isinstance(delays, list):
        channels = 2 if theirs.get("interleave_stereo_codebooks.use") else 1
        required["codebooks_pattern.delay.delays"] = [stream // channels for stream in range(len(delays))]
    for key, wanted in required.items():
        if theirs.get(key, wanted) != wanted:
            raise UserError(
                f"This AudioCraft config has {key}={theirs[key]}, which audiotrain does not build. "
                f"Set {key}={json.dumps(wanted, separators=(',', ':'))}, or choose another solver, {EXAMPLE}."
            )
