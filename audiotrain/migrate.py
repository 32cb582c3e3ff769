"""Everything that exists only to read what earlier releases stored. It works on plain dicts and imports no model."""

import copy
import json
import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import Any

from audiotrain.utils import console
from audiotrain.utils.errors import UserError, without_credentials

# Import paths that stored configs hold in `_target_`, and where each class is now.
MOVED_TARGETS = {
    "audiotrain.codec.dac.Dac": "audiotrain.codec.pretrained.Dac",
    "audiotrain.codec.encodec.Encodec": "audiotrain.codec.pretrained.Encodec",
    "audiotrain.codec.encodec_package.PackagedEncodec": "audiotrain.codec.pretrained.PackagedEncodec",
    "audiotrain.codec.mimi.Mimi": "audiotrain.codec.pretrained.Mimi",
    "audiotrain.model.text_encoders.T5Encoder": "audiotrain.nn.text_encoders.T5Encoder",
    "audiotrain.model.text_encoders.BuiltinEncoder": "audiotrain.nn.text_encoders.BuiltinEncoder",
    "audiotrain.model.text_encoders.TranscriptEncoder": "audiotrain.nn.text_encoders.TranscriptEncoder",
    "audiotrain.model.conditioners.t5.T5Encoder": "audiotrain.nn.text_encoders.T5Encoder",
    "audiotrain.model.conditioners.trained.BuiltinEncoder": "audiotrain.nn.text_encoders.BuiltinEncoder",
    "audiotrain.model.conditioners.trained.TranscriptEncoder": "audiotrain.nn.text_encoders.TranscriptEncoder",
    "audiotrain.model.conditioners.phones.PhoneEncoder": "audiotrain.nn.phones.PhoneEncoder",
    "audiotrain.training.callbacks.checkpoints.Checkpoints": "audiotrain.training.callbacks.run.Checkpoints",
    "audiotrain.training.callbacks.clipping.Clipping": "audiotrain.training.callbacks.optimization.Clipping",
    "audiotrain.training.callbacks.ema.EMA": "audiotrain.training.callbacks.optimization.EMA",
    "audiotrain.training.callbacks.evaluation.Evaluation": "audiotrain.training.callbacks.samples.Evaluation",
    "audiotrain.training.callbacks.patience.Patience": "audiotrain.training.callbacks.run.Patience",
    "audiotrain.training.callbacks.precision.Precision": "audiotrain.training.callbacks.optimization.Precision",
    "audiotrain.training.callbacks.profiling.Profiling": "audiotrain.training.callbacks.diagnostics.Profiling",
    "audiotrain.training.callbacks.reporting.Reporting": "audiotrain.training.callbacks.run.Reporting",
    "audiotrain.training.callbacks.timing.Timing": "audiotrain.training.callbacks.diagnostics.Timing",
    "audiotrain.training.callbacks.validation.Validation": "audiotrain.training.callbacks.run.Validation",
    "audiotrain.training.callbacks.watchdog.Watchdog": "audiotrain.training.callbacks.diagnostics.Watchdog",
}


def current_target(path: str) -> str:
    """Today's import path of a stored `_target_`, which names a class or one of its class methods."""
    for old, new in MOVED_TARGETS.items():
        if path == old or path.startswith(f"{old}."):
            return new + path.removeprefix(old)
    return path


def upgrade_description(stored: dict[str, Any]) -> dict[str, Any]:
    """A model's description of format 1 or 2 in format 3, which names its family. No tensor has changed its name."""
    if stored["audiotrain_format"] >= 3:
        return stored
    new: dict[str, Any] = {"channels": 1, "default_caption": "", **stored}
    new |= {"audiotrain_format": 3, "classes": {}, "conditioners": {}}

    conditioner = new.pop("conditioner", {})
    if "steps_per_frame" in conditioner:
        melody = {name: conditioner[name] for name in ("steps", "steps_per_frame")}
        encoder = {"kind": "melody", "fuse_method": conditioner["place"], **melody}
        new["conditioners"]["melody"] = {"reads": "audio", "encoder": encoder}
    if "t5" in conditioner:
        new["conditioners"]["description"] = {"reads": "column", "encoder": {"kind": "t5", **conditioner["t5"]}}

    speaking = new.pop("speaking")
    if not speaking:
        return new | {"family": "music"}
    # Before the rules had a version, a flag told version 1 from version 2.
    rules = speaking.get("phoneme_rules") or (1 if speaking.get("raw_phonemes", True) else 2)
    new["speaking"] = {"lexicon": {}} | speaking | {"phoneme_rules": rules}
    new["speaking"].pop("raw_phonemes", None)
    if (stored["text_encoder"] or {}).get("kind") == "phones":
        return new | {"family": "voice"}
    return new | {"family": "parler" if "descriptions" in stored else "speech"}


