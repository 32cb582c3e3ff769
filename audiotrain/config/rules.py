"""Every config key, and the values that can work for it."""

import codecs
import difflib
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from audiotrain.config.keys import Config, flatten, is_speech, set_key
from audiotrain.errors import UserError


class Rule(NamedTuple):
    holds: Callable[[Any], bool]
    wanted: str

    def __or__(self, other: "Rule") -> "Rule":
        return Rule(lambda value: self.holds(value) or other.holds(value), f"{self.wanted}, or {other.wanted}")


def number(holds: Callable[[float], bool], wanted: str) -> Rule:
    return Rule(lambda value: type(value) in (int, float) and math.isfinite(value) and holds(value), wanted)


def whole(least: int, most: float = math.inf) -> Rule:
    bounds = f"from {least} up" if most == math.inf else f"from {least} to {most}"
    return Rule(lambda value: type(value) is int and least <= value <= most, f"a whole number {bounds}")


def one_of(*values: str) -> Rule:
    return Rule(lambda value: value in values, f"one of {', '.join(values)}")


def list_of(item: Rule, length: int | None = None) -> Rule:
    def holds(value: Any) -> bool:
        return isinstance(value, list) and all(map(item.holds, value)) and length in (None, len(value))

    return Rule(holds, f"a list [a,b] with each {item.wanted}")


def is_encoding(name: Any) -> bool:
    try:
        return bool(codecs.lookup(name)) and "".encode(name) is not None
    except (LookupError, TypeError):
        return False


NULL = Rule(lambda value: value is None, "null")
FLAG = Rule(lambda value: isinstance(value, bool), "true or false")
TEXT = Rule(lambda value: isinstance(value, str) and bool(value), "text")
TEXTS = TEXT | list_of(TEXT) | NULL
POSITIVE = number(lambda value: value > 0, "a number above 0")
FROM_ZERO = number(lambda value: value >= 0, "a number from 0 up")
SHARE = number(lambda value: 0 <= value <= 1, "a number from 0 to 1")
BELOW_ONE = number(lambda value: 0 <= value < 1, "a number from 0 to just under 1")


def under(prefix: str, **rules: Rule) -> dict[str, Rule]:
    return {f"{prefix}.{name}": rule for name, rule in rules.items()}


