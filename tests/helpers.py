import dataclasses
import io
import itertools
import json
import runpy
import subprocess
import sys
import tarfile
import time
import zlib
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch

import audiotrain
from audiotrain.corpus import demo
from audiotrain.corpus.audit import Limits
from audiotrain.corpus.load import load_corpus
from audiotrain.corpus.reading import ReadOptions
from audiotrain.nn.conditioners import Prompt
from audiotrain.utils.cache_store import cache_folder

ROOT = Path(__file__).parent.parent
RELEASE = ROOT / "tests/stored/release_88bb2c5"
in_room = runpy.run_path(str(ROOT / "benchmarks/simulate_room.py"))["in_room"]
SMALLEST = [
    "solver=musicgen/mini",
    "transformer_lm.dim=32",
    "transformer_lm.num_layers=1",
    "conditioners.description.builtin.dim=16",
    "codec.codebook_size=32",
    "codec.mels=40",
    "codec.dimensions=16",
    "dataset.batch_size=4",
    "dataset.segment_duration=1",
    "optim.steps=4",
    "schedule.cosine.warmup=2",
    "logging.every_steps=1",
    "logging.log_tensorboard=false",
    "generate.every_steps=0",
    "dataset.generate.num_samples=2",
    "trainer.accelerator=cpu",
]


STEREO_MELODY = ("channels=2", "conditioners.melody.use=true")


def train_command(dset, run, *overrides):
    return [*smallest_beside(overrides), f"dset={dset}", f"run_dir={run}", *overrides]


def smallest_beside(overrides):
    """SMALLEST, without its settings of a text encoder or schedule that these overrides replace."""
    keys = {str(override).lstrip("+").partition("=")[0] for override in overrides}
    unread = []
    if keys & {"conditioner", "conditioners.description.model"}:
        unread.append("conditioners.description.builtin")
    if keys & {"schedule", "schedule._target_", "schedule.lr_scheduler"}:
        unread.append("schedule.cosine")
    return [setting for setting in SMALLEST if not setting.startswith(tuple(unread))]


def small(dset, run="run", **overrides):
    """The arguments of `audiotrain.train` or `build` for the smallest run. In a key, __ stands for a dot."""
    changes = [f"{key.replace('__', '.')}={value}" for key, value in overrides.items()]
    return {"overrides": train_command(dset, run, *changes)}


def launch(*arguments, **options):
    command = [sys.executable, "-m", "audiotrain", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)


def finish(process, code=0):
    try:
        output = process.communicate(timeout=300)[0]
    finally:
        process.kill()
    assert process.returncode == code, output
    return output


def wait_for(condition, process):
    deadline = time.monotonic() + 300
    while not condition():
        assert process.poll() is None, process.communicate()[0]
        assert time.monotonic() < deadline
        time.sleep(0.005)


def flatten(config, prefix=""):
    flat = {}
    for name, value in config.items():
        flat |= flatten(value, f"{prefix}{name}.") if isinstance(value, dict) else {prefix + name: value}
    return flat


