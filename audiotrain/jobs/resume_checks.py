"""Whether a command may continue a run, given how it differs from the one that made the checkpoint."""

import hashlib
import json
from typing import Any

from audiotrain.config.keys import Config, flatten
from audiotrain.corpus.clip import Corpus
from audiotrain.corpus.summary import size
from audiotrain.errors import UserError
from audiotrain.runs.folder import Resume

# The stored weights or optimizer state mean nothing under other values of these.
FIXED = ("transformer_lm.", "codec.", "conditioners.description.", "conditioners.labels.names", "optim.optimizer")
FIXED_FOR_FINETUNING = ("init_from", "lora.", "freeze")
FIXED_FOR_SPEECH = ("speech.language", "speech.phonemes", "speech.end_token", "speech.ctc_weight")
NEW_RUN = "To start a new run, set run_dir to a new folder."


def data_record(corpus: Corpus) -> dict[str, Any]:
    """What a checkpoint remembers of its data. Paths are left out, so that data can move."""
    digest = hashlib.sha256()
    used = [clip for clip in corpus.clips if clip.split != "test"]
    for start in range(0, len(used), 4096):
        some = used[start : start + 4096]
        digest.update(b"".join(clip.digest for clip in some))
        rows = [(c.start, c.end, c.split, c.weight, c.text, c.speaker, c.tags or None) for c in some]
        digest.update(json.dumps(rows, sort_keys=True).encode())
    return {"digest": digest.hexdigest(), "train": size(corpus.part("train")), "valid": size(corpus.part("valid"))}


def config_changes(config: Config, resume: Resume) -> list[str]:
    """The keys that differ, in words. Refuses if one of them makes this another model."""
    old, new = flatten(resume.checkpoint["audiotrain"]["config"]), flatten(config)
    # Keys that only one side has come from another release or another codec, and `_target_` tells of the latter.
    changed = {
        key: f"{key}: {old[key]} -> {new[key]}"
        for key in new
        if old.get(key, new[key]) != new[key] and not key.startswith(("callbacks.", "resume_from", "run_dir"))
    }
    if fixed := [
        line
        for key, line in changed.items()
        if key.startswith(FIXED + FIXED_FOR_FINETUNING + FIXED_FOR_SPEECH)
        and not key.endswith(("word_dropout", "checkpointing"))
    ]:
        # Another init_from also changes every key that it decides.
        fixed = [changed["init_from"]] if "init_from" in changed else fixed
        lines = "".join(f"\n  {line}" for line in fixed)
        raise UserError(f"{resume.path} was trained with other settings:{lines}\nPut them back to continue. {NEW_RUN}")
    return list(changed.values())


def data_changes(data: dict[str, Any], resume: Resume, allowed: bool) -> list[str]:
    old = resume.checkpoint["audiotrain"]["data"]
    if old["digest"] == data["digest"]:
        return []
    difference = f"{old['train']} -> {data['train']}"
    if old["train"] == data["train"]:
        difference = "as many training clips, but other audio, captions, order or validation clips"
    if not allowed:
        raise UserError(
            f"The data has changed since {resume.path} was saved: {difference}.\n"
            f"To continue on the new data, add datasource.allow_change=true. {NEW_RUN}"
        )
    return [f"data: {difference}"]
