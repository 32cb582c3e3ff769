"""What training prints before it starts and after it ends."""

import shlex

from audiotrain.bundle.base import Bundle
from audiotrain.bundle.voice import Voice
from audiotrain.config.keys import Config, total_steps
from audiotrain.console import count, note, say
from audiotrain.corpus import summary
from audiotrain.corpus.clip import CAPTION_TAGS, Clip, Corpus
from audiotrain.errors import listing
from audiotrain.model.conditioner import Prompt
from audiotrain.report.curves import curve, verdict
from audiotrain.runs.folder import RunFolder
from audiotrain.training.datamodule import Example

SHOWN_OF_EACH = 3


def data(config: Config, corpus: Corpus) -> list[str]:
    """Print the data's summary. Returns the full list of problems if only a part of it was shown."""
    valid = corpus.part("valid")
    if not config["valid"]["every_steps"]:
        held = "validation is off"
    elif valid:
        held = f"validation on {summary.size(valid)}"
    else:
        held = "validation is off" + (
            ": too few recordings to spare one" * bool(config["datasource"]["valid_fraction"])
        )
    say(f"Data       {corpus.layout} layout; training on {summary.size(corpus.part('train'))}; {held}")
    bare = not any(clip.captioned for clip in corpus.clips)  # The conditioning line says so once.
    problems = [
        problem for problem in corpus.problems if problem.dropped or not (bare and problem.reason == "no caption")
    ]
    shown, every = summary.problem_lines(problems, SHOWN_OF_EACH), summary.problem_lines(problems, None)
    for line in (*corpus.notes, *shown):
        say(f"           {line}")
    return every if every != shown else []


def data_report(corpus: Corpus) -> dict[str, list[str]]:
    """What `report` shows of the data."""
    return {"overview": summary.overview(corpus), "problems": summary.problem_lines(corpus.problems, 20)}


def model(config: Config, bundle: Bundle, clips: list[Clip], device: str) -> None:
    codec, size, optim, dataset = bundle.codec, bundle.lm.config, config["optim"], config["dataset"]
    weights = sum(weight.numel() for weight in bundle.trainable().values())
    millions = f"{weights / 1e6:,.{1 if weights > 1e6 else 3}f}"
    say(f"Condition  {_conditioning(bundle, clips)}")
    say(f"Codec      {codec.kind}, frozen: {codec.codebooks} x {codec.codebook_size} codes at {codec.frame_rate:g} Hz")
    say(f"Model      {millions} M trainable weights: width {size.dim}, {count(size.num_layers, 'layer')}")
    batch = f"{dataset['batch_size']} x {'up to ' * isinstance(bundle, Voice)}{dataset['segment_duration']:g} s"
    say(f"Training   {count(total_steps(config), 'step')} of {batch}, {optim['optimizer']} at {optim['lr']:g}")
    say(f"Device     {device}")
    warmup = config["schedule"]["cosine"]["warmup"] or 0
    if config["schedule"]["lr_scheduler"] and warmup > total_steps(config):
        note(
            f"the run ends inside its warm-up of {warmup} steps. To reach the full rate, lower schedule.cosine.warmup."
        )


def _conditioning(bundle: Bundle, clips: list[Clip]) -> str:
    parts = []
    if isinstance(bundle, Voice):
        symbols = count(len(bundle.tokenizer.symbols), "phoneme symbol" if bundle.speaking.phonemes else "character")
        parts.append(f"transcripts in language {bundle.speaking.language}, as {symbols}")
    elif (text := bundle.conditioner.text) is not None:
        tags = [name for name in CAPTION_TAGS if any(name in clip.tags for clip in clips)]
        sources = ["captions"] * any(clip.text for clip in clips) + [f"tags ({', '.join(tags)})"] * bool(tags)
        encoder = getattr(text, "name", "the built-in text encoder")
        described = sum(clip.captioned for clip in clips)
        parts.append(f"{' and '.join(sources)} on {described:,} of {count(len(clips), 'clip')}, through {encoder}")
    parts += [f"label {name}: {listing(values, 6)}" for name, values in bundle.labels.items()]
    return "\n           ".join(parts) or "nothing: without captions, tags or labels the model is unconditional"


def next_steps(run: RunFolder, examples: list[Example], speech: bool) -> None:
    logged = list(run.records())
    words, worrying = verdict(curve(logged, "train/ce"), curve(logged, "valid/ce"))
    if worrying and (best := run.best()):
        say(f"{words}\nThe best checkpoint is {run.checkpoint(best)}.")
    prompt, clip = examples[0] if examples else Example(Prompt("TEXT" * speech))
    if speech and clip:  # As written, not as the model's symbols.
        prompt = Prompt(clip.text, prompt.labels)
    command = ["python", "-m", "audiotrain", "generate", str(run.path), *["--text", prompt.text] * bool(prompt.text)]
    for name, value in prompt.labels.items():
        command += ["--speaker", value] if name == "speaker" else ["--label", f"{name}={value}"]
    say(f"Next: {shlex.join([*command, '--out', 'sample.wav'])}")