def tone(path, seconds=1.0, rate=8000, channels=1, **options):
    """Write a tone whose pitch comes from the file's name, so that files differ."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    pitch = 200 + zlib.crc32(str(path.relative_to(path.parent.parent)).encode()) % 100_000 / 100
    wave = 0.3 * np.sin(2 * np.pi * pitch * np.arange(round(seconds * rate)) / rate)
    with open(path, "wb") as file:
        kind = {"format": path.suffix[1:].upper()} | options
        soundfile.write(file, np.repeat(wave[:, None], channels, 1), rate, **kind)
    return path


def make_songs(folder, count=8):
    folder.mkdir(parents=True)
    for n in range(count):
        instrument, key = list(demo.INSTRUMENTS)[n % 3], list(demo.KEYS)[n % 2]
        samples = demo.tune(instrument, key, 120, np.random.default_rng(n))[: int(demo.RATE * (0.4 + 0.3 * n))]
        soundfile.write(folder / f"{n}.wav", samples, demo.RATE)
        sidecar = {"description": f"a {instrument} tune", "genre": "folk", "artist": ["Ana", "Bo"][n % 2]}
        (folder / f"{n}.json").write_text(json.dumps(sidecar))
    return folder


def save_encodec(folder, num_filters=64):
    """EnCodec 32 kHz with random weights. Its codebooks are drawn from its own encoder, or it would use 3 codes."""
    from transformers import EncodecConfig, EncodecModel

    torch.manual_seed(0)
    shape = {"upsampling_ratios": [8, 5, 4, 4], "use_causal_conv": False, "use_conv_shortcut": False}
    rates = {"sampling_rate": 32000, "target_bandwidths": [2.2], "codebook_size": 2048}
    model = EncodecModel(EncodecConfig(num_filters=num_filters, **shape, **rates)).eval()
    tunes = [demo.tune(name, "D", 120, np.random.default_rng(0)) for name in demo.INSTRUMENTS]
    with torch.no_grad():
        residual = model.encoder(torch.from_numpy(np.stack(tunes))[:, None]).mT.flatten(0, 1)
        # Around zero, or the distances to the codes would be mostly rounding.
        model.encoder.layers[-1].conv.bias -= residual.mean(0)
        residual = residual - residual.mean(0)
        for layer in model.quantizer.layers:
            drawn = residual[torch.randint(len(residual), (2048,))]
            layer.codebook.embed.copy_(drawn + 0.3 * residual.std(0) * torch.randn_like(drawn))
            residual = residual - layer.codebook.decode(layer.codebook.encode(residual))
    model.save_pretrained(folder)
    return folder


def tiny_t5():
    """A T5 encoder with random weights, and a tokenizer of single letters. Neither needs a download."""
    import transformers as hf

    torch.manual_seed(0)
    tokenizer = hf.T5Tokenizer.from_pretrained(ROOT / "tests/stored/parler")
    size = {"d_model": 8, "d_kv": 4, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    return hf.T5EncoderModel(hf.T5Config(vocab_size=len(tokenizer), **size)), tokenizer


def save_musicgen(folder, encodec_folder, t5=None, channels=1, melody=False, **decoder):
    """transformers' MusicGen with random weights, saved as the published ones are. Small unless told otherwise."""
    import transformers as hf

    torch.manual_seed(0)
    size = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "ffn_dim": 128}
    text, tokenizer = (t5, hf.AutoTokenizer.from_pretrained("google-t5/t5-small")) if t5 else tiny_t5()
    kind = "MusicgenMelody" if melody else "Musicgen"
    config = getattr(hf, f"{kind}DecoderConfig")(audio_channels=channels, num_codebooks=4 * channels, **size | decoder)
    lm = getattr(hf, f"{kind}ForCausalLM")(config)
    codec = hf.EncodecModel.from_pretrained(encodec_folder)
    model = getattr(hf, f"{kind}ForConditionalGeneration")(text_encoder=text, audio_encoder=codec, decoder=lm)
    if melody:
        torch.nn.init.normal_(model.audio_enc_to_dec_proj.weight)
        torch.nn.init.normal_(model.audio_enc_to_dec_proj.bias)
    for weight in lm.parameters():  # Its own start has equal norms, which would hide a mix-up of names.
        weight.data += 0.5 / lm.config.hidden_size**0.5 * torch.randn_like(weight)
    model.generation_config = hf.GenerationConfig(bos_token_id=2048, pad_token_id=2048, decoder_start_token_id=2048)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def save_clap(folder, collapsed=None):
    """CLAP's real architecture, narrow and random. Its `collapsed` half, text or audio, hardly heeds its input."""
    import transformers as hf

    torch.manual_seed(0)
    text = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    audio = {"patch_embeds_hidden_size": 8, "hidden_size": 64, "depths": [1] * 4, "num_attention_heads": [1] * 4}
    model = hf.ClapModel(hf.ClapConfig(text_config=text, audio_config=audio, projection_dim=8))
    for layer in model.modules():  # Its own start gives every caption nearly one embedding.
        if isinstance(layer, torch.nn.Linear):
            torch.nn.init.normal_(layer.weight, std=2 * layer.in_features**-0.5)
    if collapsed:
        getattr(model, f"{collapsed}_projection").linear2.bias.data += 100
    model.save_pretrained(folder)
    hf.ClapFeatureExtractor(truncation="rand_trunc").save_pretrained(folder)
    hf.AutoTokenizer.from_pretrained("FacebookAI/roberta-base").save_pretrained(folder)
    return folder


