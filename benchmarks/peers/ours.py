"""audiotrain's side, apart from training, which bench.py runs as a command. It also makes what both sides use."""

import json
import statistics
import sys
from pathlib import Path

import soundfile
import torch
from work import (
    CONDITIONED_ROWS,
    FRAME_RATE,
    FRAMES,
    GUIDANCE,
    LM_REPEATS,
    MAGNET_FRAMES,
    PROMPT,
    SENTENCES,
    SIZES,
    TOP_K,
    Result,
    lm_inputs,
    serve,
    timed,
    timed_speech,
)

import audiotrain
from audiotrain import audio
from audiotrain.corpus.load import load_corpus
from audiotrain.metrics.speech import EvaluationASR, MosPredictor, error_rates
from audiotrain.nn.context import Context
from audiotrain.plugins.magnet.model import Magnet
from audiotrain.training.callbacks.diagnostics import matmul_peak

TESTS = Path(__file__).parents[2] / "tests"

SONGS = 4
SONG_SECONDS = 40
SONG_RATE = 44100

CPU = torch.device("cpu")
LARGE_MATRIX = 3072


def save_models(folder: Path) -> Result:
    """The real architectures, with random weights."""
    sys.path.append(str(TESTS))
    from helpers import save_encodec, save_musicgen
    from transformers import T5EncoderModel

    save_encodec(folder / "encodec")
    narrow_encodec = save_encodec(folder / "narrow", num_filters=4)  # For models whose codec is never timed.
    t5 = T5EncoderModel.from_pretrained("google-t5/t5-small")
    for name, size in SIZES.items():
        save_musicgen(
            folder / name,
            narrow_encodec,
            t5,
            hidden_size=size.dim,
            num_hidden_layers=size.layers,
            num_attention_heads=size.heads,
            ffn_dim=4 * size.dim,
            dropout=0.0,
        )
    return {"models": list(SIZES)}


def save_songs(folder: Path, data: str) -> None:
    """The openings of a few songs from across `data`, each with a caption."""
    corpus = load_corpus({"train": [data]}, folder / "audit")
    long_clips = [clip for clip in corpus.clips if clip.duration > SONG_SECONDS]
    if len(long_clips) < SONGS:
        sys.exit(f"{data} must hold {SONGS} songs of over {SONG_SECONDS} s.")
    stride = len(long_clips) // SONGS
    (folder / "songs").mkdir(exist_ok=True)
    for number in range(SONGS):
        clip = long_clips[number * stride]
        samples = audio.read(clip.path, SONG_RATE, samples=SONG_SECONDS * SONG_RATE)
        soundfile.write(folder / f"songs/{number}.flac", samples, SONG_RATE)
        (folder / f"songs/{number}.json").write_text(json.dumps({"description": PROMPT}))


def prepare(folder: Path, data: str) -> Result:
    save_songs(folder, data)
    audiotrain.run("prepare", folder / "songs", folder / "manifests")  # AudioCraft reads these.
    return {"seconds_of_music": SONGS * SONG_SECONDS}


def lm(folder: Path) -> Result:
    """The language model's forward and backward."""
    model = audiotrain.load(folder / "tiny", device="cpu").lm.train()
    tokens, states = lm_inputs()

    def step() -> None:
        model.zero_grad()
        conditioned = states[:CONDITIONED_ROWS]  # A context leaves out the rows with the null condition.
        context = Context(conditioned, mask=conditioned.any(-1))
        model.loss(tokens, context).backward()

    return {"seconds": timed(step, LM_REPEATS)}


def generate(folder: Path, size: str, precision: str = "auto") -> Result:
    model = audiotrain.load(folder / size, device="cpu", precision=precision)

    def sample(frames: int) -> None:
        model.generate_tokens(PROMPT, duration=frames / FRAME_RATE, top_k=TOP_K, guidance=GUIDANCE)

    seconds = timed(lambda: sample(FRAMES), SIZES[size].generation_repeats, warm_up=lambda: sample(2))
    return {"seconds": seconds}


def magnet(folder: Path) -> Result:
    """The masked model at the tiny size, with MAGNeT's own settings and in float32."""
    model = audiotrain.load(folder / "tiny", device="cpu")
    old = model.lm
    model.lm = Magnet(old.config, old.codebooks, old.codebook_size, True, delay_pattern=[0] * old.codebooks).eval()
    options = {"duration": MAGNET_FRAMES / FRAME_RATE, "temperature": 3.0, "top_k": 0, "top_p": 0.9, "guidance": 10.0}
    return {"seconds": timed(lambda: model.generate_tokens(PROMPT, **options), repeats=1)}


def speak(folder: Path, run: str) -> Result:
    voice = audiotrain.load(run, device="cpu")
    return timed_speech(voice.generate, voice.sample_rate, folder / "audiotrain.pt")


def judge(folder: Path, side: str) -> Result:
    """The word errors and predicted MOS of what a side said."""
    spoken = torch.load(folder / f"{side}.pt")
    sounds = [sound.numpy() for sound in spoken["sounds"]]
    rate = spoken["rate"]
    heard = EvaluationASR("openai/whisper-base", "en", CPU)(sounds, rate)
    predict_mos = MosPredictor(CPU)
    return {
        "wer": error_rates(SENTENCES, heard, "en")["wer"],
        "mos": statistics.mean(predict_mos(sound, rate) for sound in sounds),
        "audio_seconds": sum(map(len, sounds)) / rate,
    }


def peak(folder: Path) -> Result:
    """The FLOP/s of the machine's best matrix product: a large one, or the smaller one that training measures."""
    matrix = torch.randn(LARGE_MATRIX, LARGE_MATRIX)
    best_seconds = min(timed(lambda: matrix @ matrix, repeats=4))
    large = 2 * LARGE_MATRIX**3 / best_seconds
    small = matmul_peak(CPU, torch.float32)
    return {"flops": max(large, small)}


if __name__ == "__main__":
    serve([save_models, prepare, lm, generate, magnet, speak, judge, peak])