# Taken from the command line as typed, where other values go through Hydra's grammar.
TEXT_KEYS = {
    **dict.fromkeys(
        ("run_dir", "resume_from", "init_from", "continue_from", "cache.path", "datasource.text_column"), TEXT | NULL
    ),
    **dict.fromkeys(("compression_model_checkpoint", "codec.checkpoint", "conditioners.description.t5.name"), TEXT),
    **under("datasource", train=TEXTS, valid=TEXTS, evaluate=TEXTS, generate=TEXTS, columns=list_of(TEXT) | NULL),
    **dict.fromkeys(("generate.prompts", "conditioners.labels.names", "freeze"), TEXTS),
    **under("evaluate", scorer=TEXT, asr=TEXT),
}
SIZE = {"dim": whole(4), "num_layers": whole(1), "num_heads": whole(1)}
RULES = {
    **TEXT_KEYS,
    "seed": whole(0, 2**32 - 1),
    "sample_rate": whole(1) | NULL,
    "channels": Rule(lambda value: value == 1, "1, because models are mono and any audio is mixed down for them"),
    **dict.fromkeys(("autocast", "compile", "profile", "start_from_codes", "fsdp.use"), FLAG),
    **under("lora", rank=whole(0), alpha=POSITIVE | NULL),
    "evaluate.num_samples": whole(2),
    "autocast_dtype": one_of("auto", "bfloat16", "float16", "float32"),
    **under("datasource", max_sample_rate=whole(1) | NULL, max_channels=whole(1) | NULL, layout=TEXT | NULL),
    **under("datasource", weights=list_of(FROM_ZERO) | NULL, valid_fraction=BELOW_ONE, allow_change=FLAG),
    **under("datasource", min_duration=FROM_ZERO, max_duration=POSITIVE | NULL, max_dropped=SHARE),
    "datasource.encoding": Rule(is_encoding, "an encoding such as cp1250") | NULL,
    **under("dataset", batch_size=whole(1), micro_batch_size=whole(1), num_workers=whole(0) | NULL),
    **under("dataset", segment_duration=POSITIVE, sample_on_duration=FLAG, sample_on_weight=FLAG),
    **under("dataset.train", merge_text_p=SHARE, drop_desc_p=SHARE, drop_other_p=SHARE),
    "dataset.valid.num_samples": whole(1) | NULL,
    "dataset.generate.num_samples": whole(0),
    **under("cache", use=FLAG, variants=whole(1)),
    "augment.speeds": list_of(number(lambda value: 0.5 <= value <= 2, "a number from 0.5 to 2")),
    **under("codec", _target_=TEXT, sample_rate=whole(1000), hop=whole(2), window=whole(16), mels=whole(1)),
    **under("codec", dimensions=whole(1), codebooks=whole(1), codebook_size=whole(2, 65535), bandwidth=POSITIVE),
    **under("transformer_lm", _target_=TEXT, hidden_scale=whole(1), dropout=BELOW_ONE, **SIZE),
    **under("transformer_lm", rotary=FLAG, progress=FLAG, checkpointing=FLAG | one_of("none", "torch")),
    **under("speech", language=TEXT | NULL, phonemes=FLAG, end_token=FLAG, ctc_weight=FROM_ZERO, length_jitter=SHARE),
    **under("conditioners.description.transcript", _target_=TEXT, **SIZE),
    **under("classifier_free_guidance", training_dropout=BELOW_ONE, inference_coef=FROM_ZERO),
    "conditioners.description.model": one_of("t5", "builtin", "transcript") | NULL,
    **under("conditioners.description.t5", _target_=TEXT, word_dropout=BELOW_ONE),
    **under("conditioners.description.builtin", _target_=TEXT, word_dropout=BELOW_ONE, max_words=whole(0), **SIZE),
    "conditioners.labels.dropout": BELOW_ONE,
    **under("optim", optimizer=one_of("adamw", "dadam", "muon"), lr=POSITIVE, max_norm=FROM_ZERO | NULL),
    **under("optim", steps=whole(1) | NULL, epochs=whole(1), updates_per_epoch=whole(1), max_skipped=whole(1)),
    **under("optim.adam", betas=list_of(BELOW_ONE, length=2), eps=POSITIVE, weight_decay=FROM_ZERO),
    **under("optim.ema", use=FLAG, decay=BELOW_ONE | NULL, updates=whole(1), device=one_of("auto", "cpu", "cuda")),
    "schedule.lr_scheduler": one_of("cosine") | NULL,
    **under("schedule.cosine", warmup=whole(0) | NULL, lr_min_ratio=SHARE, cycle_length=POSITIVE),
    **{f"{name}.every_steps": whole(0) for name in ("valid", "checkpoint", "generate", "evaluate", "logging")},
    **under("checkpoint", every_minutes=FROM_ZERO, keep_last=whole(1) | NULL),
    **under("generate.lm", use_sampling=FLAG, temp=FROM_ZERO, top_k=whole(0), top_p=SHARE),
    "generate.lm.gen_duration": POSITIVE | NULL,
    "logging.log_tensorboard": FLAG,
    **under("deadlock", use=FLAG, timeout=POSITIVE),
    "trainer.max_steps": whole(1) | NULL,
}
# These hold arguments of other classes, and are checked against their signatures.
OPEN_SECTIONS = ("trainer.", "callbacks.", "loggers.", "augment.transforms.")