def skip_unless_on_the_hub(name):
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download(name, "config.json")
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")


def save_dac(folder, **size):
    """DAC 44 kHz with random weights: a narrow one unless `size` says otherwise."""
    from transformers import DacConfig, DacModel

    torch.manual_seed(0)
    size = size or {"encoder_hidden_size": 2, "decoder_hidden_size": 16}
    model = DacModel(DacConfig(sampling_rate=44100, **size))
    for layer in model.modules():  # Its own start is so small that every frame would get one code.
        if isinstance(layer, torch.nn.Conv1d | torch.nn.Embedding):
            layer.reset_parameters()
            if isinstance(layer, torch.nn.Conv1d):
                torch.nn.init.zeros_(layer.bias)
    model.save_pretrained(folder)
    return folder


def corpus_at(path, limits=None, **options):
    return load_corpus({"train": [str(path)]}, cache_folder(), ReadOptions(**options), limits or Limits())


def texts(corpus):
    return {Path(clip.path).name: clip.text for clip in corpus.clips}


def reasons(corpus, dropped=True):
    return {Path(problem.path).name: problem.reason for problem in corpus.problems if problem.dropped == dropped}


def metrics(run, name):
    records = map(json.loads, (Path(run) / "metrics.jsonl").read_text().splitlines())
    return [(record["step"], record[name]) for record in records if name in record]


def checkpoint(run, step=None):
    paths = sorted(Path(run).glob("checkpoints/*.ckpt" if step is None else f"checkpoints/step_{step:06d}.ckpt"))
    return torch.load(paths[-1], weights_only=True)


def assert_same_weights(one, other, tolerance=0):
    a, b = checkpoint(one), checkpoint(other)
    assert a["global_step"] == b["global_step"]
    for part in ("state_dict", "ema"):
        torch.testing.assert_close(a[part], b[part], atol=tolerance, rtol=0)


PITCHES = {"a": 300, "b": 600, "c": 1200, "č": 2400, " ": 0}
SPEECH = [
    *(setting for setting in SMALLEST if not setting.startswith(("solver", "conditioners", "dataset.segment"))),
    "solver=tts/mini",
    "conditioners.description.transcript={dim:16,num_layers:1}",
    "dataset.segment_duration=3",
    "cache.variants=2",
]


def beeps(text, rate=8000, seconds=0.1):
    """A made-up language in which each letter is a tone, so that what a model says can be read off exactly."""
    time = np.arange(round(seconds * rate)) / rate
    return np.concatenate([0.3 * np.sin(2 * np.pi * PITCHES[letter] * time) for letter in text])


