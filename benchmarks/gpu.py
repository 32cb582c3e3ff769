"""`make bench-gpu`: utilisation in training, and generation beside transformers. Nothing is downloaded.

python benchmarks/gpu.py OUT [DEVICE] [MODEL]
"""

import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from transformers import MusicgenDecoderConfig, MusicgenForCausalLM

import audiotrain
from audiotrain import audio
from audiotrain.corpus import demo
from audiotrain.formats.musicgen import decoder_state

RATED = {"H100 PCIe": 756e12, "H100": 989e12, "H200": 989e12, "A100": 312e12}  # Dense bfloat16 FLOP/s.
STEPS, FRAMES = 20, 500


def training(folder: Path, device: str, model: str, *overrides: str) -> dict[str, float]:
    """Through the real command, with the spectral codec in EnCodec's token shape."""
    rows, run = 16 if device == "cuda" else 1, folder / "-".join(["run", *overrides]).replace("=", "-")
    parts = ("codec=spectral", "codec.codebook_size=2048", "conditioners.description.model=builtin", f"model={model}")
    batch = (f"dataset.batch_size={rows}", f"dataset.micro_batch_size={rows}", f"optim.steps={STEPS}")
    quiet = ("logging.every_steps=1", "generate.every_steps=0", "valid.every_steps=0", f"cache.path={folder}/cache")
    where = (f"dset={folder}/songs", f"run_dir={run}", f"trainer.accelerator={device}", "trainer.devices=1")
    audiotrain.run("solver=musicgen", *parts, *batch, *quiet, *where, *overrides)
    records = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()][STEPS // 2 :]
    found = {name: statistics.median(record[name] for record in records) for name in records[0] if name != "step"}
    name = torch.cuda.get_device_name() if device == "cuda" else ""
    if rated := next((flops for card, flops in RATED.items() if card in name), None):
        found["mfu"] = statistics.median(record["flops"] / record["time/step"] for record in records) / rated
    return found


def seconds(action: Callable[[], torch.Tensor]) -> float:
    began = time.perf_counter()
    action().cpu()
    return time.perf_counter() - began


@torch.no_grad()
def generation(run: Path, device: str) -> dict[str, float]:
    """Guided, with the same weights in bfloat16. transformers' decoder gets the prompt and the null condition too."""
    ours = audiotrain.load(run, device=device, precision="bfloat16" if device == "cuda" else "float32")
    size, dtype = ours.lm.config, ours.lm.embedding.weight.dtype
    shape = {"hidden_size": size.dim, "num_hidden_layers": size.num_layers, "num_attention_heads": size.num_heads}
    theirs = MusicgenForCausalLM(MusicgenDecoderConfig(**shape, ffn_dim=4 * size.dim))
    theirs.load_state_dict(decoder_state(ours.lm))
    theirs.save_pretrained(run / "decoder")
    theirs = MusicgenForCausalLM.from_pretrained(run / "decoder", dtype=dtype, attn_implementation="sdpa").to(device)
    states = torch.randn(2, 3, size.dim, device=device, dtype=dtype)

    def peer() -> torch.Tensor:
        from transformers import DynamicCache, EncoderDecoderCache

        tokens, cache = torch.full((4, 1), 2048, device=device), EncoderDecoderCache(DynamicCache(), DynamicCache())
        for _ in range(FRAMES + 3):  # Its own `generate` does all this and more.
            told, null = (
                theirs(tokens.repeat(2, 1), encoder_hidden_states=states, past_key_values=cache)
                .logits[:, -1]
                .float()
                .chunk(2)
            )
            best, ids = null.lerp(told, 3.0).topk(250)
            tokens = ids.gather(1, torch.multinomial(best.softmax(1), 1))
        return tokens

    rounds = [
        (seconds(lambda: ours.generate_tokens("a piano tune", duration=FRAMES / 50)), seconds(peer)) for _ in range(4)
    ]
    own, other = (statistics.median(side) for side in zip(*rounds[1:], strict=True))
    return {"ours": own, "peer": other, "ratio": other / own}


def main(out: str, device: str = "cuda", model: str = "small") -> None:
    if device == "cuda" and not torch.cuda.is_available():
        sys.exit("This needs a CUDA device, and torch sees none.")
    with tempfile.TemporaryDirectory() as temporary:
        folder, rng = Path(temporary), np.random.default_rng(0)
        for number in range(4):
            audio.write(
                folder / f"songs/{number}.wav",
                np.concatenate([demo.tune("piano", "D", 120, rng) for _ in range(6)]),
                32000,
            )
            (folder / f"songs/{number}.txt").write_text("a piano tune")
        results = {"train": training(folder, device, model), "generate": generation(folder / "run", device)}
        if device == "cuda":
            results["train_compiled"] = training(folder, device, model, "compile=true")
    Path(out).write_text(json.dumps(results, indent=2) + "\n")
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main(*sys.argv[1:])
