"""Evaluations as a run folder keeps them, and as people read them."""

import json
from pathlib import Path
from typing import Any

from audiotrain.bundle.base import Bundle
from audiotrain.console import count
from audiotrain.files import write_text

OWN, GIVEN = "step", "given_step"  # On the run's held-out audio, or on `--dset`, which may not be held out.
ROWS = {"real": "real audio", "codec": "codec round trip", "model": "model"}
MEASURES = {
    "wer": ("word errors (WER)", ".1%"),
    "cer": ("character errors (CER)", ".1%"),
    "perplexity": ("perplexity", ".1f"),
    "fad": ("Fréchet audio distance", ".3g"),
    "text_similarity": ("text-audio similarity", ".3f"),
    "key": ("in the caption's key", ".0%"),
    "tempo": ("at the caption's tempo", ".0%"),
    "copied": ("copied from training", ".1%"),
    "most_copied": ("copied, in the worst clip", ".1%"),
}


def run_of(model: Bundle) -> Path | None:
    """The run folder that a loaded model's checkpoint lies in."""
    source = Path(model.origin["source"])
    return source.parent.parent if source.parent.name == "checkpoints" else None


def keep(run: Path, results: dict[str, Any], kind: str = OWN) -> None:
    name = f"{kind}_{results['step']:06d}_{results['weights']}.json"
    write_text(run / "evaluations" / name, json.dumps(results) + "\n")


def kept_in(run: Path, kind: str = OWN) -> list[dict[str, Any]]:
    return [json.loads(path.read_bytes()) for path in sorted(run.glob(f"evaluations/{kind}_*.json"))]


def scores_of(model: Bundle) -> dict[str, float]:
    """What was measured of exactly these weights, if they were evaluated in their run."""
    run, wanted = run_of(model), (model.origin.get("step"), model.origin["weights"])
    return next((flat(one) for one in (kept_in(run) if run else []) if (one["step"], one["weights"]) == wanted), {})


def flat(results: dict[str, Any]) -> dict[str, float]:
    """Such as {"model/wer": 0.1, "real/perplexity_1": 20}."""
    scores: dict[str, float] = {}
    for row in ROWS:
        for name, value in results[row].items():
            parts = {f"{name}_{n}": one for n, one in enumerate(value, 1)} if isinstance(value, list) else {name: value}
            scores |= {f"{row}/{part}": one for part, one in parts.items()}
    return scores


def table(results: dict[str, Any]) -> list[list[str]]:
    lines = [["", *ROWS.values()]]
    for name, (title, form) in MEASURES.items():
        if name not in results["model"]:
            continue
        values = [results[row][name] for row in ROWS]
        if name == "perplexity":
            lines += [
                [f"{title}, codebook {n}", *(f"{v:{form}}" for v in own)]
                for n, own in enumerate(zip(*values, strict=True), 1)
            ]
        else:
            lines.append([title, *(f"{value:{form}}" for value in values)])
    return lines


def method(results: dict[str, Any]) -> str:
    words = count(results["clips"], f"{results['split']} {'clip' if 'asr' in results else 'excerpt'}")
    if "asr" in results:
        return f"{words}, heard by {results['asr']}"
    words += f" of up to {results['seconds']:g} s"
    if "scorer" in results:
        words += f"; scored by {results['scorer']}, against {results['reference_clips']} from training"
    return words