def read_beeps(samples, rate):
    """The letters of some beeps, without repeats."""
    frames = samples[: len(samples) // 640 * 640].reshape(-1, 640)
    peaks = np.abs(np.fft.rfft(frames * np.hanning(640))).argmax(1) * rate / 640
    letters = [min("abcč", key=lambda c: abs(np.log(max(peak, 1) / PITCHES[c]))) for peak in peaks]
    return "".join(c for c, _ in itertools.groupby(c for c, run in itertools.groupby(letters) if len(list(run)) > 1))


def make_speech(folder, count=140, letters="abc", speakers=(("quick", 0.1), ("slow", 0.16))):
    folder.mkdir(parents=True)
    rng, rows = np.random.default_rng(0), ["file_name,text,speaker"]
    for n in range(count):
        text = "".join(letters[place % len(letters)] for place in np.cumsum(rng.integers(1, 3, 2 + n % 7)))
        speaker, seconds = speakers[n % len(speakers)]
        samples = beeps(text, seconds=seconds)
        soundfile.write(folder / f"{n}.wav", samples + rng.normal(0, 1e-3, len(samples)), 8000)
        rows.append(f"{n}.wav,{text},{speaker}")
    (folder / "metadata.csv").write_text("\n".join(rows), encoding="utf-8")
    return folder


def speech_command(dset, run, *overrides):
    return [*SPEECH, f"dset={dset}", f"run_dir={run}", *overrides]


BRIEF = [setting for setting in SMALLEST if not setting.startswith(("solver", "transformer", "cond", "codec"))]
ESPEAK_SPEECH = ROOT / "tests/stored/release_10f4733_families/speech_labels"


def family_command(family, songs):
    """A few steps of music, tts, voice or parler, on data that needs no download. Add `run_dir` and any changes."""
    on_beeps = [f"dset={RELEASE / 'beeps'}", "dataset.segment_duration=3"]
    voice = ["transformer_lm={dim:32,num_layers:1}", "conditioners.description.phones={dim:16,num_layers:1}"]
    return {
        "music": [*SMALLEST, f"dset={songs}"],
        "tts": [*SPEECH, *on_beeps],
        "voice": ["solver=tts/voice", *BRIEF, f"dset={ESPEAK_SPEECH}", *voice, "codec.codebook_size=16"],
        "parler": ["solver=tts", *BRIEF, *on_beeps, f"init_from={ROOT / 'tests/stored/parler'}", "cache.variants=1"],
    }[family]


SMALL_CODEC = ("codec.sample_rate=8000", "codec.hop=160", "codec.window=256", "codec.mels=16", "transformer_lm.dim=16")


def with_melody(prompt, pitch_classes):
    return dataclasses.replace(prompt, features={"melody": np.eye(12, dtype=np.float32)[pitch_classes]})


@torch.no_grad()
def stored_logits(path):
    model = audiotrain.load(path, plugins=["mylab"])
    prompt = Prompt("a flute", {name: values[0] for name, values in model.labels.items()}, frames=10)
    if "melody" in model.option_names():
        prompt = with_melody(prompt, [2, 7, 11])
    if "description" in model.option_names():
        prompt = Prompt("a flute", {"description": model.default_caption})
    return model.lm(model.to_tokens(beeps("ab"))[None], model.context([prompt]))


def wav_bytes(number):
    """A second of a tone, which differs with the number."""
    file = io.BytesIO()
    soundfile.write(file, 0.3 * np.sin(np.arange(8000) * (0.2 + number / 50)), 8000, format="WAV")
    return file.getvalue()


def write_tar(path, files):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w") as tar:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            tar.addfile(entry, io.BytesIO(content))


# The smallest codecs that `solver=compression` and `solver=compression/mini` train.
CODEC_RUN = [
    "dataset.batch_size=4",
    "dataset.segment_duration=0.2",
    "dataset.valid.num_samples=2",
    "dataset.generate.num_samples=1",
    "optim.steps=4",
    "logging.every_steps=1",
    "logging.log_tensorboard=false",
    "generate.every_steps=0",
    "trainer.accelerator=cpu",
]
SMALL_DISCRIMINATOR = ["msstftd={filters:2,n_ffts:[256,128],hop_lengths:[128,64]}"]
TINY_CODECS = {
    "encodec": ["solver=compression", "seanet={n_filters:2,dimension:8,lstm:1}", "rvq.bins=16", *SMALL_DISCRIMINATOR],
    "mini": ["solver=compression/mini", "model.width=16", "model.dimensions=8", "rvq.bins=16"],
}


def tiny_codec_command(kind, dset, run, *overrides):
    """With `kind` None, the command fine-tunes the codec that the overrides name."""
    start = TINY_CODECS[kind] if kind else ["solver=compression"]
    return [*start, *CODEC_RUN, f"dset={dset}", f"run_dir={run}", *overrides]


def stored_round_trip(path):
    """A codec's latents for a tune, and the level of each frame that it decodes from fixed tokens."""
    codec = audiotrain.load_codec(path)
    tune = torch.from_numpy(demo.tune("piano", "D", 120, np.random.default_rng(0)))[None, :6400]
    with torch.no_grad():
        decoded = codec.decode(torch.arange(40).view(1, 4, 10) % codec.codebook_size)
        return codec.to_latents(codec.features(tune)), decoded.view(10, -1).std(1)
