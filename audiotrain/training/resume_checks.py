"""Whether a job may continue a run, given how it differs from the one that made the checkpoint."""

import os
from pathlib import Path
from typing import Any

from audiotrain.checkpoints.folder import Resume
from audiotrain.config.inherited import INHERITED
from audiotrain.config.keys import Config, flatten
from audiotrain.corpus.addresses import public_addresses
from audiotrain.training.parts import kind_named_by
from audiotrain.training.run_data import NEW_RUN
from audiotrain.utils.errors import UserError

# The stored weights or optimizer state mean nothing under other values of the keys that start with these.
FIXED = (
    "transformer_lm.",
    "codec",
    "conditioners.description",
    "conditioners.labels.names",
    "conditioners.melody.use",
    "conditioners.melody.place",
    "channels",
    "datasource.default_caption",
    "optim.optimizer",
    "init_from",
    "lora.",
    "freeze",
    "speech.language",
    "speech.phonemes",
    "speech.end_token",
    "speech.ctc_weight",
    "speech.input_noise",
)
BEFORE_THEY_WERE_KEYS = {
    "conditioners.melody.use": False,
    "conditioners.melody.place": "auto",
    "datasource.default_caption": None,
}
FREE_AMONG_THOSE = ("word_dropout", "checkpointing", "base_dtype")
# Callbacks mirror other keys, and the rest say where a run is and not what it is.
UNREPORTED = ("callbacks.", "resume_from", "run_dir")
# Validation losses under other values of these keys cannot be compared.
VALIDATION_KEYS = ("dataset.valid.num_samples", "dataset.segment_duration")


def config_changes(config: Config, resume: Resume) -> list[str]:
    """The keys that differ, in words. Refuses if one of them makes this another model."""
    stored = resume.checkpoint["audiotrain"]
    old, new = _comparable(stored, config)
    # A key that only one side has comes from another release or another codec, and the kind tells of the latter.
    changes = {
        key: f"{key}: {old[key]} -> {new[key]}"
        for key in new
        if key in old and old[key] != new[key] and not key.startswith(UNREPORTED)
    }
    refused = [line for key, line in changes.items() if _is_fixed(key, config)]
    if "init_from" in changes:  # It also changes every key that it decides.
        refused = [changes["init_from"]]
    is_addition = {"channels: 1 -> 2", "conditioners.melody.use: False -> True"}.issuperset(refused)
    if refused:
        raise UserError(
            f"{resume.path} was trained with other settings:",
            *(f"  {line}" for line in refused),
            f"Put them back to continue. {NEW_RUN}",
            *([f"To add that to this model, also give init_from={config['run_dir']}."] if is_addition else []),
        )
    return list(changes.values())


def changes_validation(config: Config, resume: Resume) -> bool:
    old, new = flatten(resume.checkpoint["audiotrain"]["config"]), flatten(config)
    return any(old[key] != new[key] for key in VALIDATION_KEYS)


def _is_fixed(key: str, config: Config) -> bool:
    if key == "from_checkpoint":  # It picks the base model, unless it picks where to resume.
        return bool(config["init_from"]) and not config["resume_from"]
    return key.startswith(FIXED) and not key.endswith(FREE_AMONG_THOSE)


def _comparable(stored: dict[str, Any], config: Config) -> tuple[Config, Config]:
    """The stored and the new config as flat keys, with kinds in place of import paths, so that code may move."""
    old = _without_import_paths(flatten(public_addresses(stored["config"])))
    new = _without_import_paths(flatten(config))
    old = BEFORE_THEY_WERE_KEYS | old
    bases = [(stored["folder"], old["init_from"]), (".", new["init_from"])]
    if len({Path(folder, os.path.expanduser(str(base))).resolve() for folder, base in bases}) == 1:
        old["init_from"] = new["init_from"]  # One folder, written in two ways.
    for key in ("channels", "conditioners.melody.use", "conditioners.melody.place"):
        if config["init_from"] and _is_as_trained(key, new[key], stored["model"]):
            old[key] = new[key]
    description = config["conditioners"]["description"]
    encoder = description["model"]
    parts = {
        "codec": ("codec", config["codec"]),
        "text_encoder": (f"conditioners.description.{encoder}", description.get(encoder) or {}),
    }
    if description.get("_target_"):
        parts["text_encoder"] = ("conditioners.description", {"_target_": description["_target_"]})
    for group, (key, node) in parts.items():
        trained = stored["model"][group]
        if trained is None:
            continue
        named = {name: value for name, value in node.items() if value != INHERITED}
        for name in named.keys() & trained.keys():  # A plug-in's default is in no config, but the model has it.
            old.setdefault(f"{key}.{name}", trained[name])
        kind = kind_named_by(group, named)
        if kind and trained["kind"] != "subwords":  # Parler-TTS reads transcripts through that.
            old[key] = trained["kind"]
            new[key] = kind
    return old, new


def _is_as_trained(key: str, value: Any, model: dict[str, Any]) -> bool:
    """For a key that a fine-tune may either name or inherit."""
    place = model["conditioners"].get("melody", {}).get("encoder", {}).get("fuse_method")
    trained = {
        "channels": model["channels"],
        "conditioners.melody.use": bool(place),
        "conditioners.melody.place": place,
    }
    return value in (INHERITED, "auto", trained[key])


def _without_import_paths(flat: Config) -> Config:
    return {key: value for key, value in flat.items() if not _is_import_path(key, value)}


def _is_import_path(key: str, value: Any) -> bool:
    """Another library's transform or logger has no kind, so its path is still compared."""
    if not key.endswith("._target_"):
        return False
    return key.startswith(FIXED) or str(value).startswith("audiotrain.")
