"""audiotrain's side, apart from training, which the driver runs as a command. It also makes what both sides use."""

import json
import sys
from pathlib import Path

import soundfile
import torch
from work import FRAMES, PROMPT, SIZES, lm_inputs, serve, timed

import audiotrain
from audiotrain import audio
from audiotrain.codec.encodec import Encodec
from audiotrain.corpus.load import load_corpus
from audiotrain.metrics.music import perplexity
from audiotrain.model.conditioners.prompts import Prompt
from audiotrain.model.context import Context
from audiotrain.training.callbacks.timing import matmul_peak

SONGS, SONG_SECONDS = 4, 40


def prepare(folder: Path, data: str) -> dict[str, object]:
    """The real architectures with random weights, and excerpts of real music."""
    sys.path.append(str(Path(__file__).parents[2] / "tests"))
    from helpers import save_encodec, save_musicgen
    from transformers import T5EncoderModel

    save_encodec(folder / "encodec")
    narrow, t5 = save_encodec(folder / "narrow", num_filters=4), T5EncoderModel.from_pretrained("google-t5/t5-small")
    for name, (dim, layers, heads) in SIZES.items():
        size = {"hidden_size": dim, "num_hidden_layers": layers, "num_attention_heads": heads, "ffn_dim": 4 * dim}
        save_musicgen(folder / name, narrow, t5, dropout=0.0, **size)
    clips = [clip for clip in load_corpus({"train": [data]}, folder / "audit").clips if clip.duration > SONG_SECONDS]
    if len(clips) < SONGS:
        sys.exit(f"{data} must hold {SONGS} songs of over {SONG_SECONDS} s.")
    (folder / "songs").mkdir(exist_ok=True)
    for number, clip in enumerate(clips[:: len(clips) // SONGS][:SONGS]):
        soundfile.write(
            folder / f"songs/{number}.flac", audio.read(clip.path, 44100, samples=SONG_SECONDS * 44100), 44100
        )
        (folder / f"songs/{number}.json").write_text(json.dumps({"description": PROMPT}))
    excerpts = [audio.read(path, 32000, 20, 5 * 32000) for path in sorted(folder.glob("songs/*.flac"))]
    torch.save(torch.stack([torch.from_numpy(excerpt) for excerpt in excerpts]), folder / "audio.pt")
    audiotrain.run("prepare", folder / "songs", folder / "manifests")
    return {"seconds_of_music": SONGS * SONG_SECONDS}


def lm(folder: Path) -> dict[str, object]:
    model, (tokens, states) = audiotrain.load(folder / "tiny", device="cpu").lm.train(), lm_inputs()

    def step() -> None:
        model.zero_grad()
        model.loss(tokens, Context(states[:3], states[:3].any(-1))).backward()

    return {"seconds": timed(step, 20)}


def encode(folder: Path) -> dict[str, object]:
    codec, sound, made = Encodec.from_pretrained(str(folder / "encodec")), torch.load(folder / "audio.pt"), []
    return {"seconds": timed(lambda: made.append(codec.encode(sound)), 8), "tokens": made[-1].flatten().tolist()}


def generate(folder: Path, size: str, precision: str = "float32") -> dict[str, object]:
    model = audiotrain.load(folder / size, device="cpu", precision=precision)

    def make(frames: int) -> None:
        model.generate_tokens(PROMPT, duration=frames / 50, top_k=250, guidance=3.0)

    return {"seconds": timed(lambda: make(FRAMES), 3 if size == "tiny" else 1, lambda: make(2))}


def losses(folder: Path, model: str) -> dict[str, object]:
    """Cross-entropy on real music, with float32 and with int8 weights. Decoding's own kernel is used."""
    found = {}
    for precision in ("float32", "int8"):
        bundle = audiotrain.load(model, device="cpu", precision=precision)
        rows = [
            row for sound in torch.load(folder / "audio.pt") for row in bundle.to_tokens(sound.numpy()).split(10, 1)
        ]
        found[precision] = float(torch.tensor(perplexity(bundle, rows, [Prompt()] * len(rows))).log().mean())
    return found


def peak(folder: Path) -> dict[str, object]:
    matrix = torch.randn(3072, 3072)
    large = 2 * 3072**3 / min(timed(lambda: matrix @ matrix, 4))
    return {"flops": max(large, matmul_peak(torch.device("cpu"), torch.float32))}


if __name__ == "__main__":
    serve({job.__name__: job for job in (prepare, lm, encode, generate, losses, peak)})