def check(config: Config, file_with: Callable[[str], Path | None]) -> None:
    """Refuse unknown keys and values that cannot work, all at once. Whole numbers written as 1e3 become ints."""
    faults = []
    flat = flatten(config)
    for key, value in flat.items():
        rule = SHARE if key.startswith("augment.transforms.") and key.endswith(".p") else RULES.get(key)
        if rule is None:
            if not key.startswith(OPEN_SECTIONS):
                where = f", which {file} sets" if (file := file_with(key)) else ""
                faults.append(f"There is no key {key}{where}. The nearest is {_nearest(key)}.")
        elif isinstance(value, float) and value.is_integer() and not rule.holds(value) and rule.holds(int(value)):
            set_key(config, key, int(value))
        elif not rule.holds(value):
            faults.append(f"{key}={'null' if value is None else value} cannot work: it must be {rule.wanted}.")
    if not faults:
        lacking = [key for key in RULES if key not in flat and not key.startswith(("codec.", "trainer."))]
        faults = [f"{key} is not set. Start your solver's defaults list from a built-in one." for key in lacking[:1]]
    if faults := faults or list(_conflicts(config)):
        raise UserError("\n".join(faults))


def _nearest(key: str) -> str:
    leaf = key.rpartition(".")[2]
    namesakes = [known for known in RULES if known.rpartition(".")[2] == leaf or known.startswith(f"{key}.")]
    return difflib.get_close_matches(key, namesakes or [*RULES, "trainer.devices"], n=1, cutoff=0)[0]


def _conflicts(config: Config) -> Iterator[str]:
    encoders = config["conditioners"]["description"]
    sizes = {f"conditioners.description.{name}": encoders[name] for name in ("builtin", "transcript")}
    for name, size in (sizes | {"transformer_lm": config["transformer_lm"]}).items():
        if size["dim"] % (2 * size["num_heads"]):
            yield f"{name}.dim={size['dim']} must be a multiple of twice {name}.num_heads={size['num_heads']}."
    speech = config["speech"]
    if not is_speech(config) and (config["transformer_lm"]["progress"] or speech["phonemes"] or speech["ctc_weight"]):
        yield "transformer_lm.progress, speech.phonemes and speech.ctc_weight need transcripts. Use solver=tts."
    optim, codec, source = config["optim"], config["codec"], config["datasource"]
    if config["lora"]["rank"] and not config["init_from"]:
        yield "lora.rank adapts a trained model. Name one with init_from, such as init_from=facebook/musicgen-small."
    if optim["optimizer"] == "dadam" and config["fsdp"]["use"]:
        yield "dadam needs every weight on every device, so it cannot work with fsdp.use=true. Use adamw or muon."
    if optim["optimizer"] == "dadam" and optim["lr"] < 0.05:
        yield f"dadam finds its own rate, and optim.lr={optim['lr']} would scale that to nothing. Set optim.lr=1."
    if optim["optimizer"] != "dadam" and optim["lr"] >= 1:
        yield f"optim.lr={optim['lr']} suits only dadam. For {optim['optimizer']} try optim.lr=3e-4."
    if codec["_target_"].endswith(".Spectral") and not config["init_from"]:
        if config["compression_model_checkpoint"].removeprefix("//pretrained/") != "facebook/encodec_32khz":
            yield "compression_model_checkpoint is set, but codec=spectral loads nothing. Add codec=encodec_32khz."
        if codec["hop"] % 2 or codec["window"] < codec["hop"] or codec["dimensions"] > 2 * codec["mels"]:
            yield "codec.hop must be even and at most codec.window, and codec.dimensions at most twice codec.mels."
    sources = len(source["train"]) if isinstance(source["train"], list) else 1
    if source["weights"] is not None and (len(source["weights"]) != sources or not any(source["weights"])):
        yield f"datasource.weights needs one weight for each of the {sources} sources, and one above 0."
    if source["max_duration"] and source["max_duration"] < source["min_duration"]:
        yield "datasource.max_duration is below datasource.min_duration, which leaves no clip."
    if not config["augment"]["speeds"]:
        yield "augment.speeds needs at least one speed. For no change, set augment.speeds=[1]."