# By config file: the values that keep a run as it was, for keys that came later and are now on by default.
LATER_DEFAULTS: dict[str, dict[str, Any]] = {
    "config": {"conditioners.beat.use": False},
    "solver/tts/voice": {"datasource.clean": False, "datasource.min_total_duration": 0, "speech.base": False},
}


def stored_defaults(stored: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """The built-in config values that a run started with. The first release stored none, so its own are kept here."""
    path = Path(__file__).with_name("release_88bb2c5_defaults.json")
    defaults = stored.get("defaults") or json.loads(path.read_text(encoding="utf-8"))
    return {name: LATER_DEFAULTS.get(name, {}) | values for name, values in defaults.items()}


# What the runs of earlier releases in effect had, for keys that came later and that cannot change on resuming.
BEFORE_THEY_WERE_KEYS = {
    "conditioners.beat.use": False,
    "conditioners.melody.use": False,
    "conditioners.melody.place": "auto",
    "datasource.clean": False,
    "datasource.default_caption": None,
    "speech.base": False,
    "codebooks_pattern.modeling": None,
    "codebooks_pattern.delay.delays": None,
}


def without_class_paths(stored: dict[str, Any]) -> dict[str, Any]:
    """A run's config without the `_target_`s by which earlier releases named the transformer and the text encoders."""
    config = copy.deepcopy(stored)
    for node in (config.get("transformer_lm", {}), *config.get("conditioners", {}).get("description", {}).values()):
        if _is_built_in(node):
            del node["_target_"]
    return config


def _is_built_in(node: Any) -> bool:
    return isinstance(node, dict) and str(node.get("_target_")).startswith("audiotrain.")


def upgrade_run_config(stored: dict[str, Any], todays_callbacks: Mapping[str, Any]) -> dict[str, Any]:
    """A run's config.yaml, to be merged on top of today's built-in config."""
    config = without_class_paths(stored)
    if _is_built_in(config["codec"]):
        config["codec"]["_target_"] = current_target(config["codec"]["_target_"])
    # Built-in callbacks may have changed since, so they keep only the arguments that today's also have.
    for name, node in stored["callbacks"].items():
        if _is_built_in(node):
            del config["callbacks"][name]
            if name in todays_callbacks:
                kept = todays_callbacks[name].keys() - {"_target_"}
                config["callbacks"][name] = {key: value for key, value in node.items() if key in kept}
    return config


def upgrade_optimizer_state(stored: dict[str, Any]) -> dict[str, Any]:
    """Earlier releases kept no `built_with` or `param_shapes` in a parameter group, and gave dadam empty groups."""
    if all("built_with" in group for group in stored["param_groups"]):
        return stored
    groups = []
    for group in filter(lambda group: group["params"], stored["param_groups"]):
        settings = ("betas", "eps", "weight_decay", "momentum", "fused", "foreach")
        moments = [stored["state"].get(number, {}) for number in group["params"]]
        moments = [state.get("exp_avg", state.get("velocity")) for state in moments]
        built_with = {name: group[name] for name in settings if name in group}
        shapes = [None if moment is None else list(moment.shape) for moment in moments]
        groups.append(group | {"built_with": built_with, "param_shapes": shapes})
    return stored | {"param_groups": groups}


# The first two releases (88bb2c5 and 10f4733) stored a digest of a run's clips, and no clip list. Such a run's clips
# are rebuilt by reading and splitting its data as those releases did. The constants here are theirs, and never change.

FIRST_RELEASE_EXTENSIONS = (
    ".wav", ".flac", ".mp3", ".ogg", ".opus", ".m4a", ".aac", ".aif", ".aiff", ".aifc", ".afc", ".oga",
    ".sph", ".wma", ".caf", ".au", ".w64", ".wv", ".ape", ".mka", ".webm", ".mp4", ".m4b",
)  # fmt: skip


def rebuild_corpus(
    read: Callable[..., Any],
    review: Callable[[Any], Any],
    is_the_runs: Callable[[Any], bool],
    valid_fraction: float,
    has_several_sources: bool,
) -> tuple[Any, bool]:
    """The corpus that an older release made of the data, and whether it is exactly the run's.

    `read` takes fields of `ReadOptions` and returns an unsplit corpus. If no reading is the run's, the first that
    succeeded is returned, or None.
    """
    # Neither release took speakers from the names of several sources.
    readings = [{}, *([{"guess_speakers": False}] if has_several_sources else []), {"first_release": True}]
    fallback = None
    for options in readings:
        try:
            with console.muted():
                corpus = read(**options)
                clips = _split_by_count(list(corpus.clips), valid_fraction, by_segment="first_release" not in options)
                corpus = review(replace(corpus, clips=clips))
        except UserError:
            continue
        if is_the_runs(corpus):
            return corpus, True
        fallback = fallback or corpus
    return fallback, False


def data_is_in_place(
    checkpoint: Path, stored: Mapping[str, Any], sources: Mapping[str, list[str]], folders: Iterable[str]
) -> bool:
    """True if `sources`, by `datasource` key, are the run's own paths, and no folder has lost a file since it saved."""

    def location(source: str, working_folder: str) -> str:
        if "://" in source:
            return without_credentials(source)
        return os.path.normpath(os.path.join(working_folder, os.path.expanduser(source)))

    for key, paths in sources.items():
        stored_paths = stored["config"]["datasource"].get(key) or []
        stored_paths = stored_paths if isinstance(stored_paths, list) else [stored_paths]
        if [location(path, stored["folder"]) for path in stored_paths] != [
            location(path, os.getcwd()) for path in paths
        ]:
            return False
    return all(os.path.getmtime(folder) <= checkpoint.stat().st_mtime for folder in folders)


def first_release_tree(
    tree: list[tuple[str, list[str]]], root: str, is_audio: Callable[[str], bool]
) -> list[tuple[str, list[str]]]:
    """The first release skipped every name that starts with a dot, and knew fewer audio formats."""

    def was_seen(name: str) -> bool:
        return not name.startswith(".") and (name.lower().endswith(FIRST_RELEASE_EXTENSIONS) or not is_audio(name))

    visible = [(folder, names) for folder, names in tree if f"{os.sep}." not in folder[len(root) :]]
    return [(folder, list(filter(was_seen, names))) for folder, names in visible]


def first_release_audio_info(path: str, peak: float) -> dict[str, Any]:
    """The `AudioInfo` fields that differed: it read only the channels' mean, and trusted most WAV headers' sizes."""
    if os.path.isfile(path):  # Not a shard's member.
        with open(path, "rb") as file:
            header, found, rest = file.read(4096).partition(b"data")
        stated = int.from_bytes(rest[:4], "little")
        is_wrong = stated == 0 or (
            0.99 * stated > os.path.getsize(path) and stated < 0x7F000000
        )  # More is from a pipe.
        if header.startswith(b"RIFF") and found and is_wrong:
            return {"fault": "truncated", "detail": "its header gives another size"}
    return {"channel": None, "swing": peak, "silence_before": 0.0, "silence_after": 0.0}


def _split_by_count(clips: list[Any], fraction: float, by_segment: bool) -> list[Any]:
    """Validation was a share of the number of recordings, whatever their lengths."""
    if not fraction or any(clip.split == "valid" for clip in clips):
        return clips
    usable = [clip for clip in clips if clip.split != "test"]
    recordings = Counter(clip.recording for clip in usable)
    held_out = []
    if len(recordings) >= 5:
        chosen = {recording for recording in recordings if recording < int(fraction * 256**16).to_bytes(16)}
        if len(chosen) in (0, len(recordings)):
            chosen = {min(recordings)}
        held_out = [clip for clip in usable if clip.recording in chosen]
    elif by_segment and max(recordings.values(), default=0) >= 5:  # The last segments of the most cut recording.
        ((recording, _),) = recordings.most_common(1)
        segments = sorted((clip for clip in usable if clip.recording == recording), key=lambda clip: clip.start)
        ends = list(accumulate((clip.start + clip.duration for clip in segments), max))
        sizes = [size for size in range(1, len(segments) // 2 + 1) if ends[-size - 1] <= segments[-size].start + 0.5]
        wanted = max(round(fraction * len(usable)), 1)
        held_out = segments[-min(sizes, key=lambda size: abs(size - wanted)) :] if sizes else []
    held_out_ids = set(map(id, held_out))
    return [replace(clip, split="valid") if id(clip) in held_out_ids else clip for clip in clips]
