"""The model card that goes with every export."""

import re

from audiotrain.bundle.base import Bundle
from audiotrain.bundle.voice import Voice
from audiotrain.console import count
from audiotrain.errors import listing
from audiotrain.pretrained import public_name

NON_COMMERCIAL = "CC BY-NC 4.0: **non-commercial use only**"
LICENCES = {
    r"facebook/(musicgen|encodec).*|encodec_24khz": NON_COMMERCIAL,
    r"(google-t5/|google/flan-)?t5-\w+": "Apache 2.0",
    r"descript/dac_\w+": "MIT",
}
UNKNOWN = "not known here. Meta's MusicGen and EnCodec, and all that is made from them, are non-commercial."
WEIGHTS = {"ema": "the moving average (EMA) of the weights", "raw": "the raw weights"}
USAGE = {
    "transformers": 'from transformers import pipeline\n\nsound = pipeline("text-to-audio", "{name}")("calm piano")',
    "audiotrain": 'import audiotrain\n\nsamples = audiotrain.load("{name}").generate("your text")',
}


def model_card(bundle: Bundle, name: str, kind: str) -> str:
    origin, size, speech = bundle.origin, bundle.lm.config, isinstance(bundle, Voice)
    licences = {part: _licence(source) for part, source in bundle.sources.items()}
    library = "transformers" if kind == "transformers" else "audiotrain"
    header = [f"library_name: {library}", f"pipeline_tag: text-to-{'speech' if speech else 'audio'}"]
    header += ["license: cc-by-nc-4.0"] * (NON_COMMERCIAL in licences.values())
    held = f"{WEIGHTS[origin['weights']]} at step {origin['step']:,}" if "step" in origin else "its source's weights"
    depth = count(size.num_layers, "layer")
    lines = [
        *("---", *header, "---", "", f"# {name}", ""),
        f"A text-to-{'speech' if speech else 'music'} model of width {size.dim} with {depth}, over "
        f"the {bundle.codec.kind} codec, mono at {bundle.sample_rate:,} Hz. It holds {held}.",
    ]
    if bundle.adapter:
        state = (
            f"alone, and needs its base `{public_name(bundle.adapter['source'])}`"
            if kind == "adapter"
            else "merged into its base"
        )
        lines.append(f"It is a LoRA of rank {bundle.adapter['rank']}, {state}.")
    lines += ["", "```python", USAGE[library].format(name=name), "```", "", "## Data", ""]
    data = origin.get("data")
    lines.append(f"- Trained on {data['train']}; validated on {data['valid']}." if data else "- Not recorded.")
    lines += [f"- Label `{label}`: {listing(values, 30)}." for label, values in bundle.labels.items()]
    lines += ["", "## Metrics", ""]
    lines += [f"- `{key}`: {value:.4g}" for key, value in origin.get("metrics", {}).items()] or ["None recorded."]
    lines += ["", "## Licences", ""]
    lines += [f"- The {part} comes from `{bundle.sources[part]}`. Licence: {text}" for part, text in licences.items()]
    lines += ["- It holds no one else's weights."] * (not licences)
    return "\n".join([*lines, "- The terms of the training audio apply as well.", ""])


def _licence(source: str) -> str:
    return next((text for names, text in LICENCES.items() if re.fullmatch(names, source)), UNKNOWN)
