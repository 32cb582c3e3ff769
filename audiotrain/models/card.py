"""The model card that goes with every export."""

import math
import re
from collections.abc import Sequence
from typing import Any

import yaml
from babel import Locale

from audiotrain.codec.base import Codec
from audiotrain.models.base import MAX_LISTED_VALUES, AudioLM
from audiotrain.models.beat_grid import has_beat_grid
from audiotrain.models.parler import ParlerTTS
from audiotrain.models.tts import TTSModel
from audiotrain.text.language import language_named
from audiotrain.utils import registry
from audiotrain.utils.console import count
from audiotrain.utils.errors import listing, markdown, markdown_code, python_string, shell_command
from audiotrain.utils.rebuildable import is_built_in

SAMPLE_FILE = "sample.wav"
NON_COMMERCIAL = "CC BY-NC 4.0: **non-commercial use only**"
BASE_VOICE = "audiotrain's base voice"
# By a pattern for the published model's name.
LICENCES = {
    r"facebook/(musicgen|encodec|(audio-)?magnet).*|encodec_24khz": NON_COMMERCIAL,
    r"(google-t5/|google/flan-)?t5-\w+": "Apache 2.0",
    r"descript/dac_\w+": "MIT",
    r"parler-tts/parler-tts-\w+-v1": "Apache 2.0",
    r"kyutai/mimi": "CC BY 4.0, which permits commercial use, with credit to Kyutai",
    BASE_VOICE: "MIT. It was trained on the synthetic speech of eSpeak NG and of two public-domain Piper voices.",
}
UNKNOWN = "not known here. Meta's MusicGen and EnCodec, and all that is made from them, are non-commercial."
PIPELINE_TAGS = {"music": "text-to-audio", "speech": "text-to-speech"}  # The Hugging Face hub's names.
WEIGHTS = {"ema": "the moving average (EMA) of the weights", "raw": "the raw weights"}
USAGE = {
    "transformers": 'from transformers import pipeline\n\nsound = pipeline("text-to-audio", {name})("calm piano")',
    "audiocraft": "from audiocraft.models import MusicGen\n\nmodel = MusicGen.get_pretrained({name})",
    "parler-tts": (
        "from parler_tts import ParlerTTSForConditionalGeneration\n\n"
        "model = ParlerTTSForConditionalGeneration.from_pretrained({name})"
    ),
    "piper": (
        'import wave\n\nfrom piper import PiperVoice\n\nwith wave.open("a.wav", "wb") as file:\n'
        '    PiperVoice.load({name}).synthesize_wav("your text", file)'
    ),
    "audiotrain": 'import audiotrain\n\nsamples = audiotrain.load({name}{plugins}).generate("your text")',
}
CODEC_USAGE = {
    "transformers": "from transformers import AutoModel\n\ncodec = AutoModel.from_pretrained({name})",
    "audiotrain": "import audiotrain\n\ncodec = audiotrain.load_codec({name})",
}


def sample_text(voice: TTSModel) -> str:
    """What the card's sample says. A card may be published, so the text is none of the user's transcripts."""
    language = language_named(voice.speaking.language)
    if language.code == "en":
        return "This voice is synthetic, and was trained with audio train. Would you like to hear more?"
    return ", ".join(day for _, day in sorted(language.locale.days["stand-alone"]["wide"].items())) + "."


def model_card(model: AudioLM, name: str, kind: str, has_sample: bool = False, left_behind: Sequence[str] = ()) -> str:
    """The README.md of an export. `kind` is a format, or adapter."""
    library = "audiotrain" if kind == "adapter" else kind
    if (kind, model.family) == ("transformers", "parler"):
        library = "parler-tts"
    modules = model.plugin_modules()
    plugins = f", plugins=[{', '.join(map(python_string, modules))}]" if modules else ""
    usage = USAGE[library].format(name=python_string(f"{name}.onnx" if kind == "piper" else name), plugins=plugins)

    metadata: dict[str, Any] = {"library_name": library, "pipeline_tag": PIPELINE_TAGS[model.makes]}
    metadata["tags"] = ["audiotrain", *(["onnx"] if kind == "piper" else [])]
    summary = _summary(model, kind)
    if isinstance(model, TTSModel):
        code = language_named(model.speaking.language).code
        summary.append(f"Its language is {markdown(Locale('en').languages.get(code, code))}.")
        if re.fullmatch("[a-z]{2,3}", code):  # The hub refuses a card with any other code.
            metadata["language"] = code
        if has_sample:
            metadata["widget"] = [{"text": sample_text(model), "output": {"url": SAMPLE_FILE}}]
            summary.append(f"[Hear a sample]({SAMPLE_FILE}).")
    notes = ["This format leaves behind:", *(f"- {markdown(note)}" for note in left_behind)] if left_behind else []
    return _card(model, name, metadata, [summary, *_usage(usage, names_a_folder=kind != "piper"), notes], _data(model))


