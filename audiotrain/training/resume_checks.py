"""Continuing a run: how its config may differ from the checkpoint's, and its schedule once its data has changed.

The fields in `config.settings` say which keys are fixed.
"""

import math
import os
import re
from pathlib import Path
from typing import Any

from audiotrain import migrate
from audiotrain.checkpoints.folder import Resume
from audiotrain.config.compose import Composition
from audiotrain.config.keys import TARGET, ConfigData, flatten, has_target, is_our_target, is_within
from audiotrain.config.settings import INHERITED, TEXT_ENCODER, is_fixed, schema, total_steps
from audiotrain.config.targets import kind_named_by
from audiotrain.corpus.addresses import public_addresses
from audiotrain.corpus.clip_table import seconds_of
from audiotrain.training.run_data import NEW_RUN, RunData
from audiotrain.utils.errors import UserError

# Callbacks only repeat other keys. resume_from and run_dir say where a run is stored, which changes nothing in it.
UNREPORTED = ("callbacks", "resume_from", "run_dir")
# These sections may hold a user's class and its arguments, so a key that is added or taken out is a change too.
WITH_USERS_CLASSES = ("solver", "model", "losses", "conditioners", "optim", "schedule")
# The codec and the text encoder are compared by their kinds, so that their classes may move.
COMPARED_BY_KIND = re.compile(r"(codec|conditioners\.description\.[\w-]+)\._target_")
# Validation losses cannot be compared across different values of these keys.
VALIDATION_KEYS = ("dataset.valid.num_samples", "dataset.segment_duration")
# After its data has changed, a run gets a new run's steps times the fraction of new audio, or at least times this.
LEAST_SHARE_OF_STEPS = 0.25


def with_continued_schedule(composition: Composition, resume: Resume, data: RunData) -> Composition:
    """A run whose data has changed gets enough steps to learn the new data, with a schedule that starts again."""
    settings, stored = composition.settings, resume.checkpoint["audiotrain"]["config"]
    # If new data has restarted the schedule before, that schedule holds, unless optim.steps reaches past its start.
    start = stored["schedule"]["cosine"].get("start", 0)
    last_step = settings.total_steps
    if start and (settings.optim.steps or 0) <= start:
        last_step = max(last_step, total_steps(stored))
    if data.change and settings.datasource.allow_change and (settings.optim.steps or 0) <= resume.step:
        as_new = composition.for_audio(seconds_of(data.corpus.part("train"))).settings
        needed = math.ceil(as_new.total_steps * max(data.change.new_share, LEAST_SHARE_OF_STEPS))
        if last_step - resume.step < needed:
            start, last_step = resume.step, resume.step + needed
    if not start:
        return composition
    return composition.with_values({"schedule.cosine.start": start, "optim.steps": last_step})


def config_changes(config: ConfigData, resume: Resume) -> list[str]:
    """A line for each key that differs. Raises if one of them would make this another model or optimizer."""
    old, new = _comparable(resume.checkpoint["audiotrain"], config)
    changes = {
        key: f"{key}: {old.get(key)} -> {new.get(key)}"
        for key in new | old
        if old.get(key) != new.get(key) and _is_a_change(key, old, new)
    }
    refused = [line for key, line in changes.items() if _is_refused(key, config)]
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


def was_left_in_float32(resume: Resume) -> bool:
    """Whether `autocast_dtype=auto` gave this run float32, which it then keeps on a CPU."""
    stored = resume.checkpoint["audiotrain"]
    was_auto = stored["config"]["autocast"] and stored["config"]["autocast_dtype"] == "auto"
    return was_auto and stored.get("dtype", "float32") == "float32"


def changes_validation(config: ConfigData, resume: Resume) -> bool:
    old, new = flatten(resume.checkpoint["audiotrain"]["config"]), flatten(config)
    return any(old[key] != new[key] for key in VALIDATION_KEYS)


def _is_a_change(key: str, old: ConfigData, new: ConfigData) -> bool:
    """Whether a key whose values differ has any bearing on the run."""
    if is_within(key, *UNREPORTED) or COMPARED_BY_KIND.fullmatch(key):
        return False
    if key.endswith(TARGET) and not is_fixed(key) and is_our_target(old.get(key)) and is_our_target(new.get(key)):
        return False  # A built-in class has moved.
    encoder = re.match(r"conditioners\.description\.([\w-]+)\.", key)
    if encoder:
        is_used = new[TEXT_ENCODER] in (encoder[1], INHERITED) or new.get(f"conditioners.description.{TARGET}")
        return bool(is_used) and key in old and key in new
    if key in old and key in new:
        return True
    # Any other key that only one side has comes from another release, or from another codec, whose kind shows that.
    return is_within(key, *WITH_USERS_CLASSES) and (key.endswith(TARGET) or key not in schema())


def _is_refused(key: str, config: ConfigData) -> bool:
    if key == "from_checkpoint":  # It picks the base model, unless it picks where to resume.
        return bool(config["init_from"]) and not config["resume_from"]
    return is_fixed(key)


def _comparable(stored: dict[str, Any], config: ConfigData) -> tuple[ConfigData, ConfigData]:
    """The stored and the new config as flat keys, made equal where they say the same thing in two ways."""
    old = migrate.BEFORE_THEY_WERE_KEYS | flatten(public_addresses(stored["config"]))
    new = flatten(config)
    for flat in (old, new):
        flat |= {key: migrate.current_target(str(flat[key])) for key in flat if key.endswith(TARGET) and flat[key]}
    bases = [(stored["folder"], old["init_from"]), (".", new["init_from"])]
    if len({Path(folder, os.path.expanduser(str(base))).resolve() for folder, base in bases}) == 1:
        old["init_from"] = new["init_from"]
    if not stored["model"]:  # The solver built its own, and `training_state` checks that its weights still fit.
        return old, new
    for key in ("channels", "conditioners.melody.use", "conditioners.melody.place", TEXT_ENCODER):
        if config["init_from"] and _is_as_trained(key, new[key], stored["model"]):
            old[key] = new[key]

    if "codec.checkpoint" in new:  # It may have taken the place of a codec that loads nothing.
        old.setdefault("codec.checkpoint", old.get("compression_model_checkpoint"))

    description = config["conditioners"]["description"]
    encoder = description["model"]
    parts = {"codec": ("codec", config["codec"], None)}
    if encoder not in (None, INHERITED) and not has_target(description):
        parts["text_encoder"] = (f"conditioners.description.{encoder}", description.get(encoder) or {}, encoder)
    for group, (key, node, kind_by_name) in parts.items():
        trained = stored["model"][group]
        if trained is None:
            continue
        named = {name: value for name, value in node.items() if value != INHERITED}
        for name in named.keys() & trained.keys():  # A plug-in's default is in no config, but the model has it.
            old.setdefault(f"{key}.{name}", trained[name])
        kind = kind_named_by(group, named) or kind_by_name
        if kind and trained["kind"] != "subwords":  # Parler-TTS reads transcripts through that encoder.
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
        TEXT_ENCODER: (model["text_encoder"] or {}).get("kind"),
    }
    return value in (INHERITED, "auto", trained[key])