def codec_card(codec: Codec, name: str, format: str) -> str:
    """The README.md of an exported codec."""
    metadata = {"library_name": format, "pipeline_tag": "audio-to-audio", "tags": ["audiotrain", "audio-codec"]}
    option = shell_command([f"compression_model_checkpoint={name}"])
    summary = [
        f"An audio codec of the kind {markdown_code(codec.kind)}, mono at {codec.sample_rate:,} Hz and "
        f"{codec.bit_rate / 1000:.3g} kbit/s: {count(codec.codebooks, 'codebook')} of {codec.codebook_size:,} codes "
        f"at {codec.frame_rate:g} Hz. It holds {_weights(codec)}.",
        f"To train a model on its tokens, give audiotrain {markdown_code(option)}.",
    ]
    if not is_built_in(type(codec)):
        custom = markdown_code(registry.display_name(type(codec)))
        summary.append(f"Its class is {custom}, whose code is not in this folder. Import that before loading it.")
    usage = _usage(CODEC_USAGE[format].format(name=python_string(name)))
    return _card(codec, name, metadata, [summary, *usage], [_data_sizes(codec)])


def _card(
    model: AudioLM | Codec, name: str, metadata: dict[str, Any], introduction: list[list[str]], data: list[str]
) -> str:
    if NON_COMMERCIAL in map(_licence_of, model.sources.values()):
        metadata = metadata | {"license": "cc-by-nc-4.0"}
    metrics = [f"- {markdown_code(key)}: {value:.4g}" for key, value in model.origin.get("metrics", {}).items()]
    licences = [
        f"- The {markdown(part)} comes from {markdown_code(source)}. Licence: {_licence_of(source)}"
        for part, source in model.sources.items()
        if f"fine-tuned {part}" not in model.sources
    ]
    paragraphs = [
        ["---", yaml.safe_dump(metadata, allow_unicode=True, sort_keys=False, width=math.inf).strip(), "---"],
        [f"# {markdown(name)}"],
        *introduction,
        ["## Data"],
        data,
        ["## Metrics"],
        metrics or ["None recorded."],
        ["## Licences"],
        [*(licences or ["- It holds no one else's weights."]), "- The terms of the training audio apply as well."],
    ]
    return "\n\n".join("\n".join(lines) for lines in paragraphs if lines) + "\n"


def _usage(code: str, names_a_folder: bool = True) -> list[list[str]]:
    from_the_hub = ["From the hub, give the repository's name, `USER/NAME`, in place of the folder's."]
    return [["```python", code, "```"], from_the_hub if names_a_folder else []]


def _weights(model: AudioLM | Codec) -> str:
    weights = WEIGHTS.get(model.origin.get("weights", ""), "its source's weights")
    return f"{weights} at step {model.origin['step']:,}" if "step" in model.origin else weights


def _summary(model: AudioLM, kind: str) -> list[str]:
    size = model.lm.config
    layout = "mono" if model.channels == 1 else "stereo"
    lines = [
        f"A text-to-{model.makes} model of width {size.dim} with {count(size.num_layers, 'layer')}, over "
        f"the {model.codec.kind} codec, {layout} at {model.sample_rate:,} Hz. It holds {_weights(model)}."
    ]
    if "decoder" in model.origin:
        lines.append("Its codec has a fine-tuned decoder.")
    if has_beat_grid(model.conditioner) and kind in ("audiotrain", "adapter"):
        lines.append("It has a beat grid, so it keeps to the `bpm` that you give it.")
    if model.lm.can_infill:
        lines.append("It is a masked model, so it can also in-paint and vary a recording.")
    if model.adapter:
        state = "merged into its base"
        if kind == "adapter":
            state = f"kept apart from its base, {markdown_code(model.adapter['source'])}"
        lines.append(f"It is a LoRA of rank {model.adapter['rank']}, {state}.")
    custom = [
        f"{markdown_code(registry.display_name(cls))} as {markdown_code(key)}"
        for key, cls in model.custom_parts().items()
        if not cls.__module__.startswith("audiotrain.")
    ]
    if custom:
        lines.append(f"It has custom parts, whose code is not in this folder: {', '.join(custom)}.")
    return lines


def _data_sizes(model: AudioLM | Codec) -> str:
    data = model.origin.get("data")
    return "- " + markdown(f"Trained on {data['train']}; validated on {data['valid']}." if data else "Not recorded.")


def _data(model: AudioLM) -> list[str]:
    lines = [_data_sizes(model)]
    for maker, clips in ((model.origin.get("data") or {}).get("labels") or {}).items():
        lines.append(f"- The labels of {count(clips, 'clip')} are {markdown(maker)}, apart from any corrections.")
    if model.default_caption:
        lines.append(f"- Its default prompt is {markdown_code(model.default_caption)}.")
    if isinstance(model, ParlerTTS):
        lines += [
            f"- {markdown(name)} is described as {markdown_code(text)}." for name, text in model.descriptions.items()
        ]
    for label, values in model.labels.items():
        lines.append(f"- Label {markdown_code(label)}: {markdown(listing(values, MAX_LISTED_VALUES))}.")
    return lines


def _licence_of(source: str) -> str:
    return next((licence for pattern, licence in LICENCES.items() if re.fullmatch(pattern, source)), UNKNOWN)
